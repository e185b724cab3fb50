//! The flow cache. It repeats for a flow's next packets what the stack has just done with one, and decides nothing.
#![no_std]
#![no_main]

mod cache;
mod checksum;
mod ip;
mod learning;
mod notes;
mod packet;
mod tunnel;

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::TcContext;
use nodeweir_ebpf::forwarding::{Frame, deliver_behind, now, send_on};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT, Packet as _};
use nodeweir_ebpf_common::fast_path::{Flow, MAX_RESETS, Settings, Tuple, way};

use self::cache::{COUNTS, FLOWS};
use self::ip::{Ip, Ipv4, Ipv6};
use self::packet::{Packet, Role, reversed};

nodeweir_ebpf::program!();

#[map(name = "flow_settings")]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// A set of the connections that have been reset, which the agent closes in conntrack.
#[map(name = "flow_resets")]
static RESETS: HashMap<Tuple, u32> = HashMap::with_max_entries(MAX_RESETS, 0);

const PACKET_HOST: u32 = 0;

/// On ingress.
#[classifier]
pub fn nodeweir_fast(context: TcContext) -> i32 {
    let frame = Frame::of(&context);
    // A mark or a VLAN tag means that the packet's way depends on more than its tuple.
    if frame.packet_type() != PACKET_HOST || frame.mark() != 0 || frame.vlan_tags() != 0 {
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

#[inline(always)]
fn arrive<H: Ip>(frame: Frame) -> Option<i32> {
    let packet = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if matches!(packet.role, Role::OpensOrCloses | Role::Resets) {
        return None;
    }
    let settings = SETTINGS.get(0)?;
    if packet.goes_to_tunnel_port(settings) {
        return tunnel::unwrap::<H>(frame, &packet, settings);
    }
    Some(follow::<H>(frame, &packet, settings))
}

/// Never inlined, so that it can share its part of the stack with the tunnel's functions.
#[inline(never)]
fn follow<H: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> i32 {
    if packet.role != Role::Accepts
        && let Some(flow) = FLOWS.value(&packet.tuple)
        && cache::covers(flow, packet, frame.link(), settings)
    {
        return forward::<H>(frame, packet, flow, settings);
    }
    if packet.role != Role::Stalls {
        learning::note_arrival(frame, packet, settings);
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
    if packet.role != Role::Carries {
        // Conntrack must see the answer too.
        let answer = reversed(&packet.tuple);
        FLOWS.edit(&answer, |flow| flow.expires = 0);
        if packet.role == Role::Resets {
            RESETS.insert(answer, 0, 0).ok()?;
        }
    }
    if matches!(packet.role, Role::Carries | Role::Accepts) { learning::learn(frame, &packet, settings) } else { None }
}
