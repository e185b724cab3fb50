//! The TCP connections of this thread's namespace, and which end has opened each.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use crate::Error;
use crate::error::optional;

const LISTENING: &str = "0A";
/// ESTABLISHED, and the states of a connection that only one end has closed.
const OPEN: [&str; 4] = ["01", "04", "05", "08"];
/// Systems pick a client's port from here up.
const FIRST_CLIENT_PORT: u16 = 32768;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TcpEnds {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// Without those on the loopback.
pub fn connections() -> Result<Vec<TcpEnds>, Error> {
    let mut text = String::new();
    for file in ["tcp", "tcp6"] {
        let read = fs::read_to_string(format!("/proc/thread-self/net/{file}"));
        text += &optional(read.map_err(Error::during("list TCP sockets")))?.unwrap_or_default();
    }
    Ok(read(&text))
}

fn read(text: &str) -> Vec<TcpEnds> {
    let sockets = || {
        text.lines().filter_map(|line| {
            let mut fields = line.split_whitespace().skip(1);
            Some((end(fields.next()?)?, end(fields.next()?)?, fields.next()?))
        })
    };
    let listening: HashSet<u16> = sockets().filter(|it| it.2 == LISTENING).map(|(own, ..)| own.port()).collect();
    let ends = |(own, peer, _): (SocketAddr, SocketAddr, _)| {
        // The kernel does not record who has opened a connection, and a server may have closed its listener.
        let is_server =
            listening.contains(&own.port()) || own.port() < FIRST_CLIENT_PORT && peer.port() >= FIRST_CLIENT_PORT;
        if is_server { TcpEnds { client: peer, server: own } } else { TcpEnds { client: own, server: peer } }
    };
    sockets().filter(|(own, _, state)| OPEN.contains(state) && !own.ip().is_loopback()).map(ends).collect()
}

/// The kernel prints each 32 bits of an address in the machine's byte order.
fn end(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut octets = Vec::new();
    for start in (0..address.len()).step_by(8) {
        octets.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&*octets) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[test]
fn a_listener_or_the_ports_tell_who_is_the_server() {
    let text = "  sl  local_address rem_address   st
        0: 00000000:9C40 00000000:0000 0A
        1: 0200000A:9C40 0900000A:0400 01
        2: 0200000A:0050 0900000A:8000 08
        3: 0200000A:0300 0900000A:0801 01
        4: 0100007F:0050 0100007F:8000 01
        5: 0200000A:0050 0900000A:8001 06
        6: 0000000000000000FFFF00000200000A:8000 0000000000000000FFFF00000900000A:0050 01";
    let found: Vec<String> = read(text).iter().map(|it| format!("{} {}", it.client, it.server)).collect();
    let expected = [
        "10.0.0.9:1024 10.0.0.2:40000",
        "10.0.0.9:32768 10.0.0.2:80",
        "10.0.0.2:768 10.0.0.9:2049",
        "10.0.0.2:32768 10.0.0.9:80",
    ];
    assert_eq!(found, expected);
}
