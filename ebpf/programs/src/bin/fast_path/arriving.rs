//! Finds the way of a packet that arrives: by a flow, out of the tunnel, or through the stack.
//!
//! Each step is a function that is never inlined and reads the packet itself. So each has nearly all of a program's 512
//! bytes of stack, and a cached packet pays for only one call.

use core::hint::black_box;

use nodeweir_ebpf::forwarding::{Frame, deliver_behind, send_on};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{DROP, Edit, NEXT};
use nodeweir_ebpf_common::fast_path::connection::Handle;
use nodeweir_ebpf_common::fast_path::{Flow, Settings, way};

use crate::cache::{self, FLOWS};
use crate::catch_up::{self, Outcome};
use crate::connections::{self, Forwardable};
use crate::ip::{Ip, TCP, UDP};
use crate::packet::{self, Packet};
use crate::{learning, unwrapping, wrapping};

/// Returns the verdict.
#[inline(always)]
pub fn arrive<H: Ip>(frame: Frame, settings: &Settings) -> i32 {
    if frame.tag() != 0 && !catch_up::has_waited(frame) {
        unwrapping::learn::<H>(frame, settings);
    }
    // A mark means that the packet's way depends on more than its tuple.
    let may_skip_stack = frame.mark() == 0 && !catch_up::has_waited(frame);
    let verdict = match packet::glance::<H>(frame) {
        Some((TCP, ports)) if !connections::may_be_admitted(ports) => return NEXT,
        Some((UDP, ports)) if packet::is_to_tunnel_port(ports, settings) => {
            return if may_skip_stack { unwrapping::unwrap::<H>(frame, settings) } else { NEXT };
        }
        Some(_) if may_skip_stack => follow::<H>(frame, settings),
        _ => NEXT,
    };
    if verdict == NEXT { take_stack::<H>(frame, settings) } else { verdict }
}

#[inline(never)]
fn follow<H: Ip>(frame: Frame, settings: &Settings) -> i32 {
    if let Some(packet) = &Packet::read::<H>(frame, NETWORK_HEADER)
        && let Some(flow) = FLOWS.value(&packet.tuple)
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
    cache::count_hit(flow);
    // The outer port comes from the hash, and the stack's packets had that from before their translation.
    let tunnel_hash = settings.is_tunnel(flow.to_link).then(|| frame.hash());
    if packet.rewrite::<H>(frame, flow).is_none() {
        return DROP;
    }
    if flow.way == way::SETTLING {
        cache::settle(flow);
    }
    if flow.way == way::DIRECT {
        return deliver_behind(flow.to_link);
    }
    let wrapped = tunnel_hash.and_then(|hash| wrapping::wrap::<H>(frame, packet, hash, flow.to_link, settings));
    wrapped.unwrap_or_else(|| send_on(flow.to_link))
}

/// A packet that the cache does not forward.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Miss {
    Unreadable,
    /// The cache would not carry its flow.
    Foreign,
    Datagram,
    Segment,
}

#[inline(always)]
fn take_stack<H: Ip>(frame: Frame, settings: &Settings) -> i32 {
    let mut connection = Handle::default();
    let outcome = match classify::<H>(frame, &mut connection) {
        Miss::Unreadable => return catch_up::before_unreadable::<H>(frame),
        Miss::Foreign => return NEXT,
        Miss::Datagram => Outcome::Proceeds,
        Miss::Segment => catch_up::before_segment::<H>(frame, connection),
    };
    match outcome {
        Outcome::Proceeds if frame.mark() == 0 => proceed::<H>(frame, &connection, settings),
        outcome => outcome.verdict(frame),
    }
}

#[inline(never)]
fn proceed<H: Ip>(frame: Frame, connection: &Handle, settings: &Settings) -> i32 {
    learning::note_arrival::<H>(frame, connection, settings);
    // A function without a result can leave a stack address in its place, which older verifiers refuse.
    black_box(NEXT)
}

/// For a segment, it also sets `connection`.
#[inline(never)]
fn classify<H: Ip>(frame: Frame, connection: &mut Handle) -> Miss {
    match &Packet::read::<H>(frame, NETWORK_HEADER) {
        None => Miss::Unreadable,
        Some(packet) if packet.is_dns() => Miss::Foreign,
        Some(packet) if !packet.is_tcp() => Miss::Datagram,
        Some(packet) => connections::find(frame, &packet.tuple).map_or(Miss::Foreign, |found| {
            *connection = found;
            Miss::Segment
        }),
    }
}
