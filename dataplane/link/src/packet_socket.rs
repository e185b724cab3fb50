//! Sockets that send and receive whole Ethernet frames.

use std::io;
use std::os::fd::AsRawFd;

use nix::ifaddrs::getifaddrs;
use socket2::{Domain, SockFilter, Socket, Type};

/// Receives the link's frames of one EtherType that pass `filter`. The link is in this thread's namespace.
pub(crate) fn open(link: u32, ether_type: u16, filter: &[SockFilter]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(ether_type.to_be()).into()))?;
    socket.attach_filter(filter)?;
    let mut places = getifaddrs()?.filter_map(|it| it.address?.as_link_addr().copied());
    let place = places.find(|it| it.ifindex() == link as usize);
    nix::sys::socket::bind(socket.as_raw_fd(), &place.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?)?;
    Ok(socket)
}
