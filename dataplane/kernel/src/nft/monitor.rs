//! Notices when another program changes a table.

use std::sync::Arc;

use nodeweir_link::netlink::{Event, Message};
use nodeweir_model::Concern;

use super::subscription::Subscription;
use super::{Nftables, kind};
use crate::Error;

pub struct Monitor {
    subscription: Subscription,
    nftables: Nftables,
}

impl Nftables {
    /// Starts to watch what other programs write. `alarm` gets the name of a changed table, from any thread.
    pub fn monitor(&self, alarm: impl Fn(&str) + Send + Sync + 'static) -> Result<Monitor, Error> {
        Ok(Monitor { subscription: self.subscribe(Arc::new(alarm))?, nftables: self.clone() })
    }
}

impl Monitor {
    /// Calls the alarm for each table that another program changes, until the socket fails.
    pub fn run(self) -> Error {
        let error = self.subscription.listen(|event| self.handle(event));
        Error::during("read nftables events")(error)
    }

    fn handle(&self, event: Event) {
        match event {
            Event::Datagram(datagram) => self.raise_for_changes(datagram),
            Event::Overflow => self.nftables.note_missed_events(),
        }
    }

    fn raise_for_changes(&self, datagram: &[u8]) {
        // Even for the event that ends a commit, which names no table. Only by then is all of the commit in force.
        self.nftables.announcer().announce(&[Concern::Everything]);
        let changes = Message::all(datagram).filter(|event| event.kind != kind(libc::NFT_MSG_NEWGEN));
        // Every kind of object has its table as its first attribute.
        let mut tables: Vec<_> = changes.filter_map(|event| event.attributes().text(1)).collect();
        tables.dedup();
        for table in tables {
            self.subscription.raise(table);
        }
    }
}

#[test]
fn an_overflow_concerns_everything_though_our_tables_are_whole() {
    use std::sync::mpsc;

    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).expect("this test needs root");
    let nftables = Nftables::open().unwrap();
    let (sender, announced) = mpsc::channel();
    nftables.after_commit(move |concerns| sender.send(concerns.to_vec()).unwrap());
    nftables.monitor(|table| panic!("{table} is whole")).unwrap().handle(Event::Overflow);
    assert_eq!(Vec::from_iter(announced.try_iter()), [[Concern::Everything]]);
}
