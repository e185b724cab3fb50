//! Adds and removes VXLAN's headers for a cached flow, once the stack has done so for one of its packets.
//!
//! Offloaded packets still go through the tunnel's device. `O` is the outer IP header, and `I` the inner one.
//! The functions that are never inlined keep the program within its 512 bytes of stack.

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{BPF_ADJ_ROOM_ENCAP_L2_SHIFT, BPF_F_ADJ_ROOM_ENCAP_L4_UDP};
use aya_ebpf::macros::map;
use nodeweir_ebpf::forwarding::{Frame, deliver_behind, send_on};
use nodeweir_ebpf::offset::{ETHER_TYPE, NETWORK_HEADER};
use nodeweir_ebpf::{DROP, Edit, NEXT, Plain, same};
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::{Flow, Outer, Settings, Tuple, way};

use crate::cache::{self, ALWAYS_FITS, FLOWS};
use crate::checksum::Sum;
use crate::connections::Forwardable;
use crate::ip::{Ip, Ipv4, Ipv6, UDP, word};
use crate::notes::{self, Notes};
use crate::packet::{Packet, same_flow};

#[map(name = "flow_crossings")]
static TUNNEL_NOTES: Notes<TunnelNote> = Notes::with_max_entries(1, 0);

/// As [`Outer::link`]: the flow's packets keep to the tunnel's device until the flow is learnt again.
const DEVICE_ONLY: u32 = u32::MAX;
const ECN: u8 = 0b11;

/// A packet of a cached flow that is passing through the tunnel's device.
#[repr(C)]
struct TunnelNote {
    generation: u32,
    flow: Tuple,
    /// For a packet that has arrived: the uplink, and the outer addresses. The link is zero for one that leaves.
    link: u32,
    source: Words,
    destination: Words,
}

/// What lies between the outer and the inner IP header, but for the inner EtherType.
#[derive(Clone, Copy)]
#[repr(C)]
struct TunnelHeaders {
    ports: u32,
    length: u16,
    checksum: u16,
    vxlan: [u32; 2],
    macs: [u16; 6],
}

impl Plain for TunnelHeaders {}

const fn tunnel_headers<O>() -> usize {
    NETWORK_HEADER + size_of::<O>()
}

const fn inner_ether_type<O>() -> usize {
    tunnel_headers::<O>() + size_of::<TunnelHeaders>()
}

const fn inner_network<O>() -> usize {
    inner_ether_type::<O>() + size_of::<u16>()
}

const fn overhead<O>() -> usize {
    inner_network::<O>() - NETWORK_HEADER
}

#[inline(always)]
fn carries_ipv4<O>(frame: Frame) -> Option<bool> {
    frame.make_linear(inner_network::<O>() as u32);
    Some(frame.header::<u16>(inner_ether_type::<O>())? == Ipv4::ETHER_TYPE)
}

/// The packet inside a datagram of our own tunnel.
#[inline(always)]
fn inner<O: Ip, I: Ip>(frame: Frame, settings: &Settings) -> Option<Packet> {
    let packet = Packet::read::<I>(frame, inner_network::<O>())?;
    let TunnelHeaders { length, vxlan, .. } = frame.header(tunnel_headers::<O>())?;
    let is_ours = vxlan[0] == settings.vxlan_header[0]
        && vxlan[1] == settings.vxlan_header[1]
        && u32::from(u16::from_be(length)) + tunnel_headers::<O>() as u32 == frame.length()
        && frame.header::<u16>(inner_ether_type::<O>())? == I::ETHER_TYPE;
    (is_ours && !packet.goes_to_tunnel_port(settings)).then_some(packet)
}

/// UDP may lack one. The inner checksum is what the outer one is derived from, and what makes checking that needless.
#[inline(always)]
fn has_checksum<I>(frame: Frame, packet: &Packet, network: usize) -> bool {
    packet.tuple.protocol != UDP.into() || frame.header::<u16>(network + size_of::<I>() + 6).is_some_and(|it| it != 0)
}

/// `packet` has been rewritten, and is about to go into the tunnel. Returns the verdict.
#[inline(never)]
pub fn wrap<O: Ip, I: Ip>(frame: Frame, packet: &Packet, flow: &Flow, settings: &Settings) -> i32 {
    try_to_wrap::<O, I>(frame, packet, flow, settings).unwrap_or_else(|| send_on(flow.to_link))
}

#[inline(always)]
fn try_to_wrap<O: Ip, I: Ip>(frame: Frame, packet: &Packet, flow: &Flow, settings: &Settings) -> Option<i32> {
    let is_plain = frame.length() == NETWORK_HEADER as u32 + packet.size && frame.segment_payload() == 0;
    if !is_plain || !has_checksum::<I>(frame, packet, NETWORK_HEADER) {
        return None;
    }
    let outer = &flow.outer;
    if outer.link == 0 || packet.size > outer.largest || outer.inner_class != packet.class.into() {
        let note = notes::record(&TUNNEL_NOTES, frame)?;
        note.generation = flow.generation;
        note.flow = packet.tuple;
        note.link = 0;
        return None;
    }
    let inner_sum = frame.header::<I>(NETWORK_HEADER)?.packet_sum();
    let kinds =
        u64::from(O::AS_OUTER | BPF_F_ADJ_ROOM_ENCAP_L4_UDP) | (NETWORK_HEADER as u64) << BPF_ADJ_ROOM_ENCAP_L2_SHIFT;
    frame.context().adjust_room(overhead::<O>() as i32, BPF_ADJ_ROOM_MAC, kinds).ok()?;
    Some(write_outer::<O, I>(frame, packet.size, inner_sum, flow, settings).map_or(DROP, |()| send_on(outer.link)))
}

#[inline(always)]
fn write_outer<O: Ip, I: Ip>(frame: Frame, size: u32, inner_sum: Sum, flow: &Flow, settings: &Settings) -> Option<()> {
    let outer = &flow.outer;
    let payload = (size as usize + overhead::<O>() - size_of::<O>()) as u16;
    // The length is in the header and in the pseudo-header. A checksum of zero would mean that there is none.
    let ports = outer.ports;
    let length = payload.to_be();
    let vxlan = settings.vxlan_header;
    let checksum = match inner_sum.plus(outer.fixed_sum).plus(length).plus(length).field() {
        0 => u16::MAX,
        checksum => checksum,
    };
    frame.edit(tunnel_headers::<O>(), |it| *it = TunnelHeaders { ports, length, checksum, vxlan, macs: flow.macs })?;
    frame.set_priority(outer.priority);
    frame.edit(0, |macs| *macs = outer.macs)?;
    frame.edit(ETHER_TYPE, |it| *it = O::ETHER_TYPE)?;
    frame.edit(NETWORK_HEADER, |it| *it = O::of_tunnel(outer, payload))?;
    frame.edit(inner_ether_type::<O>(), |it| *it = I::ETHER_TYPE)
}

/// `datagram` is leaving the node. If the tunnel's device has made it from a noted packet, its headers are learnt.
#[inline(always)]
pub fn learn_to_wrap<O: Ip>(frame: Frame, datagram: &Packet, settings: &Settings) -> Option<()> {
    let note = notes::look_up(&TUNNEL_NOTES, frame).filter(|note| note.link == 0)?;
    let flow = FLOWS.value(&note.flow)?;
    let packet =
        if carries_ipv4::<O>(frame)? { inner::<O, Ipv4>(frame, settings) } else { inner::<O, Ipv6>(frame, settings) }?;
    if note.generation != flow.generation || !same_flow(&flow.translated, &packet.tuple) {
        return None;
    }
    let Tuple { source, destination, ports, .. } = datagram.tuple;
    let [a, b, c, d, e, f] = flow.macs;
    let of_udp = Sum::ZERO.plus_address(source).plus_address(destination).plus(word(0, UDP)).plus(ports);
    let of_vxlan = of_udp.plus(settings.vxlan_header[0]).plus(settings.vxlan_header[1]);
    flow.outer = Outer {
        fixed_sum: of_vxlan.plus(a).plus(b).plus(c).plus(d).plus(e).plus(f).plus(packet.tuple.ether_type).word(),
        link: frame.link(),
        largest: packet.size.max(flow.outer.largest).max(ALWAYS_FITS - overhead::<O>() as u32),
        priority: frame.priority(),
        macs: frame.header(0)?,
        source,
        destination,
        ports,
        fixed_bits: frame.header::<O>(NETWORK_HEADER)?.fixed_bits(),
        hops: datagram.hops.into(),
        inner_class: packet.class.into(),
    };
    Some(())
}

/// `datagram` has arrived for the tunnel's port. `None` leaves it to the stack.
#[inline(always)]
pub fn unwrap<O: Ip>(frame: Frame, datagram: &Packet, settings: &Settings) -> Option<i32> {
    Some(match carries_ipv4::<O>(frame)? {
        true => unwrap_as::<O, Ipv4>(frame, datagram, settings),
        false => unwrap_as::<O, Ipv6>(frame, datagram, settings),
    })
}

#[inline(never)]
fn unwrap_as<O: Ip, I: Ip>(frame: Frame, datagram: &Packet, settings: &Settings) -> i32 {
    try_to_unwrap::<O, I>(frame, datagram, settings).unwrap_or(NEXT)
}

#[inline(always)]
fn try_to_unwrap<O: Ip, I: Ip>(frame: Frame, datagram: &Packet, settings: &Settings) -> Option<i32> {
    let packet = inner::<O, I>(frame, settings)?;
    let tunnel = settings.tunnels[O::FAMILY];
    let flow = FLOWS.value(&packet.tuple).filter(|flow| flow.way == way::DIRECT && flow.from_link == tunnel)?;
    // The device carries a congestion mark over to the inner packet.
    let is_plain = frame.segment_payload() == 0 && datagram.class & ECN == packet.class & ECN;
    if !is_plain || !has_checksum::<I>(frame, &packet, inner_network::<O>()) {
        // Later packets must not overtake this one.
        flow.outer.link = DEVICE_ONLY;
        return None;
    }
    if !has_passed_before(frame, datagram, &packet, flow) || !cache::covers(flow, &packet, tunnel, settings) {
        return None;
    }
    let forwardable = Forwardable::of::<I>(frame, inner_network::<O>(), flow)?;
    // Before Linux 6.3 a change of family fails here, and is left to the device.
    let family_change = if O::FAMILY == I::FAMILY { 0 } else { I::AS_INNER };
    frame.context().adjust_room(-(overhead::<O>() as i32), BPF_ADJ_ROOM_MAC, family_change.into()).ok()?;
    forwardable.record();
    cache::count_hit(flow);
    frame.edit(ETHER_TYPE, |it| *it = I::ETHER_TYPE);
    Some(packet.rewrite::<I>(frame, flow).map_or(DROP, |()| deliver_behind(flow.to_link)))
}

/// Whether the stack has accepted these outer addresses for the flow. If it has accepted none yet, they are noted.
#[inline(never)]
fn has_passed_before(frame: Frame, datagram: &Packet, packet: &Packet, flow: &Flow) -> bool {
    let outer = &flow.outer;
    let Tuple { source, destination, .. } = &datagram.tuple;
    if outer.link == 0
        && !frame.was_encrypted()
        && let Some(note) = notes::record(&TUNNEL_NOTES, frame)
    {
        note.generation = flow.generation;
        note.flow = packet.tuple;
        note.link = frame.link();
        note.source = *source;
        note.destination = *destination;
    }
    outer.link == frame.link() && same(&outer.source, source) && same(&outer.destination, destination)
}

/// `packet` has come out of the tunnel's device, so every firewall has accepted its outer headers.
#[inline(always)]
pub fn learn_to_unwrap(frame: Frame, packet: &Packet, flow: &mut Flow) {
    if flow.outer.link == 0
        && let Some(note) = notes::look_up(&TUNNEL_NOTES, frame)
        && note.generation == flow.generation
        && same_flow(&note.flow, &packet.tuple)
    {
        flow.outer.source = note.source;
        flow.outer.destination = note.destination;
        flow.outer.link = note.link;
    }
}
