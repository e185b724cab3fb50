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
mod packet;
mod stand_in;
mod tcp;
mod tunnel;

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
    let Some(packet) = Packet::read::<H>(frame, NETWORK_HEADER) else {
        return Some(catch_up::before_unreadable::<H>(frame));
    };
    if packet.is_tcp() && !connections::may_be_admitted(&packet.tuple) {
        return None;
    }
    let settings = SETTINGS.get(0)?;
    // A mark means that the packet's way depends on more than its tuple.
    let is_marked = frame.mark() != 0;
    if packet.goes_to_tunnel_port(settings) {
        return if is_marked { None } else { tunnel::unwrap::<H>(frame, &packet, settings) };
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
    let is_tunnel = |link| link == settings.tunnels[0] || link == settings.tunnels[1];
    cache::count_hit(flow);
    if is_tunnel(flow.to_link) {
        // The device takes the outer port from this, and the stack's packets had it from before their translation.
        frame.hash();
    }
    if packet.rewrite::<H>(frame, flow).is_none() {
        return DROP;
    }
    if flow.way == way::SETTLING {
        cache::settle(flow);
    }
    if flow.way == way::DIRECT {
        if is_tunnel(flow.from_link) {
            tunnel::learn_to_unwrap(frame, packet, flow);
        }
        return deliver_behind(flow.to_link);
    }
    match settings.tunnels {
        [link, _] if link == flow.to_link => tunnel::wrap::<Ipv4, H>(frame, packet, flow, settings),
        [_, link] if link == flow.to_link => tunnel::wrap::<Ipv6, H>(frame, packet, flow, settings),
        _ => send_on(flow.to_link),
    }
}

/// Sees what the stack has made of a packet.
#[inline(always)]
fn leave<H: Ip>(frame: Frame) -> Option<()> {
    let settings = SETTINGS.get(0)?;
    let is_accepted = frame.mark() == settings.mark;
    if is_accepted {
        frame.set_mark(0);
    } else if frame.mark() != 0 {
        return None;
    }
    let packet = Packet::read::<H>(frame, NETWORK_HEADER)?;
    match (is_accepted, packet.goes_to_tunnel_port(settings)) {
        (true, false) => {}
        (false, true) => return tunnel::learn_to_wrap::<H>(frame, &packet, settings),
        _ => return None,
    }
    COUNTS.edit(&0, |counts| counts.misses += 1);
    learning::learn::<H>(frame, &packet, settings)
}
