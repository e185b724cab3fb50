//! Which flows are concerned by each change to where and how packets leave the node.

mod changes;
mod ipsec;
mod neighbours;
mod routing;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nodeweir_model::Concern;

pub use self::changes::{PathChanges, QdiscChange};
use self::neighbours::Neighbours;
use self::routing::Routing;
use crate::netlink::{BUFFER_BYTES, Bus, Inbox, Reading, Socket};
use crate::{Error, Netlink};

/// It bounds the cost of a flood. A round that leaves events unread concerns every flow.
const PER_ROUND: usize = 256;

pub struct PathEvents {
    netlink: Netlink,
    routing_events: Inbox,
    /// A socket apart, since a pod can cause these at will.
    neighbour_events: Inbox,
    /// `None` if the kernel has no IPsec.
    ipsec_events: Option<Inbox>,
    /// Each is `None` while it must be read again.
    routing: Option<Routing>,
    neighbours: Option<Neighbours>,
}

impl PathEvents {
    pub fn open() -> Result<Self, Error> {
        let failed = || Error::during("subscribe to link events");
        let ipsec_events = match subscribe(Bus::Ipsec, ipsec::GROUPS) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
            outcome => Some(outcome.map_err(Error::during("subscribe to IPsec events"))?),
        };
        Ok(Self {
            netlink: Netlink::open()?,
            routing_events: subscribe(Bus::Route, routing::GROUPS).map_err(failed())?,
            neighbour_events: subscribe(Bus::Route, neighbours::GROUPS).map_err(failed())?,
            ipsec_events,
            routing: None,
            neighbours: None,
        })
    }

    /// One of them is readable while an event waits.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.routing_events, &self.neighbour_events].into_iter().chain(&self.ipsec_events).map(Inbox::as_fd)
    }

    /// Covers every change since the last call, and does not wait.
    pub fn take(&mut self) -> Result<PathChanges, Error> {
        let mut changes = PathChanges::default();
        self.take_routing(&mut changes).map_err(Error::during("read link events"))?;
        self.take_neighbours(&mut changes).map_err(Error::during("read neighbour events"))?;
        self.take_ipsec(&mut changes).map_err(Error::during("read IPsec events"))?;
        Ok(changes)
    }

    fn take_routing(&mut self, changes: &mut PathChanges) -> io::Result<()> {
        let reading = self.routing_events.read(|event| {
            changes.qdiscs.extend(routing::qdisc_change(event));
            changes.concerns.extend(self.routing.as_mut().and_then(|routing| routing.note(event)));
        })?;
        if reading == Reading::Lost {
            changes.qdiscs.push(QdiscChange::Unknown);
        }
        changes.concerns.extend(recover(&mut self.routing, reading, || Routing::read(&mut self.netlink)));
        Ok(())
    }

    fn take_neighbours(&mut self, changes: &mut PathChanges) -> io::Result<()> {
        let reading = self.neighbour_events.read(|event| {
            changes.concerns.extend(self.neighbours.as_mut().and_then(|neighbours| neighbours.note(event)));
        })?;
        changes.concerns.extend(recover(&mut self.neighbours, reading, || Neighbours::read(&mut self.netlink)));
        Ok(())
    }

    fn take_ipsec(&mut self, changes: &mut PathChanges) -> io::Result<()> {
        let Some(events) = &mut self.ipsec_events else { return Ok(()) };
        if events.read(|event| changes.concerns.extend(ipsec::concern(event)))? != Reading::Complete {
            changes.concerns.insert(Concern::Everything);
        }
        Ok(())
    }
}

fn subscribe(bus: Bus, groups: u32) -> io::Result<Inbox> {
    Ok(Inbox::new(Socket::subscribed(bus, groups, BUFFER_BYTES)?, PER_ROUND))
}

/// Reads anew what the events have not kept up to date, though not during a flood. Until that has succeeded, every
/// round concerns every flow.
fn recover<T>(known: &mut Option<T>, reading: Reading, read: impl FnOnce() -> Result<T, Error>) -> Option<Concern> {
    match reading {
        Reading::Complete if known.is_some() => return None,
        Reading::Complete | Reading::Lost => *known = read().ok(),
        Reading::Behind => {}
    }
    Some(Concern::Everything)
}
