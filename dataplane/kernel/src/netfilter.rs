//! The sockets and the header that all of netfilter's subsystems share.

use nodeweir_link::netlink::{self, Bus, Socket};
use nodeweir_model::Family;

use crate::Error;

/// The largest datagram that the kernel makes for a dump.
pub const DATAGRAM: usize = 32 * 1024;
/// An error echoes its request, which is at most 64 KiB.
pub const BUFFER_BYTES: usize = 3 * DATAGRAM;
/// The operation in the error for any socket that cannot be set up.
pub const OPEN: &str = "open a netfilter socket";

pub fn socket() -> Result<Socket, Error> {
    let socket = Socket::open(Bus::Netfilter, BUFFER_BYTES).map_err(Error::during(OPEN))?;
    socket.set_nonblocking().map_err(Error::during(OPEN))?;
    Ok(socket)
}

/// For messages that come unasked. Up to `backlog` bytes of them wait in the kernel.
pub fn listener(backlog: usize) -> Result<Socket, Error> {
    let socket = socket()?;
    socket.request_backlog(backlog);
    socket.ignore_overflows().map_err(Error::during(OPEN))?;
    Ok(socket)
}

pub fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

pub const fn kind(subsystem: i32, command: i32) -> u16 {
    (subsystem << 8 | command) as u16
}

pub fn request(kind: u16, family: u8, flags: i32, attributes: &[u8]) -> Vec<u8> {
    netlink::request(kind, [family, 0, 0, 0], flags, attributes)
}

/// A request about one of the subsystem's numbered resources, such as an nflog group.
pub fn request_about(kind: u16, resource: u16, flags: i32, attributes: &[u8]) -> Vec<u8> {
    netlink::request(kind, u32::from(resource).to_be_bytes(), flags, attributes)
}
