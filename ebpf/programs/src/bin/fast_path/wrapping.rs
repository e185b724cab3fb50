//! Puts packets into the tunnel, with the outer headers that its device has given another packet for the same Node.
//!
//! `O` is the outer IP header, and `I` the inner one.

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{
    BPF_ADJ_ROOM_ENCAP_L2_SHIFT, BPF_F_ADJ_ROOM_ENCAP_L2_ETH, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{LruHashMap, PerCpuArray};
use nodeweir_ebpf::forwarding::{Frame, now, send_on};
use nodeweir_ebpf::offset::{ETHER_TYPE, NETWORK_HEADER};
use nodeweir_ebpf::{DROP, Edit, NEXT};
use nodeweir_ebpf_common::fast_path::peer::{MAX_PEERS, Outer, Recipient};
use nodeweir_ebpf_common::fast_path::topic::Topic;
use nodeweir_ebpf_common::fast_path::{Settings, Tuple};

use crate::cache::ALWAYS_FITS;
use crate::checksum::Sum;
use crate::ip::{Ip, Ipv4, Ipv6, UDP, word};
use crate::notes::{self, Notes};
use crate::outer_ports;
use crate::packet::{Packet, same_flow};
use crate::terms::{self, Start};
use crate::vxlan::{self, TunnelHeaders, inner_ether_type, inner_network, overhead, tunnel_headers};

#[map(name = "peer_outers")]
static OUTERS: LruHashMap<Recipient, Outer> = LruHashMap::with_max_entries(MAX_PEERS, 0);
#[map(name = "peer_departures")]
static DEPARTURES: Notes<Departure> = Notes::with_max_entries(1, 0);
/// Room for a new entry, which is too large for a program's stack.
#[map(name = "peer_draft")]
static DRAFT: PerCpuArray<Outer> = PerCpuArray::with_max_entries(1, 0);

/// A packet that is passing through the tunnel's device.
#[repr(C)]
struct Departure {
    start: Start,
    recipient: Recipient,
    tuple: Tuple,
    hash: u32,
    priority: u32,
}

/// The packet is leaving on a tunnel's link. Returns the verdict.
#[inline(always)]
pub fn wrap_or_note<I: Ip>(frame: Frame, settings: &Settings) -> i32 {
    let Some(packet) = &Packet::read::<I>(frame, NETWORK_HEADER) else { return NEXT };
    if !settings.is_tunnel(frame.link()) || packet.goes_to_tunnel_port(settings) {
        return NEXT;
    }
    let hash = frame.hash();
    wrap::<I>(frame, packet, hash, frame.link(), settings).unwrap_or_else(|| {
        note_departure::<I>(frame, packet, hash, settings);
        NEXT
    })
}

/// `packet` has its link-layer header for `tunnel`. Returns the verdict, or `None` if it needs the device.
#[inline(always)]
pub fn wrap<I: Ip>(frame: Frame, packet: &Packet, hash: u32, tunnel: u32, settings: &Settings) -> Option<i32> {
    if !may_wrap::<I>(frame, packet, tunnel, settings) {
        return None;
    }
    let outer = OUTERS.value(&recipient(frame, packet, tunnel)?)?;
    // No event tells of a lower path MTU, so the device must have passed a large packet within the last second.
    let is_small = packet.size + overhead::<Ipv6>() as u32 <= ALWAYS_FITS;
    let fits = is_small || packet.size <= outer.largest && now() < outer.term.expires;
    if !fits || !terms::holds(&mut outer.term, settings) {
        return None;
    }
    let ports = outer_ports::choose(hash, settings)?;
    match tunnel == settings.tunnels[Ipv4::FAMILY] {
        true => add_headers::<Ipv4, I>(frame, outer, ports, settings),
        false => add_headers::<Ipv6, I>(frame, outer, ports, settings),
    }
}

#[inline(always)]
fn may_wrap<I: Ip>(frame: Frame, packet: &Packet, tunnel: u32, settings: &Settings) -> bool {
    if frame.segment_payload() == 0 {
        let is_unpadded = frame.length() == NETWORK_HEADER as u32 + packet.size;
        return is_unpadded && vxlan::has_checksum::<I>(frame, packet, NETWORK_HEADER);
    }
    // A program cannot ask for a checksum in each datagram. IPv6 needs one, and a receiver whose device knows nothing of
    // tunnels saves much time by it.
    packet.is_tcp()
        && tunnel == settings.tunnels[Ipv4::FAMILY]
        && settings.uplinks_segment_tunnels != 0
        && frame.length() + overhead::<Ipv4>() as u32 <= u16::MAX.into()
}

/// After `None` the packet is as it was.
#[inline(always)]
fn add_headers<O: Ip, I: Ip>(frame: Frame, outer: &Outer, ports: u32, settings: &Settings) -> Option<i32> {
    let inner_sum = frame.header::<I>(NETWORK_HEADER)?.packet_sum();
    let is_offloaded = frame.segment_payload() != 0;
    // Kernels before 5.13 refuse these, and leave the packet to the device.
    let offload = if is_offloaded { BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L2_ETH } else { 0 };
    let kinds = u64::from(O::AS_OUTER | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | offload);
    let flags = kinds | (NETWORK_HEADER as u64) << BPF_ADJ_ROOM_ENCAP_L2_SHIFT;
    frame.context().adjust_room(overhead::<O>() as i32, BPF_ADJ_ROOM_MAC, flags).ok()?;
    Some(write_headers::<O, I>(frame, outer, ports, inner_sum, settings).map_or(DROP, |()| send_on(outer.link)))
}

#[inline(always)]
fn write_headers<O: Ip, I: Ip>(
    frame: Frame,
    outer: &Outer,
    ports: u32,
    inner_sum: Sum,
    settings: &Settings,
) -> Option<()> {
    let payload = (frame.length() - tunnel_headers::<O>() as u32) as u16;
    let macs @ [a, b, c, d, e, f] = frame.header::<[u16; 6]>(0)?;
    let of_frame = inner_sum.plus(a).plus(b).plus(c).plus(d).plus(e).plus(f).plus(I::ETHER_TYPE);
    // The length is in the header and in the pseudo-header. A checksum of zero means that there is none.
    let length = payload.to_be();
    let checksum = match of_frame.plus(outer.fixed_sum).plus(ports).plus(length).plus(length).field() {
        _ if frame.segment_payload() != 0 => 0,
        0 => u16::MAX,
        checksum => checksum,
    };
    let vxlan = settings.vxlan_header;
    frame.edit(tunnel_headers::<O>(), |it| *it = TunnelHeaders { ports, length, checksum, vxlan, macs })?;
    frame.edit(inner_ether_type::<O>(), |it| *it = I::ETHER_TYPE)?;
    frame.edit(0, |macs| *macs = outer.macs)?;
    frame.edit(ETHER_TYPE, |it| *it = O::ETHER_TYPE)?;
    let ip = O::of_tunnel(outer, payload);
    frame.edit(NETWORK_HEADER, |it| *it = ip)
}

#[inline(always)]
fn recipient(frame: Frame, packet: &Packet, tunnel: u32) -> Option<Recipient> {
    Some(Recipient { tunnel, mac: frame.header(0)?, class: packet.class.into() })
}

/// `packet` is about to go through the tunnel's device.
#[inline(always)]
fn note_departure<I: Ip>(frame: Frame, packet: &Packet, hash: u32, settings: &Settings) -> Option<()> {
    let recipient =
        recipient(frame, packet, frame.link()).filter(|_| may_wrap::<I>(frame, packet, frame.link(), settings))?;
    let start = Start::now(settings);
    *notes::record(&DEPARTURES, frame)? =
        Departure { start, recipient, tuple: packet.tuple, hash, priority: frame.priority() };
    Some(())
}

/// `datagram` is leaving the node. If the tunnel's device has made it from a noted packet, its headers are learnt.
#[inline(always)]
pub fn learn<O: Ip>(frame: Frame, datagram: &Packet, settings: &Settings) -> Option<()> {
    let note = notes::look_up(&DEPARTURES, frame)?;
    let size = match vxlan::carries_ipv4::<O>(frame)? {
        true => size_of_noted::<O, Ipv4>(frame, note, settings),
        false => size_of_noted::<O, Ipv6>(frame, note, settings),
    }?;
    // Otherwise a firewall treats datagrams in ways that the cache could not repeat.
    if !outer_ports::learn(note.hash, datagram.tuple.ports, settings) || note.priority != frame.priority() {
        return None;
    }
    // Renew in place, since an insert would free the entry under a reader on another CPU.
    let (outer, is_new) = match OUTERS.value(&note.recipient) {
        Some(outer) => (outer, false),
        None => (DRAFT.value(&0)?, true),
    };
    let Tuple { source, destination, .. } = datagram.tuple;
    let of_udp = Sum::ZERO.plus_address(source).plus_address(destination).plus(word(0, UDP));
    outer.fixed_sum = of_udp.plus(settings.vxlan_header[0]).plus(settings.vxlan_header[1]).word();
    outer.link = frame.link();
    outer.largest = size;
    outer.macs = frame.header(0)?;
    outer.source = source;
    outer.destination = destination;
    outer.fixed_bits = frame.header::<O>(NETWORK_HEADER)?.fixed_bits();
    outer.hops = datagram.hops.into();
    name_topics(outer, &note.recipient, O::ETHER_TYPE);
    note.start.begin(&mut outer.term, settings.extensions.peer);
    if is_new {
        OUTERS.insert(note.recipient, outer, 0).ok()?;
    }
    Some(())
}

/// `None` unless the datagram carries the packet of the note.
#[inline(always)]
fn size_of_noted<O: Ip, I: Ip>(frame: Frame, note: &Departure, settings: &Settings) -> Option<u32> {
    let packet = Packet::read::<I>(frame, inner_network::<O>())?;
    let is_noted = same_flow(&note.tuple, &packet.tuple) && note.recipient.tunnel == settings.tunnels[O::FAMILY];
    (is_noted && vxlan::is_ours::<O, I>(frame, &packet, settings)).then_some(packet.size)
}

#[inline(never)]
fn name_topics(outer: &mut Outer, recipient: &Recipient, ether_type: u16) {
    let topics = &mut outer.term.topics;
    terms::name_address(&mut topics.addresses[0], &outer.source, ether_type);
    terms::name_address(&mut topics.addresses[1], &outer.destination, ether_type);
    topics.links = [Topic::link(recipient.tunnel), Topic::link(outer.link)];
    topics.neighbour = Topic::neighbour(outer.link, [outer.macs[0], outer.macs[1], outer.macs[2]]);
    topics.identity = Topic::neighbour(recipient.tunnel, recipient.mac);
}
