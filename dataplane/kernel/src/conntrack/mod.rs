//! Deletes and closes conntrack entries, and tells of new ones. A dump is checked as it streams in, so memory does not
//! grow with the table.

mod untie;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Once;
use std::time::Duration;

use nodeweir_model::drops::Sighting;
use nodeweir_model::flows::Flow;
use nodeweir_model::{Family, Protocol};

use crate::Error;
use crate::message::{self, Attributes, attribute, family_number, nested};
use crate::socket::Socket;

const UPDATE: u16 = message::kind(libc::NFNL_SUBSYS_CTNETLINK, 0);
const GET: u16 = message::kind(libc::NFNL_SUBSYS_CTNETLINK, 1);
const DELETE: u16 = message::kind(libc::NFNL_SUBSYS_CTNETLINK, 2);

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
const CLOSE: u8 = 8;
/// The kernel's default for a connection that has been reset.
const CLOSE_SECONDS: u32 = 10;
/// Far longer than a handshake within a cluster, and far shorter than the second before a client's first retry.
const HANDSHAKE: Duration = Duration::from_millis(50);

pub struct Conntrack {
    reader: Socket,
    writer: Socket,
}

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { reader: Socket::open()?, writer: Socket::open()? })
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
        self.delete(family, &filter(Protocol::Udp, port), |entry, _| {
            Ok(flow(entry, Protocol::Udp, zone).is_some_and(&stale))
        })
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
            return self.delete(family, &filter(protocol, port), |entry, _| Ok(is_stale(entry)));
        }
        // Kernels before 5.15 ignore this part of the filter.
        let unanswered = [attribute(STATUS, &[0; 4]), attribute(STATUS_MASK, &SEEN_REPLY.to_be_bytes())].concat();
        let patience = Once::new();
        self.delete(family, &[filter(protocol, port), unanswered].concat(), |entry, socket| {
            if tcp_state(entry) != Some(SYN_SENT) || !is_stale(entry) {
                return Ok(false);
            }
            // A delete cannot depend on the state. So let the handshakes that are under way finish, and look again.
            patience.call_once(|| std::thread::sleep(HANDSHAKE));
            Ok(current_state(socket, family, &identity(entry))? == Some(SYN_SENT))
        })
    }

    /// Deletes the flows of any protocol that have `ip` at either end.
    pub fn forget(&mut self, ip: IpAddr) -> Result<u64, Error> {
        let sent_by =
            |entry: Attributes, direction| entry.get(direction).and_then(|tuple| address(tuple, SOURCE)) == Some(ip);
        self.delete(Family::of(ip), &[], |entry, _| Ok(sent_by(entry, ORIGINAL) || sent_by(entry, REPLY)))
    }

    /// Does to an established TCP connection what a reset does. The addresses are those of either direction's packets.
    pub fn close(&mut self, source: SocketAddr, destination: SocketAddr) -> Result<(), Error> {
        let (family, key) = (Family::of(source.ip()), tuple(ORIGINAL, Protocol::Tcp, source, destination));
        let state = current_state(&mut self.reader, family, &key);
        let closed = nested(PROTOCOL_INFO, &nested(TCP_INFO, &attribute(TCP_STATE, &[CLOSE])));
        let update = [key, closed, attribute(TIMEOUT, &CLOSE_SECONDS.to_be_bytes())].concat();
        let update = message::request(UPDATE, family_number(family), libc::NLM_F_ACK, &update);
        let outcome =
            state.and_then(|state| if state == Some(ESTABLISHED) { self.writer.ask(&update, |_| ()) } else { Ok(()) });
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.map_err(Error::during("close a conntrack entry")),
        }
    }

    /// `is_stale` may use the socket that it gets.
    fn delete(
        &mut self,
        family: Family,
        filter: &[u8],
        is_stale: impl Fn(Attributes, &mut Socket) -> io::Result<bool>,
    ) -> Result<u64, Error> {
        let family = family_number(family);
        let (mut deleted, mut failure) = (0, Ok(()));
        let dump = message::request(GET, family, libc::NLM_F_DUMP, filter);
        let mut review = |entry: Attributes| {
            if is_stale(entry, &mut self.writer)? {
                self.writer.ask(&message::request(DELETE, family, libc::NLM_F_ACK, &identity(entry)), |_| ())?;
                deleted += 1;
            }
            io::Result::Ok(())
        };
        let listed = self.reader.ask(&dump, |entry| match review(entry.attributes()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => failure = Err(error),
            _ => {}
        });
        listed.map_err(Error::during("list conntrack entries"))?;
        failure.map(|()| deleted).map_err(Error::during("delete a conntrack entry"))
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
        Socket::listener(8 << 20).map(Self)
    }

    /// Repeat this while listening. The kernel stops making events in all network namespaces when the last listener of
    /// any one leaves.
    pub fn listen(&self, is_on: bool) -> Result<(), Error> {
        let outcome = self.0.set_membership(libc::NFNLGRP_CONNTRACK_NEW, is_on);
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
    let (original, server) = (entry.get(ORIGINAL)?, end(entry.get(REPLY)?, SOURCE, SOURCE_PORT)?);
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
    let (request, mut state) = (message::request(GET, family_number(family), libc::NLM_F_ACK, key), None);
    socket.ask(&request, |entry| state = tcp_state(entry.attributes())).map(|()| state)
}

/// `None` unless the entry has this protocol, and its original direction this zone.
fn flow(entry: Attributes, protocol: Protocol, zone: u16) -> Option<Flow> {
    let (original, reply) = (entry.get(ORIGINAL)?, entry.get(REPLY)?);
    (original.get(PORTS)?.array(PROTOCOL)? == [protocol.number()]).then_some(())?;
    (original.array(TUPLE_ZONE).map_or(0, u16::from_be_bytes) == zone).then_some(())?;
    Some(Flow {
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        delivered_to: end(reply, SOURCE, SOURCE_PORT)?,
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
