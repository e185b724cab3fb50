//! Signs a TCP connection's segments (RFC 2385). No library that we use has this option.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use socket2::Socket;

use crate::Error;

const LONGEST_KEY: usize = 80;
/// The layout of `struct tcp_md5sig`: a `sockaddr_storage`, the key's length among other fields, and the key.
const KEY_LENGTH_AT: usize = 130;
const KEY_AT: usize = 136;

/// Call before the socket connects. It then also drops the segments of `peer` that lack the signature.
#[allow(unsafe_code)]
pub fn sign_segments(socket: &Socket, peer: IpAddr, key: &[u8]) -> Result<(), Error> {
    let failed = Error::during("set a TCP MD5 key");
    if key.len() > LONGEST_KEY {
        return Err(failed(io::ErrorKind::InvalidInput.into()));
    }
    let mut option = [0_u8; KEY_AT + LONGEST_KEY];
    let mut put = |at: usize, bytes: &[u8]| option[at..][..bytes.len()].copy_from_slice(bytes);
    match peer {
        IpAddr::V4(peer) => {
            put(0, &(libc::AF_INET as u16).to_ne_bytes());
            put(std::mem::offset_of!(libc::sockaddr_in, sin_addr), &peer.octets());
        }
        IpAddr::V6(peer) => {
            put(0, &(libc::AF_INET6 as u16).to_ne_bytes());
            put(std::mem::offset_of!(libc::sockaddr_in6, sin6_addr), &peer.octets());
        }
    }
    put(KEY_LENGTH_AT, &(key.len() as u16).to_ne_bytes());
    put(KEY_AT, key);
    let length = option.len() as libc::socklen_t;
    // SAFETY: the kernel copies `length` bytes, and `option` has that many.
    let outcome = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_MD5SIG, option.as_ptr().cast(), length)
    };
    if outcome == 0 { Ok(()) } else { Err(failed(io::Error::last_os_error())) }
}
