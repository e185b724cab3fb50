//! Policy's backstop. It stops the packets of the pods under policy, unless the table has judged them.
#![no_std]
#![no_main]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::TcContext;
use network_types::ip::{IpProto, Ipv4Hdr};
use network_types::tcp::TcpHdr;
use nodeweir_ebpf::backstop::{hides_behind_tags, hold, is_held, protocol, stays_on_node};
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT, Packet, offset};
use nodeweir_ebpf_common::backstop::{MAX_LINKS, held, needs, stamp};

nodeweir_ebpf::program!();

/// By the index of the link. Index 0 stands for an unknown link, and has every need of egress that any link has.
#[map(name = "needs_v1")]
static NEEDS: HashMap<u32, u32> = HashMap::pinned(MAX_LINKS, BPF_F_NO_PREALLOC);

const TCP: u8 = IpProto::Tcp as u8;
const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;
const MORE_FRAGMENTS: u8 = 1;

/// On the egress of every link that a packet can be routed to. The gates stamp a packet in the chain that judges it, so
/// this also stops one that was in flight when the table went.
#[classifier]
pub fn nodeweir_leave(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    let stamps = frame.priority();
    if stamps >= stamp::FOREIGN || !is_forwarded(frame) {
        return NEXT;
    }
    let lacks_egress = stamps & stamp::EGRESS == 0 && needs_egress_stamp(frame);
    let lacks_ingress = stamps & stamp::INGRESS == 0 && needs_of(&packet, frame.link()) & needs::INGRESS != 0;
    if lacks_egress || lacks_ingress { DROP } else { NEXT }
}

/// On the ingress of a pod's link. No program sees a packet between the input hook and the node's sockets.
#[classifier]
pub fn nodeweir_enter(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    if hides_behind_tags(frame) {
        return DROP;
    }
    if is_held(frame, held::FOR_SOURCE_CHECK) || cannot_open_connection(&packet) == Some(true) {
        return NEXT;
    }
    if needs_of(&packet, frame.link()) & needs::TO_NODE != 0 && stays_on_node(frame) {
        return hold(frame, held::FOR_POLICY);
    }
    NEXT
}

/// When the kernel cuts a forwarded IPv6 packet into fragments again, they may lose their link. It then reads as 0.
#[inline(always)]
fn is_forwarded(frame: Frame) -> bool {
    let packet = frame.context();
    frame.arrival_link() != 0 || !frame.has_socket() && packet.ether_type() == IPV6 && is_fragment(&packet)
}

/// A link such as WireGuard's has no Ethernet header.
#[inline(always)]
fn is_fragment(packet: &TcContext) -> bool {
    let next_header = match packet.read::<u16>(offset::ETHER_TYPE) {
        Some(IPV6) => protocol(packet),
        _ => packet.read(offset::IPV6_NEXT_HEADER - offset::NETWORK_HEADER),
    };
    next_header == Some(IpProto::Ipv6Frag as u8)
}

/// A bridged packet that was translated can pass the bridge's own link before the gates, so only ports check those.
#[inline(always)]
fn needs_egress_stamp(frame: Frame) -> bool {
    let packet = frame.context();
    let arrival = needs_of(&packet, frame.arrival_link());
    let is_from_port = arrival & needs::BETWEEN_PORTS != 0;
    arrival & needs::EGRESS != 0 || is_from_port && needs_of(&packet, frame.link()) & needs::BETWEEN_PORTS != 0
}

/// Those of the packet's family are the lowest bits.
#[inline(always)]
fn needs_of(packet: &TcContext, link: u32) -> u32 {
    let shift = match packet.ether_type() {
        IPV4 => 0,
        IPV6 => needs::IPV6,
        _ => return 0,
    };
    NEEDS.value(&link).map_or(0, |all| *all >> shift)
}

/// Whether the packet cannot open a connection: a TCP segment with ACK, or neighbour discovery.
/// The kubelet's probes depend on both.
#[inline(always)]
fn cannot_open_connection(packet: &TcContext) -> Option<bool> {
    let (protocol, transport) = if packet.ether_type() == IPV4 {
        let header = packet.read_header::<Ipv4Hdr, { offset::NETWORK_HEADER }>()?;
        if header.frag_offset() != 0 || header.frag_flags() & MORE_FRAGMENTS != 0 {
            return None;
        }
        (header.proto, offset::NETWORK_HEADER + usize::from(header.ihl()))
    } else {
        (packet.read_header::<u8, { offset::IPV6_NEXT_HEADER }>()?, offset::IPV6_PAYLOAD)
    };
    match protocol {
        TCP => Some(packet.read::<TcpHdr>(transport)?.ack() != 0),
        ICMPV6 => Some(matches!(packet.read::<u8>(transport)?, 135 | 136)),
        _ => None,
    }
}
