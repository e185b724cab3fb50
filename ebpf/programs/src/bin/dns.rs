//! Marks a pod's DNS packets while the node's cache can take them. nftables does the translation.
#![no_std]
#![no_main]

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{Array, PerCpuArray};
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::debug;
use network_types::ip::{IpProto, Ipv4Hdr};
use network_types::tcp::TcpHdr;
use nodeweir_ebpf::{Edit, IPV4, IPV6, NEXT, Packet, Socket, Tuple, offset, same, tcp_socket, udp_socket};
use nodeweir_ebpf_common::{Queries, Steering, Words};

nodeweir_ebpf::program!();

#[map(name = "steering_v1")]
static STEERING: Array<Steering> = Array::pinned(2, 0);
#[map(name = "queries_v1")]
static QUERIES: PerCpuArray<Queries> = PerCpuArray::pinned(2, 0);

const TCP: u8 = IpProto::Tcp as u8;
const UDP: u8 = IpProto::Udp as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;

#[classifier]
pub fn nodeweir_dns(packet: TcContext) -> i32 {
    let _ = steer(&packet);
    NEXT
}

#[inline(always)]
fn steer(packet: &TcContext) -> Option<()> {
    let (family, destination) = match packet.ether_type() {
        IPV4 => (0, [packet.read_header::<_, { offset::IPV4_DESTINATION }>()?, 0, 0, 0]),
        IPV6 => (1, packet.read_header::<_, { offset::IPV6_DESTINATION }>()?),
        _ => return None,
    };
    let steering = STEERING.get(family).filter(|steering| same(&destination, &steering.cluster_dns))?;
    let (source, protocol, transport) = if family == 0 { ipv4(packet) } else { ipv6(packet) }?;
    let ports: u32 = packet.read(transport).filter(|&ports| u32::from_be(ports) as u16 == 53)?;

    let tuple = Tuple { ipv6: family == 1, source, destination: steering.cache, ports };
    let answers = steering.cache_answers != 0;
    let (to_cache, is_new) = match protocol {
        UDP => (answers && udp_socket(packet, &tuple) != Socket::None, true),
        TCP => {
            let is_new = packet.read::<TcpHdr>(transport)?.syn() != 0;
            // A connection stays on the path of its first segment.
            let socket = tcp_socket(packet, &tuple);
            (if is_new { answers && socket != Socket::None } else { socket == Socket::Other }, is_new)
        }
        _ => return None,
    };
    if to_cache {
        packet.add_mark(steering.mark);
    }
    if is_new {
        QUERIES.edit(&family, |queries| {
            queries.to_cache += u64::from(to_cache);
            queries.to_cluster += u64::from(!to_cache);
        });
        let port = (u32::from_be(ports) >> 16) as u16;
        debug!(packet, "DNS query: protocol={} source_port={} to_cache={}", protocol, port, u8::from(to_cache));
    }
    Some(())
}

/// Returns the source, the protocol and the transport header's offset. Skips later fragments, which have no such
/// header; the reassembled packet keeps the first fragment's mark.
#[inline(always)]
fn ipv4(packet: &TcContext) -> Option<(Words, u8, usize)> {
    let header: Ipv4Hdr = packet.read(offset::NETWORK_HEADER)?;
    let source = u32::from_ne_bytes(header.src_addr);
    let transport = offset::NETWORK_HEADER + usize::from(header.ihl());
    (header.frag_offset() == 0).then_some(([source, 0, 0, 0], header.proto, transport))
}

#[inline(always)]
fn ipv6(packet: &TcContext) -> Option<(Words, u8, usize)> {
    let source = packet.read(offset::IPV6_SOURCE)?;
    let payload = offset::IPV6_PAYLOAD;
    match packet.read(offset::IPV6_NEXT_HEADER)? {
        FRAGMENT => {
            let header: [u8; 4] = packet.read(payload)?;
            (header[2] == 0 && header[3] & 0xf8 == 0).then_some((source, header[0], payload + 8))
        }
        protocol => Some((source, protocol, payload)),
    }
}
