//! Reads and writes the attributes of conntrack's messages.

use std::net::{IpAddr, SocketAddr};

use nodeweir_link::netlink::{Attributes, attribute, nested};
use nodeweir_model::Protocol;

// Attributes of a flow, of a tuple and of a tuple's protocol, from `nfnetlink_conntrack.h`.
pub const ORIGINAL: u16 = 1;
pub const REPLY: u16 = 2;
pub const STATUS: u16 = 3;
pub const PROTOCOL_INFO: u16 = 4;
pub const TIMEOUT: u16 = 7;
pub const ID: u16 = 12;
pub const ZONE: u16 = 18;
pub const FILTER: u16 = 25;
pub const STATUS_MASK: u16 = 26;
pub const ADDRESSES: u16 = 1;
pub const PORTS: u16 = 2;
pub const TUPLE_ZONE: u16 = 3;
pub const SOURCE: u16 = 1;
pub const DESTINATION: u16 = 2;
pub const PROTOCOL: u16 = 1;
pub const SOURCE_PORT: u16 = 2;
pub const DESTINATION_PORT: u16 = 3;
pub const TCP_INFO: u16 = 1;
pub const TCP_STATE: u16 = 1;

/// A value of [`TCP_STATE`].
pub const TIME_WAIT: u8 = 7;

/// Some kernels invert IPv6 address filters, so the kernel filters by protocol and port only.
pub fn filter(protocol: Protocol, port: Option<u16>) -> Vec<u8> {
    let mut wanted = attribute(PROTOCOL, &[protocol.number()]);
    let mut flags = 1_u32 << 3;
    if let Some(port) = port {
        wanted.extend(attribute(DESTINATION_PORT, &port.to_be_bytes()));
        flags |= 1 << 5;
    }
    [nested(ORIGINAL, &nested(PORTS, &wanted)), nested(FILTER, &attribute(ORIGINAL, &flags.to_ne_bytes()))].concat()
}

pub fn tuple(direction: u16, protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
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

pub fn tcp_state(entry: Attributes) -> Option<u8> {
    entry.get(PROTOCOL_INFO)?.get(TCP_INFO)?.array(TCP_STATE).map(u8::from_be_bytes)
}

/// The port is 0 for a protocol that has none.
pub fn end(tuple: Attributes, side: u16, port: u16) -> Option<SocketAddr> {
    Some(SocketAddr::new(address(tuple, side)?, tuple.get(PORTS)?.array(port).map_or(0, u16::from_be_bytes)))
}

/// Each IPv6 attribute's number is that of its IPv4 counterpart plus two.
pub fn address(tuple: Attributes, side: u16) -> Option<IpAddr> {
    let addresses = tuple.get(ADDRESSES)?;
    addresses.array::<4>(side).map(IpAddr::from).or_else(|| addresses.array::<16>(side + 2).map(IpAddr::from))
}

/// The id keeps a newer flow with the same tuple from being deleted instead.
pub fn identity(entry: Attributes) -> Vec<u8> {
    let part = |(kind, value): (u16, Attributes)| match kind {
        ORIGINAL => nested(kind, value.0),
        ID | ZONE => attribute(kind, value.0),
        _ => Vec::new(),
    };
    entry.all().flat_map(part).collect()
}
