//! The flow cache. It repeats for a flow's next packets what the stack has just done with one, and decides nothing.
#![no_std]
#![no_main]

mod cache;
mod candidates;
mod catch_up;
mod checksum;
mod connections;
mod ip;
mod learning;
mod notes;
mod outer_ports;
mod packet;
mod stand_in;
mod tcp;
mod terms;
mod unwrapping;
mod vxlan;
mod wrapping;

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::TcContext;
use nodeweir_ebpf::forwarding::{Frame, deliver_behind, now, send_on};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT, Packet as _};
use nodeweir_ebpf_common::fast_path::connection::Handle;
use nodeweir_ebpf_common::fast_path::{Flow, Settings, way};

use self::cache::{COUNTS, FLOWS};
use self::catch_up::Outcome;
use self::connections::Forwardable;
use self::ip::{Ip, Ipv4, Ipv6};
use self::packet::Packet;

nodeweir_ebpf::program!();

#[map(name = "flow_settings")]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

const PACKET_HOST: u32 = 0;

/// On ingress.
#[classifier]
pub fn nodeweir_fast(context: TcContext) -> i32 {
    let frame = Frame::of(&context);
    // Such a packet is for another host, or for another link of this one.
    if frame.packet_type() != PACKET_HOST || frame.vlan_tags() != 0 {
        return NEXT;
    }
    match context.ether_type() {
        IPV4 => arrive::<Ipv4>(frame),
        IPV6 => arrive::<Ipv6>(frame),
        _ => None,
    }
    .unwrap_or(NEXT)
}

/// On egress.
#[classifier]
pub fn nodeweir_learn(context: TcContext) -> i32 {
    let frame = Frame::of(&context);
    // Only the tunnel's device makes a packet that has a tag and has arrived nowhere.
    if frame.mark() != 0 || frame.tag() != 0 && frame.arrival_link() == 0 {
        match context.ether_type() {
            IPV4 => leave::<Ipv4>(frame),
            IPV6 => leave::<Ipv6>(frame),
            _ => None,
        };
    }
    NEXT
}

/// On the egress of a tunnel, behind all other programs.
#[classifier]
pub fn nodeweir_wrap(context: TcContext) -> i32 {
    let frame = Frame::of(&context);
    // A mark can change the datagram's route.
    if frame.mark() != 0 || frame.vlan_tags() != 0 {
        return NEXT;
    }
    match context.ether_type() {
        IPV4 => enter_tunnel::<Ipv4>(frame),
        IPV6 => enter_tunnel::<Ipv6>(frame),
        _ => None,
    }
    .unwrap_or(NEXT)
}

/// For the agent, which has no other way to read this clock. It returns the low bits.
#[classifier]
pub fn nodeweir_clock(_: TcContext) -> i32 {
    now() as i32
}

/// For the agent, which runs it with a request in the packet. It returns zero if it has carried that out.
#[classifier]
pub fn nodeweir_tell(context: TcContext) -> i32 {
    let done = context.read(NETWORK_HEADER).and_then(|request| catch_up::on_request(Frame::of(&context), request));
    done.is_none().into()
}

#[inline(always)]
fn arrive<H: Ip>(frame: Frame) -> Option<i32> {
    if frame.tag() == 0 && connections::is_plainly_unadmitted::<H>(frame) {
        return None;
    }
    let Some(packet) = Packet::read::<H>(frame, NETWORK_HEADER) else {
        return Some(catch_up::before_unreadable::<H>(frame));
    };
    let settings = SETTINGS.get(0)?;
    if frame.tag() != 0 && !catch_up::has_waited(frame) {
        unwrapping::learn(frame, &packet, settings);
    }
    if packet.is_tcp() && !connections::may_be_admitted(packet.tuple.ports) || packet.is_dns() {
        return None;
    }
    // A mark means that the packet's way depends on more than its tuple.
    let is_marked = frame.mark() != 0;
    if packet.goes_to_tunnel_port(settings) {
        return if is_marked { None } else { unwrapping::unwrap::<H>(frame, &packet, settings) };
    }
    if !is_marked && !catch_up::has_waited(frame) {
        let verdict = follow::<H>(frame, &packet, settings);
        if verdict != NEXT {
            return Some(verdict);
        }
    }
    let mut connection = Handle::default();
    if packet.is_tcp() {
        connection = connections::find(frame, &packet.tuple)?;
        match catch_up::before_segment::<H>(frame, connection) {
            Outcome::Proceeds => {}
            outcome => return Some(outcome.verdict(frame)),
        }
    }
    if !is_marked {
        learning::note_arrival(frame, &packet, connection, settings);
    }
    None
}

/// Never inlined, so that it can share its part of the stack with the tunnel's functions.
#[inline(never)]
fn follow<H: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> i32 {
    if let Some(flow) = FLOWS.value(&packet.tuple)
        && cache::covers(flow, packet, frame.link(), settings)
        && let Some(forwardable) = Forwardable::of::<H>(frame, NETWORK_HEADER, flow)
    {
        forwardable.record();
        return forward::<H>(frame, packet, flow, settings);
    }
    NEXT
}

#[inline(always)]
fn forward<H: Ip>(frame: Frame, packet: &Packet, flow: &mut Flow, settings: &Settings) -> i32 {
    let enters_tunnel = settings.is_tunnel(flow.to_link);
    cache::count_hit(flow);
    if enters_tunnel {
        // The outer port comes from this, and the stack's packets had it from before their translation.
        frame.hash();
    }
    if packet.rewrite::<H>(frame, flow).is_none() {
        return DROP;
    }
    if flow.way == way::SETTLING {
        cache::settle(flow);
    }
    if flow.way == way::DIRECT {
        return deliver_behind(flow.to_link);
    }
    match if enters_tunnel { wrapping::wrap::<H>(frame, packet, flow.to_link, settings) } else { NEXT } {
        NEXT => send_on(flow.to_link),
        verdict => verdict,
    }
}

#[inline(always)]
fn enter_tunnel<H: Ip>(frame: Frame) -> Option<i32> {
    let settings = SETTINGS.get(0).filter(|settings| settings.is_tunnel(frame.link()))?;
    let packet = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if packet.goes_to_tunnel_port(settings) {
        return None;
    }
    let verdict = wrapping::wrap::<H>(frame, &packet, frame.link(), settings);
    if verdict == NEXT {
        wrapping::note_departure::<H>(frame, &packet, settings);
    }
    Some(verdict)
}

/// Sees what the stack has made of a packet.
#[inline(always)]
fn leave<H: Ip>(frame: Frame) -> Option<()> {
    let settings = SETTINGS.get(0)?;
    match frame.mark() {
        0 => return leave_tunnel::<H>(frame, settings),
        mark if mark == settings.mark => frame.set_mark(0),
        _ => return None,
    }
    if frame.tag() != 0 {
        return leave_noted::<H>(frame, settings);
    }
    let packet = count_miss::<H>(frame, settings)?;
    if packet.is_tcp() { candidates::count::<H>(frame, &packet, settings) } else { None }
}

/// This and the next are never inlined, so that the segments of short connections need no room on the stack.
#[inline(never)]
fn leave_noted<H: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    learning::learn::<H>(frame, &count_miss::<H>(frame, settings)?, settings)
}

#[inline(never)]
fn leave_tunnel<H: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    let datagram = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if datagram.goes_to_tunnel_port(settings) { wrapping::learn::<H>(frame, &datagram, settings) } else { None }
}

/// `None` if the cache would never carry the packet.
#[inline(always)]
fn count_miss<H: Ip>(frame: Frame, settings: &Settings) -> Option<Packet> {
    let packet = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if packet.is_dns() || packet.goes_to_tunnel_port(settings) {
        return None;
    }
    COUNTS.edit(&0, |counts| counts.misses += 1);
    Some(packet)
}
