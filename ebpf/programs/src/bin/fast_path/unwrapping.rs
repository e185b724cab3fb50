//! Takes packets out of the tunnel, once the stack has accepted a datagram with the same outer addresses.
//!
//! The packet of a cached flow goes straight into its pod. Any other arrives on the tunnel's link, and passes every
//! hook from there. `O` is the outer IP header, and `I` the inner one.

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_ADJ_ROOM_NO_CSUM_RESET};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use nodeweir_ebpf::forwarding::{Frame, arrive_on, deliver_behind};
use nodeweir_ebpf::offset::{ETHER_TYPE, NETWORK_HEADER};
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT};
use nodeweir_ebpf_common::backstop::tag;
use nodeweir_ebpf_common::fast_path::peer::{MAX_PEERS, Origin};
use nodeweir_ebpf_common::fast_path::term::Term;
use nodeweir_ebpf_common::fast_path::topic::Topic;
use nodeweir_ebpf_common::fast_path::{Flow, Settings, Tuple, way};

use crate::cache::{self, FLOWS, PODS};
use crate::connections::{self, Forwardable};
use crate::device_order::DeviceOrder;
use crate::ip::{Ip, Ipv4, Ipv6};
use crate::notes::{self, Notes};
use crate::packet::{Packet, same_flow};
use crate::terms::{self, Start};
use crate::vxlan::{self, TunnelHeaders, inner_network, overhead, tunnel_headers};

#[map(name = "peer_origins")]
static ORIGINS: LruHashMap<Origin, Term> = LruHashMap::with_max_entries(MAX_PEERS, 0);
#[map(name = "peer_entries")]
static ENTRIES: Notes<Entry> = Notes::with_max_entries(1, 0);

const ECN: u8 = 0b11;
/// Makes an offloaded packet forget its tunnel. Kernels before 7.3 refuse it, and leave such packets to the device.
const BPF_F_ADJ_ROOM_DECAP_L4_UDP: u32 = 1 << 10;

/// A datagram that is left to the tunnel's device.
#[repr(C)]
struct Entry {
    start: Start,
    origin: Origin,
    /// Of the packet inside.
    tuple: Tuple,
    /// It stays with that packet, and no sender can choose it.
    hash: u32,
}

/// The datagram has arrived for the tunnel's port. Returns the verdict.
#[inline(always)]
pub fn unwrap<O: Ip>(frame: Frame, settings: &Settings) -> i32 {
    match vxlan::carries_ipv4::<O>(frame) {
        Some(true) => unwrap_as::<O, Ipv4>(frame, settings),
        Some(false) => unwrap_as::<O, Ipv6>(frame, settings),
        None => NEXT,
    }
}

#[inline(never)]
fn unwrap_as<O: Ip, I: Ip>(frame: Frame, settings: &Settings) -> i32 {
    let tunnel = settings.tunnels[O::FAMILY];
    let Some(packet) = &Packet::read::<I>(frame, inner_network::<O>()) else { return NEXT };
    let Some(Packet { tuple: Tuple { source, destination, ports, .. }, class, .. }) =
        Packet::read::<O>(frame, NETWORK_HEADER)
    else {
        return NEXT;
    };
    let origin = Origin { source, destination, link: frame.link(), tunnel };
    if tunnel == 0 || !vxlan::is_ours::<O, I>(frame, packet, settings) {
        return NEXT;
    }
    // The device carries a congestion mark over to the inner packet.
    let is_plain = class & ECN == packet.class & ECN && vxlan::has_checksum::<I>(frame, packet, inner_network::<O>());
    let Some(order) = DeviceOrder::of_this_cpu() else { return NEXT };
    if !is_plain {
        order.note_need(ports);
    } else if !order.is_occupied()
        && ORIGINS.value(&origin).is_some_and(|term| terms::holds(term, settings))
        && let Some(verdict) = pass_on::<O, I>(frame, packet, ports, order, settings)
    {
        return verdict;
    }
    note_entry(frame, &origin, packet, order, settings);
    NEXT
}

/// `ports` are the outer ones. After `None` the datagram is as it was.
#[inline(always)]
fn pass_on<O: Ip, I: Ip>(
    frame: Frame,
    packet: &Packet,
    ports: u32,
    order: &mut DeviceOrder,
    settings: &Settings,
) -> Option<i32> {
    let tunnel = settings.tunnels[O::FAMILY];
    let direct = direct_flow::<O, I>(frame, packet, settings);
    // Before Linux 5.12, a packet that is larger than a link's MTU cannot be made to arrive there.
    if direct.is_none() && (order.was_needed(ports, settings) || packet.size > settings.tunnel_mtu) {
        return None;
    }
    // The inner link-layer header goes with the outer headers, and the outer one stays in its place.
    let TunnelHeaders { macs, .. } = frame.header(tunnel_headers::<O>())?;
    if remove_headers::<O, I>(frame).is_none() {
        order.note_need(ports);
        return None;
    }
    if frame.edit(0, |it| *it = macs).and_then(|()| frame.edit(ETHER_TYPE, |it| *it = I::ETHER_TYPE)).is_none() {
        return Some(DROP);
    }
    let Some((flow, forwardable)) = direct else {
        frame.set_tag(tag::UNWRAPPED);
        return Some(arrive_on(tunnel));
    };
    forwardable.record();
    cache::count_hit(flow);
    Some(packet.rewrite::<I>(frame, flow).map_or(DROP, |()| deliver_behind(flow.to_link)))
}

/// The cached flow by which the packet may go straight into a pod.
#[inline(always)]
fn direct_flow<O: Ip, I: Ip>(
    frame: Frame,
    packet: &Packet,
    settings: &Settings,
) -> Option<(&'static mut Flow, Forwardable)> {
    if packet.is_tcp() && !connections::may_be_admitted(packet.tuple.ports) {
        return None;
    }
    let flow = FLOWS.value(&packet.tuple).filter(|flow| flow.way == way::DIRECT)?;
    if !cache::covers(flow, packet, settings.tunnels[O::FAMILY], settings) {
        return None;
    }
    let forwardable = Forwardable::of::<I>(frame, inner_network::<O>(), flow)?;
    Some((flow, forwardable))
}

#[inline(always)]
fn remove_headers<O: Ip, I: Ip>(frame: Frame) -> Option<()> {
    // Before Linux 6.3 a change of family fails here.
    let family_change = if O::FAMILY == I::FAMILY { 0 } else { I::AS_INNER };
    let offload = if frame.segment_payload() == 0 { 0 } else { BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_DECAP_L4_UDP };
    let flags = family_change | offload | BPF_F_ADJ_ROOM_NO_CSUM_RESET;
    frame.context().adjust_room(-(overhead::<O>() as i32), BPF_ADJ_ROOM_MAC, flags.into()).ok()?;
    frame.forget_outer_checksum();
    Some(())
}

#[inline(never)]
fn note_entry(frame: Frame, origin: &Origin, packet: &Packet, order: &mut DeviceOrder, settings: &Settings) {
    frame.set_tag(0);
    // The cache could not check that later datagrams were encrypted too. No Node is behind a pod's link.
    if !frame.was_encrypted()
        && PODS.value(&origin.link).is_none()
        && let Some(entry) = notes::record(&ENTRIES, frame)
    {
        entry.start = Start::now(settings);
        entry.origin = *origin;
        entry.tuple = packet.tuple;
        entry.hash = frame.hash();
        order.note_entry(frame.tag());
    }
}

/// The packet has arrived with a tag. If it comes out of the tunnel's device, every firewall has accepted its datagram.
#[inline(never)]
pub fn learn<I: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    let tag = frame.tag();
    let entry = notes::look_up(&ENTRIES, frame)?;
    let packet = Packet::read::<I>(frame, NETWORK_HEADER)?;
    // Packet steering can bring it to another CPU, where a forged datagram's note may have its tag.
    if entry.origin.tunnel != frame.link() || entry.hash != frame.hash() || !same_flow(&entry.tuple, &packet.tuple) {
        return None;
    }
    DeviceOrder::of_this_cpu()?.note_exit(tag);
    match ORIGINS.value(&entry.origin) {
        Some(term) => entry.start.begin(term, settings.extensions.peer),
        None => add_origin(entry, settings)?,
    }
    Some(())
}

#[inline(never)]
fn add_origin(Entry { start, origin, .. }: &Entry, settings: &Settings) -> Option<()> {
    let ether_type = if origin.tunnel == settings.tunnels[Ipv4::FAMILY] { IPV4 } else { IPV6 };
    let mut term = Term::default();
    terms::name_address(&mut term.topics.addresses[0], &origin.source, ether_type);
    terms::name_address(&mut term.topics.addresses[1], &origin.destination, ether_type);
    term.topics.links = [Topic::link(origin.link), Topic::link(origin.tunnel)];
    start.begin(&mut term, settings.extensions.peer);
    ORIGINS.insert(origin, term, 0).ok()
}
