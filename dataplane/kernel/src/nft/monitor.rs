//! Notices when another program changes a table.

use std::io;
use std::sync::Arc;

use nodeweir_link::netlink::{Bus, Event, Message, Socket};
use socket2::{SockFilter, SockRef};

use super::{Nftables, kind};
use crate::Error;
use crate::netfilter::DATAGRAM;

const GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;

type Alarm = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub(super) struct Subscription {
    socket: Arc<Socket>,
    alarm: Alarm,
}

impl Subscription {
    pub fn new(own_port: u32, alarm: Alarm) -> io::Result<Self> {
        let socket = Socket::open(Bus::Netfilter, DATAGRAM)?;
        // This socket filter drops the events of our own commits. It reads the sender's port id as big-endian.
        let instruction = |code: u32, skip_unless, operand| SockFilter::new(code as u16, 0, skip_unless, operand);
        SockRef::from(&socket).attach_filter(&[
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 12),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, own_port.to_be()),
            instruction(libc::BPF_RET, 0, 0),
            instruction(libc::BPF_RET, 0, u32::MAX),
        ])?;
        // Room for another program's large commit; without it, we would lose events.
        socket.request_backlog(16 << 20);
        socket.join(GROUP)?;
        Ok(Self { socket: Arc::new(socket), alarm })
    }

    pub fn unobserved<T>(&self, action: impl FnOnce() -> T) -> Result<T, Error> {
        self.socket.leave(GROUP).map_err(Error::during("pause nftables events"))?;
        let outcome = action();
        self.socket.join(GROUP).map_err(Error::during("resume nftables events"))?;
        Ok(outcome)
    }

    pub fn raise(&self, table: &str) {
        (self.alarm)(table);
    }
}

pub struct Monitor {
    pub(super) subscription: Subscription,
    pub(super) nftables: Nftables,
}

impl Monitor {
    /// Calls the alarm for each table that another program changes, until the socket fails.
    pub fn run(self) -> Error {
        let error = self.subscription.socket.listen(|event| match event {
            Event::Datagram(datagram) => self.raise_for_changes(datagram),
            Event::Overflow => self.nftables.inspect_tables(),
        });
        Error::during("read nftables events")(error)
    }

    fn raise_for_changes(&self, datagram: &[u8]) {
        let changes = Message::all(datagram).filter(|event| event.kind != kind(libc::NFT_MSG_NEWGEN));
        // Every kind of object has its table as its first attribute.
        let mut tables: Vec<_> = changes.filter_map(|event| event.attributes().text(1)).collect();
        tables.dedup();
        for table in tables {
            self.subscription.raise(table);
        }
    }
}
