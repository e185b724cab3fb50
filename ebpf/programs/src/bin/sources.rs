//! The pod network's backstop. It stops the packets that could be forged, unless the table has checked them.
#![no_std]
#![no_main]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{HashMap, LpmTrie};
use aya_ebpf::programs::TcContext;
use network_types::ip::IpProto;
use nodeweir_ebpf::backstop::{destination, hides_behind_tags, hold, protocol, source};
use nodeweir_ebpf::forwarding::{Frame, LAST_TAG};
use nodeweir_ebpf::{DROP, Edit, IPV4, NEXT, Packet, extensions, same};
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::backstop::{MAX_LINKS, MAX_RANGES, OPEN, PodAddresses, held, stamp, tag};

nodeweir_ebpf::program!();

/// By the index of the link.
#[map(name = "pods_v1")]
static PODS: HashMap<u32, PodAddresses> = HashMap::pinned(MAX_LINKS, BPF_F_NO_PREALLOC);
/// The sources that never arrive on an uplink.
#[map(name = "inner_ranges_v1")]
static INNER_RANGES: LpmTrie<Words, u8> = LpmTrie::pinned(MAX_RANGES, BPF_F_NO_PREALLOC);
/// The sources that arrive through a tunnel are [`OPEN`].
#[map(name = "tunnel_sources_v1")]
static TUNNEL_SOURCES: LpmTrie<Words, u8> = LpmTrie::pinned(MAX_RANGES, BPF_F_NO_PREALLOC);
/// The Nodes' addresses to which only the table steers pods' packets into WireGuard.
#[map(name = "sealed_nodes_v1")]
static ENCRYPTED_NODES: LpmTrie<Words, u8> = LpmTrie::pinned(MAX_RANGES, BPF_F_NO_PREALLOC);

/// On the ingress of a pod's link.
#[classifier]
pub fn nodeweir_pod(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    let Some(source) = source(&packet) else { return if hides_behind_tags(frame) { DROP } else { NEXT } };
    // A pod can tag its own packets, and the tag of a tunnel packet stays with the one inside.
    if frame.tag() > LAST_TAG.into() && !is_tcp(frame) {
        return hold(frame, held::FOR_SOURCE_CHECK);
    }
    let is_own = PODS.value(&frame.link()).is_some_and(|pod| match packet.ether_type() {
        IPV4 => source[3] == pod.ipv4,
        _ => same(&source, &pod.ipv6),
    });
    let is_plain = is_own && !destination(&packet).is_some_and(|address| is_in(&ENCRYPTED_NODES, address));
    // The map has zeros for an address that the pod lacks. Policy's backstop may be holding the packet.
    if is_plain && source[3] != 0 && frame.priority() == 0 {
        frame.set_priority(stamp::OWN_SOURCE);
    }
    if is_plain || is_link_local(source) { NEXT } else { hold(frame, held::FOR_SOURCE_CHECK) }
}

/// On the ingress of an uplink.
#[classifier]
pub fn nodeweir_uplink(packet: TcContext) -> i32 {
    match source(&packet) {
        Some(source) if is_in(&INNER_RANGES, source) => hold(Frame::of(&packet), held::FOR_SOURCE_CHECK),
        None if hides_behind_tags(Frame::of(&packet)) => DROP,
        _ => NEXT,
    }
}

/// On the ingress of a tunnel's link.
#[classifier]
pub fn nodeweir_tunnel(packet: TcContext) -> i32 {
    let frame = Frame::of(&packet);
    if hides_behind_tags(frame) {
        return DROP;
    }
    if frame.priority() == stamp::TUNNEL || frame.tag() == tag::UNWRAPPED {
        frame.set_priority(0);
        // The table that stamped the outer packet may have gone since, or be of the other family.
        let is_open = |source| TUNNEL_SOURCES.get(Key::new(128, source)) == Some(&OPEN) || is_link_local(source);
        return if source(&packet).is_none_or(is_open) { NEXT } else { hold(frame, held::FOR_SOURCE_CHECK) };
    }
    // The fast path has put such a packet on this link.
    if frame.tag() > LAST_TAG.into() { NEXT } else { DROP }
}

#[inline(never)]
fn is_tcp(frame: Frame) -> bool {
    let packet = frame.context();
    protocol(&packet).is_some_and(|protocol| match packet.ether_type() {
        IPV4 => protocol == IpProto::Tcp as u8,
        _ => extensions::find_tcp(frame, protocol).is_some(),
    })
}

#[inline(always)]
fn is_in(ranges: &LpmTrie<Words, u8>, address: Words) -> bool {
    ranges.get(Key::new(128, address)).is_some()
}

#[inline(always)]
fn is_link_local(address: Words) -> bool {
    u32::from_be(address[0]) >> 22 == 0xfe80 >> 6
}
