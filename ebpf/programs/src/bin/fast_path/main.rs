//! The flow cache. It repeats for a flow's next packets what the stack has just done with one, and decides nothing.
#![no_std]
#![no_main]

mod arriving;
mod cache;
mod candidates;
mod catch_up;
mod checksum;
mod connections;
mod device_order;
mod ip;
mod learning;
mod leaving;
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
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{IPV4, IPV6, NEXT, Packet as _};
use nodeweir_ebpf_common::backstop::egress_mark;
use nodeweir_ebpf_common::fast_path::Settings;

use self::ip::{Ipv4, Ipv6};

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
    // The egress addresses' table has judged every cached flow, so only the other packets need their backstop's mark.
    let is_unjudged = frame.mark() == egress_mark::UNJUDGED;
    if is_unjudged {
        frame.set_mark(0);
    }
    let verdict = match (context.ether_type(), SETTINGS.get(0)) {
        (IPV4, Some(settings)) => arriving::arrive::<Ipv4>(frame, settings),
        (IPV6, Some(settings)) => arriving::arrive::<Ipv6>(frame, settings),
        _ => NEXT,
    };
    if is_unjudged && verdict == NEXT {
        frame.set_mark(egress_mark::UNJUDGED);
    }
    verdict
}

/// On egress.
#[classifier]
pub fn nodeweir_learn(context: TcContext) -> i32 {
    let frame = Frame::of(&context);
    // Only the tunnel's device makes a packet that has a tag and has arrived nowhere.
    if frame.mark() != 0 || frame.tag() != 0 && frame.arrival_link() == 0 {
        match (context.ether_type(), SETTINGS.get(0)) {
            (IPV4, Some(settings)) => leaving::leave::<Ipv4>(frame, settings),
            (IPV6, Some(settings)) => leaving::leave::<Ipv6>(frame, settings),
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
    match (context.ether_type(), SETTINGS.get(0)) {
        (IPV4, Some(settings)) => wrapping::wrap_or_note::<Ipv4>(frame, settings),
        (IPV6, Some(settings)) => wrapping::wrap_or_note::<Ipv6>(frame, settings),
        _ => NEXT,
    }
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
