//! Sockets that send and receive whole Ethernet frames.

use std::io;
use std::os::fd::AsRawFd;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, SockFilter, Socket, Type};

/// More than a buffer holds. It bounds the reading while frames keep coming.
const MOST_WAITING: usize = 10_000;
const LARGEST_FRAME: usize = 1514;

/// Receives the link's frames of one EtherType that pass `filter`. The link is in this thread's namespace.
pub(crate) fn open(link: u32, ether_type: u16, filter: &[SockFilter]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(ether_type.to_be()).into()))?;
    socket.attach_filter(filter)?;
    let mut places = getifaddrs()?.filter_map(|it| it.address?.as_link_addr().copied());
    let place = places.find(|it| it.ifindex() == link as usize);
    nix::sys::socket::bind(socket.as_raw_fd(), &place.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?)?;
    Ok(socket)
}

pub(crate) fn drain(socket: &Socket, mut each: impl FnMut(&[u8])) {
    let mut buffer = [0; LARGEST_FRAME];
    for _ in 0..MOST_WAITING {
        // The only other error says, once, that the link has gone down.
        let Ok(length) = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) else { return };
        each(&buffer[..length]);
    }
}

/// A link's socket also gets the frames of its VLANs, and in promiscuous mode those for other machines.
pub(crate) fn only_of_link(link: u32) -> [SockFilter; 6] {
    [
        load(BPF_W, SKF_AD_OFF + libc::SKF_AD_IFINDEX),
        jump(BPF_JEQ, link, 0, 3),
        load(BPF_W, SKF_AD_OFF + libc::SKF_AD_PKTTYPE),
        jump(BPF_JGE, libc::PACKET_OTHERHOST.into(), 1, 0),
        keep(u32::MAX),
        keep(0),
    ]
}

pub(crate) fn load(size: u32, offset: i32) -> SockFilter {
    SockFilter::new((BPF_LD | size | BPF_ABS) as u16, 0, 0, offset as u32)
}

pub(crate) fn jump(comparison: u32, value: u32, if_true: u8, if_false: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | comparison) as u16, if_true, if_false, value)
}

pub(crate) fn keep(bytes: u32) -> SockFilter {
    SockFilter::new(BPF_RET as u16, 0, 0, bytes)
}
