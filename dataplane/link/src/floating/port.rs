//! The sockets of one link and family: one for ARP or NDP, and one for the agents' advertisements.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use etherparse::{EtherType, Ethernet2Header};
use libc::{BPF_B, BPF_JEQ};
use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_ebpf_common::ELECTION_ETHER_TYPE;
use nodeweir_model::floating::{FloatingLink, Heard};
use nodeweir_model::{Family, Mac};
use socket2::{Domain, Protocol, Socket, Type};

use crate::Error;
use crate::discovery::{self, ICMPV6_EVICTION, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION};
use crate::frames::{BROADCAST, Frame};
use crate::packet_socket::{self, drain, jump, keep, load, only_of_link};

/// Room for the announcements of some thousand addresses.
const BUFFER_BYTES: usize = 2 << 20;
/// A burst waits for room in the link's queue, but not on a link that is stuck.
const SEND_TIMEOUT: Duration = Duration::from_millis(20);

pub struct Port {
    name: String,
    mac: Mac,
    family: Family,
    /// It sends all frames.
    advertisements: Socket,
    discovery: Socket,
}

impl Port {
    pub fn open(link: &FloatingLink, family: Family) -> Result<Self, Error> {
        let open = || {
            let advertisements = packet_socket::open(link.index, ELECTION_ETHER_TYPE, &only_of_link(link.index))?;
            advertisements.set_write_timeout(Some(SEND_TIMEOUT))?;
            let discovery = match family {
                Family::V4 => packet_socket::open(link.index, EtherType::ARP.0, &only_of_link(link.index))?,
                Family::V6 => ndp_socket(link)?,
            };
            for socket in [&advertisements, &discovery] {
                // In a user namespace, the usual limit has to do.
                let _ = setsockopt(socket, sockopt::RcvBufForce, &BUFFER_BYTES);
            }
            Ok(Self { name: link.name.clone(), mac: link.mac, family, advertisements, discovery })
        };
        open().map_err(Error::during(format_args!("open the sockets for floating addresses on {}", link.name)))
    }

    /// `own` is the node's address in the subnet of `address`.
    pub fn probe(&self, own: IpAddr, address: IpAddr) -> Result<(), Error> {
        self.send(discovery::probe(self.mac, own, address))
    }

    /// A switch that answers broadcasts from its own cache does not answer this.
    pub fn probe_machine(&self, machine: Mac, own: IpAddr, address: IpAddr) -> Result<(), Error> {
        self.send(discovery::probe(self.mac, own, address).map(|frame| Frame { to: machine, ..frame }))
    }

    pub fn announce(&self, own: IpAddr, address: IpAddr) -> Result<(), Error> {
        self.send(discovery::announcements(self.mac, own, address))
    }

    pub fn evict(&self, node: Mac, address: IpAddr) -> Result<(), Error> {
        self.send(discovery::eviction(self.mac, node, address))
    }

    pub fn advertise(&self, payload: Vec<u8>) -> Result<(), Error> {
        self.send([Frame { to: BROADCAST, ether_type: EtherType(ELECTION_ETHER_TYPE), payload }])
    }

    fn send(&self, frames: impl IntoIterator<Item = Frame>) -> Result<(), Error> {
        let send = |frame: Frame| self.advertisements.send(&frame.bytes(self.mac)).map(drop);
        frames.into_iter().try_for_each(send).map_err(Error::during(format_args!("send on {}", self.name)))
    }

    /// All that has arrived. `read` gets the sender and the payload of each advertisement, and may reject it.
    pub fn receive(&self, mut read: impl FnMut(Mac, &[u8]) -> Option<Heard>) -> Vec<Heard> {
        let mut all = Vec::new();
        drain(&self.advertisements, |frame| {
            if let Ok((header, payload)) = Ethernet2Header::from_slice(frame) {
                all.extend(read(Mac(header.source), payload));
            }
        });
        drain(&self.discovery, |packet| match self.family {
            Family::V4 => all.extend(packet.get(Ethernet2Header::LEN..).and_then(discovery::read_arp)),
            Family::V6 => all.extend(discovery::read_ndp(packet)),
        });
        all
    }
}

/// A packet socket for IPv6 would cost every packet of that family a copy.
fn ndp_socket(link: &FloatingLink) -> io::Result<Socket> {
    const HOP_LIMIT: i32 = libc::SKF_NET_OFF + 7;
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
    socket.bind_device(Some(link.name.as_bytes()))?;
    // The hop limit shows that no router has forwarded the message.
    socket.attach_filter(&[
        load(BPF_B, HOP_LIMIT),
        jump(BPF_JEQ, u8::MAX.into(), 0, 5),
        load(BPF_B, 0),
        jump(BPF_JEQ, NEIGHBOUR_SOLICITATION.into(), 2, 0),
        jump(BPF_JEQ, NEIGHBOUR_ADVERTISEMENT.into(), 1, 0),
        jump(BPF_JEQ, ICMPV6_EVICTION.into(), 0, 1),
        keep(u32::MAX),
        keep(0),
    ])?;
    // What came before the filter may be from anywhere.
    drain(&socket, |_| ());
    Ok(socket)
}
