//! Deletes conntrack entries, and tells of new ones. A dump is checked as it streams in, so memory does not
//! grow with the table.

mod census;
mod sctp;
mod tcp;
mod untie;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nodeweir_link::netlink::{Attributes, Socket, attribute, nested};
use nodeweir_model::drops::Sighting;
use nodeweir_model::flows::Flow;
use nodeweir_model::{Family, Protocol};

pub use self::census::{Entry, Stage};
pub use self::tcp::{Direction, TcpConnection};
use crate::Error;
use crate::netfilter::{self, family_number};

const UPDATE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 0);
const GET: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 1);
const DELETE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 2);

// Attributes of a flow, of a tuple and of a tuple's protocol, from `nfnetlink_conntrack.h`.
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const ADDRESSES: u16 = 1;
const PORTS: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const SOURCE: u16 = 1;
const DESTINATION: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const TCP_INFO: u16 = 1;
const TCP_STATE: u16 = 1;

const SEEN_REPLY: u32 = 1 << 1;
const SYN_SENT: u8 = 1;
const ESTABLISHED: u8 = 3;
/// Far longer than a handshake within a cluster, and far shorter than the second before a client's first retry.
const HANDSHAKE: Duration = Duration::from_millis(50);
/// The handshakes that wait together, which bounds their memory.
const MOST_SUSPECTS: usize = 16_384;

pub struct Conntrack {
    reader: Socket,
    writer: Socket,
}

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { reader: netfilter::socket()?, writer: netfilter::socket()? })
    }

    /// Has the kernel load its conntrack modules. It asks for one flow, since a dump would walk the whole table.
    pub fn load_modules(&mut self) -> Result<(), Error> {
        let nowhere = (Ipv4Addr::UNSPECIFIED, 0).into();
        let answer = current_state(&mut self.reader, Family::V4, &tuple(ORIGINAL, Protocol::Tcp, nowhere, nowhere));
        answer.map(drop).map_err(Error::during("reach conntrack"))
    }

    /// Deletes the UDP flows that are `stale`, and counts them. A `port` only makes the search faster.
    ///
    /// `zone` is the conntrack zone of the original direction. Only flows to the DNS cache have a nonzero one.
    pub fn delete_udp(
        &mut self,
        family: Family,
        port: Option<u16>,
        zone: u16,
        stale: impl Fn(Flow) -> bool,
    ) -> Result<u64, Error> {
        self.delete(family, &filter(Protocol::Udp, port), |entry| flow(entry, Protocol::Udp, zone).is_some_and(&stale))
    }

    /// Deletes the entries that are `stale`, and counts them. Of TCP's it deletes only those whose SYN has no answer.
    pub fn delete_stale(
        &mut self,
        family: Family,
        protocol: Protocol,
        port: Option<u16>,
        stale: impl Fn(Flow) -> bool,
    ) -> Result<u64, Error> {
        let is_stale = |entry: Attributes| flow(entry, protocol, 0).is_some_and(&stale);
        if protocol != Protocol::Tcp {
            return self.delete(family, &filter(protocol, port), is_stale);
        }
        // Kernels before 5.15 ignore this part of the filter.
        let unanswered = [attribute(STATUS, &[0; 4]), attribute(STATUS_MASK, &SEEN_REPLY.to_be_bytes())].concat();
        let mut suspects = Vec::new();
        let mut deleted = 0;
        dump(&mut self.reader, family, &[filter(protocol, port), unanswered].concat(), |entry| {
            suspects.extend((tcp_state(entry) == Some(SYN_SENT) && is_stale(entry)).then(|| identity(entry)));
            if suspects.len() == MOST_SUSPECTS {
                deleted += delete_if_unanswered(&mut self.writer, family, std::mem::take(&mut suspects))?;
            }
            Ok(())
        })?;
        let rest = delete_if_unanswered(&mut self.writer, family, suspects);
        Ok(deleted + rest.map_err(Error::during("delete a conntrack entry"))?)
    }

    /// Deletes the flows of any protocol that have one of the `addresses` at either end, and counts them.
    pub fn forget(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<u64, Error> {
        let is_sender = |entry: Attributes, direction| {
            entry.get(direction).and_then(|tuple| address(tuple, SOURCE)).is_some_and(|ip| addresses.contains(&ip))
        };
        let families = Family::ALL.into_iter().filter(|family| addresses.iter().any(|&ip| family.has(ip)));
        families.map(|it| self.delete(it, &[], |entry| is_sender(entry, ORIGINAL) || is_sender(entry, REPLY))).sum()
    }

    fn delete(&mut self, family: Family, filter: &[u8], is_stale: impl Fn(Attributes) -> bool) -> Result<u64, Error> {
        let mut deleted = 0;
        dump(&mut self.reader, family, filter, |entry| {
            if is_stale(entry) {
                deleted += u64::from(ask_about(&mut self.writer, DELETE, family, &identity(entry), |_| ())?);
            }
            Ok(())
        })?;
        Ok(deleted)
    }
}

/// It goes on to the end even if `act` fails for an entry.
fn dump(
    socket: &mut Socket,
    family: Family,
    filter: &[u8],
    mut act: impl FnMut(Attributes) -> io::Result<()>,
) -> Result<(), Error> {
    let request = netfilter::request(GET, family_number(family), libc::NLM_F_DUMP, filter);
    let mut failure = None;
    let listed = socket.ask(&request, |entry| failure = act(entry.attributes()).err().or(failure.take()));
    listed.map_err(Error::during("list conntrack entries"))?;
    failure.map_or(Ok(()), Err).map_err(Error::during("change or delete a conntrack entry"))
}

/// A delete cannot depend on the state. So let the handshakes that are under way finish, and look at each again.
fn delete_if_unanswered(socket: &mut Socket, family: Family, identities: Vec<Vec<u8>>) -> io::Result<u64> {
    if !identities.is_empty() {
        std::thread::sleep(HANDSHAKE);
    }
    identities.iter().try_fold(0, |deleted, identity| {
        let is_unanswered = current_state(socket, family, identity)? == Some(SYN_SENT);
        Ok(deleted + u64::from(is_unanswered && ask_about(socket, DELETE, family, identity, |_| ())?))
    })
}

/// Says whether there is such an entry.
fn ask_about(
    socket: &mut Socket,
    command: u16,
    family: Family,
    key: &[u8],
    mut each: impl FnMut(Attributes),
) -> io::Result<bool> {
    let request = netfilter::request(command, family_number(family), libc::NLM_F_ACK, key);
    match socket.ask(&request, |entry| each(entry.attributes())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// The connections whose first packets have passed every filter. They cost nothing while it does not listen.
pub struct NewConnections(Socket);

impl AsFd for NewConnections {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl NewConnections {
    pub fn open() -> Result<Self, Error> {
        netfilter::listener(8 << 20).map(Self)
    }

    /// Repeat this while listening. The kernel stops making events in all network namespaces when the last listener of
    /// any one leaves.
    pub fn listen(&self, is_on: bool) -> Result<(), Error> {
        let group = libc::NFNLGRP_CONNTRACK_NEW as u32;
        let outcome = if is_on { self.0.join(group) } else { self.0.leave(group) };
        outcome.map_err(Error::during("subscribe to conntrack events"))
    }

    /// Takes at most `limit` of those that wait, and does not wait for more. `is_own` knows the node's addresses.
    pub fn read(&mut self, limit: usize, is_own: impl Fn(IpAddr) -> bool) -> Result<Vec<Sighting>, Error> {
        let mut found = Vec::new();
        let read = self.0.receive(limit, |event| found.extend(sighting(event.attributes(), &is_own)));
        read.map(|()| found).map_err(Error::during("read conntrack events"))
    }

    /// The connections that have found the backlog full since the last call.
    pub fn take_losses(&mut self) -> u32 {
        self.0.take_losses()
    }
}

fn sighting(entry: Attributes, is_own: impl Fn(IpAddr) -> bool) -> Option<Sighting> {
    let original = entry.get(ORIGINAL)?;
    let server = end(entry.get(REPLY)?, SOURCE, SOURCE_PORT)?;
    Some(Sighting {
        cause: None,
        protocol: u8::from_be_bytes(original.get(PORTS)?.array(PROTOCOL)?),
        client: end(original, SOURCE, SOURCE_PORT)?,
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        server,
        link: 0,
        is_to_node: is_own(server.ip()),
    })
}

/// Some kernels invert IPv6 address filters, so the kernel filters by protocol and port only.
fn filter(protocol: Protocol, port: Option<u16>) -> Vec<u8> {
    let mut wanted = attribute(PROTOCOL, &[protocol.number()]);
    let mut flags = 1_u32 << 3;
    if let Some(port) = port {
        wanted.extend(attribute(DESTINATION_PORT, &port.to_be_bytes()));
        flags |= 1 << 5;
    }
    [nested(ORIGINAL, &nested(PORTS, &wanted)), nested(FILTER, &attribute(ORIGINAL, &flags.to_ne_bytes()))].concat()
}

fn tuple(direction: u16, protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let address = |side, end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => attribute(side, &ip.octets()),
        IpAddr::V6(ip) => attribute(side + 2, &ip.octets()),
    };
    let addresses = [address(SOURCE, source), address(DESTINATION, destination)].concat();
    let ports = [
        attribute(PROTOCOL, &[protocol.number()]),
        attribute(SOURCE_PORT, &source.port().to_be_bytes()),
        attribute(DESTINATION_PORT, &destination.port().to_be_bytes()),
    ];
    nested(direction, &[nested(ADDRESSES, &addresses), nested(PORTS, &ports.concat())].concat())
}

fn tcp_state(entry: Attributes) -> Option<u8> {
    entry.get(PROTOCOL_INFO)?.get(TCP_INFO)?.array(TCP_STATE).map(u8::from_be_bytes)
}

fn current_state(socket: &mut Socket, family: Family, key: &[u8]) -> io::Result<Option<u8>> {
    let mut state = None;
    ask_about(socket, GET, family, key, |entry| state = tcp_state(entry)).map(|_| state)
}

/// `None` unless the entry has this protocol, and its original direction this zone.
fn flow(entry: Attributes, protocol: Protocol, zone: u16) -> Option<Flow> {
    let original = entry.get(ORIGINAL)?;
    let reply = entry.get(REPLY)?;
    (original.get(PORTS)?.array(PROTOCOL)? == [protocol.number()]).then_some(())?;
    (original.array(TUPLE_ZONE).map_or(0, u16::from_be_bytes) == zone).then_some(())?;
    Some(Flow {
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        delivered_to: end(reply, SOURCE, SOURCE_PORT)?,
        is_associated: sctp::is_associated(entry),
    })
}

/// The port is 0 for a protocol that has none.
fn end(tuple: Attributes, side: u16, port: u16) -> Option<SocketAddr> {
    Some(SocketAddr::new(address(tuple, side)?, tuple.get(PORTS)?.array(port).map_or(0, u16::from_be_bytes)))
}

/// Each IPv6 attribute's number is that of its IPv4 counterpart plus two.
fn address(tuple: Attributes, side: u16) -> Option<IpAddr> {
    let addresses = tuple.get(ADDRESSES)?;
    addresses.array::<4>(side).map(IpAddr::from).or_else(|| addresses.array::<16>(side + 2).map(IpAddr::from))
}

/// The id keeps a newer flow with the same tuple from being deleted instead.
fn identity(entry: Attributes) -> Vec<u8> {
    let part = |(kind, value): (u16, Attributes)| match kind {
        ORIGINAL => nested(kind, value.0),
        ID | ZONE => attribute(kind, value.0),
        _ => Vec::new(),
    };
    entry.all().flat_map(part).collect()
}
