//! The sockets of one link and family: one for ARP or NDP, and one for the agents' advertisements.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use etherparse::{EtherType, Ethernet2Header};
use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF};
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use nodeweir_ebpf_common::ELECTION_ETHER_TYPE;
use nodeweir_model::floating::{FloatingLink, Heard};
use nodeweir_model::{Family, Mac};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::discovery::{self, ICMPV6_EVICTION, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION};
use super::frames::{BROADCAST, Frame};
use crate::{Error, packet_socket};

/// Room for the announcements of some thousand addresses.
const BUFFER_BYTES: usize = 2 << 20;
/// More than the buffer holds. It bounds the reading while frames keep coming.
const MOST_WAITING: usize = 10_000;
const LARGEST_FRAME: usize = 1514;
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

fn drain(socket: &Socket, mut each: impl FnMut(&[u8])) {
    let mut buffer = [0; LARGEST_FRAME];
    for _ in 0..MOST_WAITING {
        // The only other error says, once, that the link has gone down.
        let Ok(length) = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) else { return };
        each(&buffer[..length]);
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

/// A link's socket also gets the frames of its VLANs, and in promiscuous mode those for other machines.
fn only_of_link(link: u32) -> [SockFilter; 6] {
    [
        load(BPF_W, SKF_AD_OFF + libc::SKF_AD_IFINDEX),
        jump(BPF_JEQ, link, 0, 3),
        load(BPF_W, SKF_AD_OFF + libc::SKF_AD_PKTTYPE),
        jump(BPF_JGE, libc::PACKET_OTHERHOST.into(), 1, 0),
        keep(u32::MAX),
        keep(0),
    ]
}

fn load(size: u32, offset: i32) -> SockFilter {
    SockFilter::new((BPF_LD | size | BPF_ABS) as u16, 0, 0, offset as u32)
}

fn jump(comparison: u32, value: u32, if_true: u8, if_false: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | comparison) as u16, if_true, if_false, value)
}

fn keep(bytes: u32) -> SockFilter {
    SockFilter::new(BPF_RET as u16, 0, 0, bytes)
}
