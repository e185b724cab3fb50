//! Makes an idle TCP socket speak, so that the node can reset it. A reset needs numbers that only the socket knows.

use std::io;
use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use socket2::{Domain, Protocol, Socket, Type};

use crate::Error;

/// Sends `client` a segment outside its window in the name of `server`, which it answers with an acknowledgement.
pub fn nudge(client: SocketAddr, server: SocketAddr, mark: u32) -> Result<(), Error> {
    let builder = match (server.ip(), client.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => return Ok(()),
    };
    let send = || {
        let mut packet = Vec::new();
        // It has data, since the kernel limits its answers to empty segments.
        let segment = builder.tcp(server.port(), client.port(), 0, 0).ack(0);
        segment.write(&mut packet, &[0]).map_err(io::Error::other)?;
        let socket = Socket::new(Domain::for_address(client), Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
        socket.set_mark(mark)?;
        socket.send_to(&packet, &SocketAddr::new(client.ip(), 0).into())
    };
    send().map(drop).map_err(Error::during(format_args!("send a segment to {client}")))
}
