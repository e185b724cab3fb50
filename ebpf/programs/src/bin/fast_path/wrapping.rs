//! Puts packets into the tunnel, with the outer headers that its device has given another packet for the same Node.
//!
//! Offloaded packets still go through the device, since only it can ask for a checksum in each of their datagrams.
//! `O` is the outer IP header, and `I` the inner one.

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{BPF_ADJ_ROOM_ENCAP_L2_SHIFT, BPF_F_ADJ_ROOM_ENCAP_L4_UDP};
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

/// `packet` has its link-layer header for `tunnel`. Returns the verdict, which is [`NEXT`] if it needs the device.
#[inline(always)]
pub fn wrap<I: Ip>(frame: Frame, packet: &Packet, tunnel: u32, settings: &Settings) -> i32 {
    if !is_plain::<I>(frame, packet) {
        NEXT
    } else if tunnel == settings.tunnels[Ipv4::FAMILY] {
        wrap_in::<Ipv4, I>(frame, packet, settings)
    } else {
        wrap_in::<Ipv6, I>(frame, packet, settings)
    }
}

#[inline(always)]
fn is_plain<I: Ip>(frame: Frame, packet: &Packet) -> bool {
    frame.length() == NETWORK_HEADER as u32 + packet.size
        && frame.segment_payload() == 0
        && vxlan::has_checksum::<I>(frame, packet, NETWORK_HEADER)
}

/// Never inlined, which keeps the program within its 512 bytes of stack.
#[inline(never)]
fn wrap_in<O: Ip, I: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> i32 {
    try_to_wrap::<O, I>(frame, packet, settings).unwrap_or(NEXT)
}

#[inline(always)]
fn try_to_wrap<O: Ip, I: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> Option<i32> {
    let outer = OUTERS.value(&recipient(frame, packet, settings.tunnels[O::FAMILY])?)?;
    // No event tells of a lower path MTU, so the device must have passed a large packet within the last second.
    let fits = packet.size + overhead::<O>() as u32 <= ALWAYS_FITS
        || packet.size <= outer.largest && now() < outer.term.expires;
    if !fits || !terms::holds(&mut outer.term, settings) {
        return None;
    }
    let ports = outer_ports::choose(frame.hash(), settings)?;
    let inner_sum = frame.header::<I>(NETWORK_HEADER)?.packet_sum();
    let kinds =
        u64::from(O::AS_OUTER | BPF_F_ADJ_ROOM_ENCAP_L4_UDP) | (NETWORK_HEADER as u64) << BPF_ADJ_ROOM_ENCAP_L2_SHIFT;
    frame.context().adjust_room(overhead::<O>() as i32, BPF_ADJ_ROOM_MAC, kinds).ok()?;
    let payload = (packet.size as usize + overhead::<O>() - size_of::<O>()) as u16;
    let write_all = || {
        let macs @ [a, b, c, d, e, f] = frame.header::<[u16; 6]>(0)?;
        let of_frame = inner_sum.plus(a).plus(b).plus(c).plus(d).plus(e).plus(f).plus(I::ETHER_TYPE);
        // The length is in the header and in the pseudo-header. A checksum of zero would mean that there is none.
        let length = payload.to_be();
        let checksum = match of_frame.plus(outer.fixed_sum).plus(ports).plus(length).plus(length).field() {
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
    };
    Some(write_all().map_or(DROP, |()| send_on(outer.link)))
}

#[inline(always)]
fn recipient(frame: Frame, packet: &Packet, tunnel: u32) -> Option<Recipient> {
    Some(Recipient { tunnel, mac: frame.header(0)?, class: packet.class.into() })
}

/// `packet` is about to go through the tunnel's device.
#[inline(always)]
pub fn note_departure<I: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> Option<()> {
    let recipient = recipient(frame, packet, frame.link()).filter(|_| is_plain::<I>(frame, packet))?;
    let hash = frame.hash();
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
        OUTERS.insert(&note.recipient, outer, 0).ok()?;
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
