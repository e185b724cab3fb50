//! The programs' tuples, to and from addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_model::Protocol;

use crate::bpf::words;

/// One direction of a connection, as its packets arrive on the node.
pub struct CachedFlow {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl CachedFlow {
    pub(super) fn of(Tuple { source, destination, ports, ether_type, protocol }: Tuple) -> Self {
        let end = |words: [u32; 4], port: u32| {
            let ip: IpAddr = match i32::from(u16::from_be(ether_type)) {
                libc::ETH_P_IP => words[0].to_ne_bytes().into(),
                _ => {
                    Ipv6Addr::from_bits(words.iter().fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word))))
                        .into()
                }
            };
            SocketAddr::new(ip, port as u16)
        };
        let ports = u32::from_be(ports);
        Self { protocol: protocol as u8, source: end(source, ports >> 16), destination: end(destination, ports) }
    }
}

pub(super) fn of_tcp(source: SocketAddr, destination: SocketAddr) -> Tuple {
    let ether_type = if source.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
    Tuple {
        source: words(source.ip()),
        destination: words(destination.ip()),
        ports: (u32::from(source.port()) << 16 | u32::from(destination.port())).to_be(),
        ether_type: (ether_type as u16).to_be(),
        protocol: Protocol::Tcp.number().into(),
    }
}
