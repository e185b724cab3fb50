//! What both backstops need: a packet's addresses, and a way to hold it for a table.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NOT_FWDED, bpf_fib_lookup as Lookup};
use aya_ebpf::helpers::bpf_fib_lookup;
use aya_ebpf::programs::TcContext;
use network_types::ip::IpProto;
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
    // The other backstop may have disguised it already.
    let earlier = frame.priority() & held::IS_DISGUISED;
    let packet = frame.context();
    let disguised = if packet.ether_type() == IPV4 { disguise_ipv4(&packet) } else { disguise_ipv6(&packet) };
    let Some(disguised) = disguised else { return DROP };
    frame.set_priority(priority | earlier | disguised);
    if packet.change_type(PACKET_MULTICAST).is_ok() { NEXT } else { DROP }
}

#[inline(always)]
fn needs_disguise(protocol: u8) -> bool {
    protocol != IpProto::Tcp as u8 && protocol & held::DISGUISE == 0
}

/// Returns what to add to the priority.
#[inline(always)]
fn disguise_ipv4(packet: &TcContext) -> Option<u32> {
    let protocol: u8 = packet.read(offset::IPV4_PROTOCOL)?;
    if !needs_disguise(protocol) {
        return Some(0);
    }
    packet.store(offset::IPV4_PROTOCOL, &(protocol | held::DISGUISE), 0).ok()?;
    packet.l3_csum_replace(offset::IPV4_CHECKSUM, 0, u16::from_ne_bytes([0, held::DISGUISE]).into(), 2).ok()?;
    Some(held::IS_DISGUISED)
}

#[inline(always)]
fn disguise_ipv6(packet: &TcContext) -> Option<u32> {
    let next: u8 = packet.read(offset::IPV6_NEXT_HEADER)?;
    // The kernel reads these options before any table could take the disguise off.
    if next == IpProto::HopOpt as u8 {
        return None;
    }
    // Reassembly comes before the tables, and moves the fragment's protocol into the fixed header.
    let place = if next == IpProto::Ipv6Frag as u8 { offset::IPV6_PAYLOAD } else { offset::IPV6_NEXT_HEADER };
    let protocol: u8 = packet.read(place)?;
    if !needs_disguise(protocol) {
        return Some(0);
    }
    packet.store(place, &(protocol | held::DISGUISE), 0).ok()?;
    Some(held::IS_DISGUISED)
}
