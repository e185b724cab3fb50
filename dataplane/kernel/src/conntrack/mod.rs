//! Reads and deletes conntrack entries. A dump is checked as it streams in, so memory does not grow with the table.

mod adoption;
mod announcement;
mod attributes;
mod deletions;
mod entries;
mod events;
mod recreate;
mod sctp;
mod tcp;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use nodeweir_link::netlink::{Attributes, Socket, attribute};
use nodeweir_model::flows::Flow;
use nodeweir_model::{Concern, Family, Protocol};

pub use self::adoption::Reversed;
use self::announcement::{Announcement, flows_of};
use self::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PORTS, PROTOCOL, REPLY, SOURCE, SOURCE_PORT, STATUS, STATUS_MASK,
    TUPLE_ZONE, address, end, filter, identity, tcp_state, tuple,
};
pub use self::deletions::Deletions;
pub use self::entries::{Entry, Stage};
pub use self::events::NewConnections;
pub use self::tcp::{Direction, TcpConnection};
use crate::netfilter::{self, family_number};
use crate::{Announcer, Error};

const UPDATE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 0);
const GET: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 1);
const DELETE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 2);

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
        announcer: &Announcer,
        stale: impl Fn(Flow) -> bool,
    ) -> Result<u64, Error> {
        self.delete(family, &filter(Protocol::Udp, port), announcer, |entry| {
            flow(entry, Protocol::Udp, zone).is_some_and(&stale)
        })
    }

    /// Deletes the entries that are `stale`, and counts them. Of TCP's it deletes only those whose SYN has no answer.
    pub fn delete_stale(
        &mut self,
        family: Family,
        protocol: Protocol,
        port: Option<u16>,
        announcer: &Announcer,
        stale: impl Fn(Flow) -> bool,
    ) -> Result<u64, Error> {
        let is_stale = |entry: Attributes| flow(entry, protocol, 0).is_some_and(&stale);
        if protocol != Protocol::Tcp {
            return self.delete(family, &filter(protocol, port), announcer, is_stale);
        }
        let mut announcement = Announcement::new(announcer);
        let mut suspects = Vec::new();
        let mut deleted = 0;
        dump(&mut self.reader, family, &unanswered(port), |entry| {
            if tcp_state(entry) == Some(SYN_SENT) && is_stale(entry) {
                suspects.push((identity(entry), flows_of(entry)));
            }
            if suspects.len() == MOST_SUSPECTS {
                deleted +=
                    delete_if_unanswered(&mut self.writer, family, std::mem::take(&mut suspects), &mut announcement)?;
            }
            Ok(())
        })?;
        let rest = delete_if_unanswered(&mut self.writer, family, suspects, &mut announcement);
        Ok(deleted + rest.map_err(Error::during("delete a conntrack entry"))?)
    }

    /// The servers that have not answered a translated TCP handshake.
    pub fn awaited_servers(&mut self, family: Family) -> Result<BTreeSet<SocketAddr>, Error> {
        let mut servers = BTreeSet::new();
        let mut suspects = Vec::new();
        dump(&mut self.reader, family, &unanswered(None), |entry| {
            if tcp_state(entry) == Some(SYN_SENT)
                && let Some(flow) = flow(entry, Protocol::Tcp, 0)
                && flow.delivered_to != flow.addressed_to
            {
                if suspects.len() < MOST_SUSPECTS {
                    suspects.push((identity(entry), flow.delivered_to));
                } else {
                    servers.insert(flow.delivered_to);
                }
            }
            Ok(())
        })?;
        // Let the handshakes that are under way finish.
        if !suspects.is_empty() {
            std::thread::sleep(HANDSHAKE);
        }
        for (identity, server) in suspects {
            let state = current_state(&mut self.reader, family, &identity);
            if state.map_err(Error::during("read a conntrack entry"))? == Some(SYN_SENT) {
                servers.insert(server);
            }
        }
        Ok(servers)
    }

    /// Deletes the flows of any protocol that have one of the `addresses` at either end, and counts them.
    pub fn forget(&mut self, addresses: &BTreeSet<IpAddr>, announcer: &Announcer) -> Result<u64, Error> {
        self.forget_and_survey(addresses, announcer, |_| ())
    }

    /// As [`forget`](Self::forget), and `kept` gets both ends of each flow that stays.
    pub fn forget_and_survey(
        &mut self,
        addresses: &BTreeSet<IpAddr>,
        announcer: &Announcer,
        mut kept: impl FnMut(IpAddr),
    ) -> Result<u64, Error> {
        let mut announcement = Announcement::new(announcer);
        announcement.note(addresses.iter().copied().map(Concern::Address));
        let mut deleted = 0;
        // The kernel walks its whole table even for one family.
        dump_families(&mut self.reader, libc::NFPROTO_UNSPEC as u8, &[], |entry| {
            let ends = [ORIGINAL, REPLY].map(|direction| address(entry.get(direction)?, SOURCE));
            match ends.iter().flatten().find(|ip| addresses.contains(ip)) {
                Some(&ip) => {
                    deleted +=
                        u64::from(ask_about(&mut self.writer, DELETE, Family::of(ip), &identity(entry), |_| ())?);
                }
                None => ends.into_iter().flatten().for_each(&mut kept),
            }
            Ok(())
        })?;
        Ok(deleted)
    }

    fn delete(
        &mut self,
        family: Family,
        filter: &[u8],
        announcer: &Announcer,
        is_stale: impl Fn(Attributes) -> bool,
    ) -> Result<u64, Error> {
        let mut announcement = Announcement::new(announcer);
        let mut deleted = 0;
        dump(&mut self.reader, family, filter, |entry| {
            if is_stale(entry) {
                announcement.note(flows_of(entry));
                deleted += u64::from(ask_about(&mut self.writer, DELETE, family, &identity(entry), |_| ())?);
            }
            Ok(())
        })?;
        Ok(deleted)
    }
}

/// A filter for TCP entries. Kernels before 5.15 also list those that have an answer.
fn unanswered(port: Option<u16>) -> Vec<u8> {
    [filter(Protocol::Tcp, port), attribute(STATUS, &[0; 4]), attribute(STATUS_MASK, &SEEN_REPLY.to_be_bytes())]
        .concat()
}

/// It goes on to the end even if `act` fails for an entry.
fn dump(
    socket: &mut Socket,
    family: Family,
    filter: &[u8],
    act: impl FnMut(Attributes) -> io::Result<()>,
) -> Result<(), Error> {
    dump_families(socket, family_number(family), filter, act)
}

/// `families` is netfilter's number for one family, or for all.
fn dump_families(
    socket: &mut Socket,
    families: u8,
    filter: &[u8],
    mut act: impl FnMut(Attributes) -> io::Result<()>,
) -> Result<(), Error> {
    let request = netfilter::request(GET, families, libc::NLM_F_DUMP, filter);
    let mut failure = None;
    let listed = socket.ask(&request, |entry| {
        if let Err(error) = act(entry.attributes()) {
            failure = Some(error);
        }
    });
    listed.map_err(Error::during("list conntrack entries"))?;
    failure.map_or(Ok(()), Err).map_err(Error::during("change or delete a conntrack entry"))
}

/// A delete cannot depend on the state. So let the handshakes that are under way finish, and look at each again.
fn delete_if_unanswered(
    socket: &mut Socket,
    family: Family,
    suspects: Vec<(Vec<u8>, Vec<Concern>)>,
    announcement: &mut Announcement,
) -> io::Result<u64> {
    if !suspects.is_empty() {
        std::thread::sleep(HANDSHAKE);
    }
    let mut deleted = 0;
    for (identity, flows) in suspects {
        if current_state(socket, family, &identity)? == Some(SYN_SENT) {
            announcement.note(flows);
            deleted += u64::from(ask_about(socket, DELETE, family, &identity, |_| ())?);
        }
    }
    Ok(deleted)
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

fn current_state(socket: &mut Socket, family: Family, key: &[u8]) -> io::Result<Option<u8>> {
    let mut state = None;
    ask_about(socket, GET, family, key, |entry| state = tcp_state(entry)).map(|_| state)
}

/// `None` unless the entry has this protocol, and its original direction this zone.
fn flow(entry: Attributes, protocol: Protocol, zone: u16) -> Option<Flow> {
    let original = entry.get(ORIGINAL)?;
    let reply = entry.get(REPLY)?;
    let has_protocol = original.get(PORTS)?.array(PROTOCOL)? == [protocol.number()];
    if !has_protocol || original.array(TUPLE_ZONE).map_or(0, u16::from_be_bytes) != zone {
        return None;
    }
    Some(Flow {
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        delivered_to: end(reply, SOURCE, SOURCE_PORT)?,
        is_associated: sctp::is_associated(entry),
    })
}
