//! What both backstops need: a packet's addresses, and a way to hold it for a table.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NOT_FWDED, bpf_fib_lookup as Lookup};
use aya_ebpf::helpers::bpf_fib_lookup;
use aya_ebpf::programs::TcContext;
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::backstop::{held, mapped};

use crate::forwarding::Frame;
use crate::{DROP, IPV4, IPV6, NEXT, Packet, offset};

const PACKET_MULTICAST: u32 = 2;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// IPv4 addresses are [`mapped`]. `None` if the packet is not IP.
#[inline(always)]
pub fn source(packet: &TcContext) -> Option<Words> {
    address::<{ offset::IPV4_SOURCE }, { offset::IPV6_SOURCE }>(packet)
}

#[inline(always)]
pub fn destination(packet: &TcContext) -> Option<Words> {
    address::<{ offset::IPV4_DESTINATION }, { offset::IPV6_DESTINATION }>(packet)
}

#[inline(always)]
fn address<const IN_IPV4: usize, const IN_IPV6: usize>(packet: &TcContext) -> Option<Words> {
    match packet.ether_type() {
        IPV4 => packet.read_header::<_, IN_IPV4>().map(mapped),
        IPV6 => packet.read_header::<_, IN_IPV6>(),
        _ => None,
    }
}

/// The kernel takes one VLAN tag off before a program runs. If that has the id 0, it takes the others off afterwards,
/// and delivers what no program has seen.
#[inline(always)]
pub fn hides_behind_tags(frame: Frame) -> bool {
    matches!(u16::from_be(frame.context().ether_type()), 0x8100 | 0x88a8) && frame.vlan_control() & 0xfff == 0
}

/// IPv6's extension headers count as protocols.
#[inline(always)]
pub fn protocol(packet: &TcContext) -> Option<u8> {
    match packet.ether_type() {
        IPV4 => packet.read_header::<_, { offset::IPV4_PROTOCOL }>(),
        IPV6 => packet.read_header::<_, { offset::IPV6_NEXT_HEADER }>(),
        _ => None,
    }
}

/// Whether the node would keep the packet, as far as its routes tell before any translation.
#[inline(never)]
pub fn stays_on_node(frame: Frame) -> bool {
    let Some(destination) = destination(&frame.context()) else { return false };
    // SAFETY: it is integers, so zeros are a value.
    let mut lookup: Lookup = unsafe { core::mem::zeroed() };
    lookup.ifindex = frame.link();
    if frame.context().ether_type() == IPV4 {
        lookup.family = AF_INET;
        lookup.__bindgen_anon_4.ipv4_dst = destination[3];
    } else {
        lookup.family = AF_INET6;
        lookup.__bindgen_anon_4.ipv6_dst = destination;
    }
    // SAFETY: the kernel passes a valid context, and the helper keeps within the size that it is given.
    let route = unsafe { bpf_fib_lookup(frame.context().skb.skb.cast(), &mut lookup, size_of::<Lookup>() as i32, 0) };
    route == BPF_FIB_LKUP_RET_NOT_FWDED.into()
}

/// Makes an IP packet wait for the table that releases this `priority`. Returns the verdict.
#[inline(never)]
pub fn hold(frame: Frame, priority: u32) -> i32 {
    let packet = frame.context();
    let Some(flipped) = disguise_destination(&packet) else { return DROP };
    // The other backstop may have flipped them already.
    let earlier = if is_held(frame, held::FOR_POLICY) { frame.priority() & held::FLIPPED } else { 0 };
    frame.set_priority(priority | earlier | u32::from(flipped));
    if packet.change_type(PACKET_MULTICAST).is_ok() { NEXT } else { DROP }
}

#[inline(always)]
pub fn is_held(frame: Frame, priority: u32) -> bool {
    frame.priority() & !held::FLIPPED == priority
}

/// Returns the bits that it has flipped. No transport checksum needs a change, since the table flips them back.
#[inline(always)]
fn disguise_destination(packet: &TcContext) -> Option<u8> {
    let is_ipv4 = packet.ether_type() == IPV4;
    let (place, new) = match is_ipv4 {
        true => (offset::IPV4_DESTINATION, held::IPV4_FIRST_BYTE),
        false => (offset::IPV6_DESTINATION, held::IPV6_FIRST_BYTE),
    };
    let old: u8 = packet.read(place)?;
    packet.store(place, &new, 0).ok()?;
    if is_ipv4 {
        let word = |byte| u16::from_ne_bytes([byte, 0]).into();
        packet.l3_csum_replace(offset::IPV4_CHECKSUM, word(old), word(new), 2).ok()?;
    }
    Some(old ^ new)
}
