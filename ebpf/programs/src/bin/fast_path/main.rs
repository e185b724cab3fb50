//! The flow cache. It repeats for a flow's next packets what the stack has just done with one, and decides nothing.
#![no_std]
#![no_main]

mod checksum;
mod ip;
mod notes;
mod packet;

use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray};
use aya_ebpf::programs::TcContext;
use nodeweir_ebpf::forwarding::{Frame, deliver_behind, now, send_on};
use nodeweir_ebpf::{DROP, Edit, IPV4, IPV6, NEXT, Packet as _};
use nodeweir_ebpf_common::fast_path::{Counts, Flow, MAX_FLOWS, MAX_PODS, Pod, Settings, Tuple};

use self::ip::{Ip, Ipv4, Ipv6};
use self::notes::Note;
use self::packet::Packet;

nodeweir_ebpf::program!();

#[map(name = "flow_settings")]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map(name = "flows")]
static FLOWS: LruHashMap<Tuple, Flow> = LruHashMap::with_max_entries(MAX_FLOWS, 0);
#[map(name = "flow_pods")]
static PODS: HashMap<u32, Pod> = HashMap::with_max_entries(MAX_PODS, 0);
#[map(name = "flow_counts")]
static COUNTS: PerCpuArray<Counts> = PerCpuArray::with_max_entries(1, 0);

/// The flows that one pod may add in a flow's lifetime. So no pod can push out the flows that others still use.
const NEW_FLOWS_PER_POD: u32 = MAX_FLOWS / 4;
/// A packet of this size fits every path: the kernel accepts no lower path MTU.
const ALWAYS_FITS: u32 = 552;
const PACKET_HOST: u32 = 0;

/// On ingress.
#[classifier]
pub fn nodeweir_fast(context: TcContext) -> i32 {
    let frame = Frame(&context);
    // A mark or a VLAN tag means that the packet's way depends on more than its tuple.
    if frame.packet_type() != PACKET_HOST || frame.mark() != 0 || frame.vlan_tags() != 0 {
        return NEXT;
    }
    match context.ether_type() {
        IPV4 => forward::<Ipv4>(frame),
        IPV6 => forward::<Ipv6>(frame),
        _ => None,
    }
    .unwrap_or(NEXT)
}

/// On egress.
#[classifier]
pub fn nodeweir_learn(context: TcContext) -> i32 {
    let frame = Frame(&context);
    if frame.mark() != 0 {
        match context.ether_type() {
            IPV4 => observe::<Ipv4>(frame),
            IPV6 => observe::<Ipv6>(frame),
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
fn forward<H: Ip>(frame: Frame) -> Option<i32> {
    let settings = SETTINGS.get(0)?;
    let packet = Packet::read::<H>(frame, settings).filter(|packet| packet.hops > 1)?;
    let verdict = FLOWS.edit(&packet.tuple, |flow| {
        if flow.from_link != frame.link() || !is_valid(flow, settings) {
            return None;
        }
        if packet.changes_state || packet.size > flow.largest || packet.dscp() != flow.dscp {
            // The next packets follow this one through the stack, or they could overtake it.
            flow.expires = 0;
            return None;
        }
        COUNTS.edit(&0, |counts| counts.hits += 1);
        Some(match packet.rewrite::<H>(frame, flow) {
            Some(()) if flow.skips_queue != 0 => deliver_behind(flow.to_link),
            Some(()) => send_on(flow.to_link),
            None => DROP,
        })
    });
    if verdict.flatten().is_none() && !packet.changes_state {
        notes::take_down(frame, &packet, settings);
    }
    verdict.flatten()
}

#[inline(always)]
fn is_valid(flow: &Flow, settings: &Settings) -> bool {
    flow.generation == settings.generation && now() < flow.expires
}

/// Sees what the stack has made of a packet.
#[inline(always)]
fn observe<H: Ip>(frame: Frame) -> Option<()> {
    let settings = SETTINGS.get(0).filter(|settings| frame.mark() == settings.mark)?;
    frame.set_mark(0);
    let packet = Packet::read::<H>(frame, settings)?;
    COUNTS.edit(&0, |counts| counts.misses += 1);
    if packet.changes_state {
        return FLOWS.edit(&packet.reply(), |flow| flow.expires = 0);
    }
    notes::look_up(frame, &packet, |note| _ = learn(frame, &packet, note, settings));
    Some(())
}

#[inline(always)]
fn learn(frame: Frame, packet: &Packet, note: &Note, settings: &Settings) -> Option<()> {
    let mut flow = Flow {
        expires: note.expires,
        generation: note.generation,
        from_link: note.link,
        to_link: frame.link(),
        largest: packet.size.max(ALWAYS_FITS),
        priority: frame.priority(),
        address_change: checksum::address_change(&note.tuple, &packet.tuple),
        dscp: packet.dscp(),
        skips_queue: PODS.edit(&frame.link(), |pod| pod.skips_queue as u16).unwrap_or(0),
        macs: frame.header(0)?,
        translated: packet.tuple,
    };
    // In place, since an insert would free the entry under a reader on another CPU.
    let renewed = FLOWS.edit(&note.tuple, |old| {
        if is_valid(old, settings) && old.to_link == flow.to_link {
            flow.largest = flow.largest.max(old.largest);
        }
        *old = flow;
    });
    if renewed.is_none() && admits_new_flow(&flow) {
        FLOWS.insert(note.tuple, flow, 0).ok()?;
    }
    Some(())
}

/// Counts the flow against the pod that sends it, or else against the one that receives it.
#[inline(always)]
fn admits_new_flow(flow: &Flow) -> bool {
    let admit = |pod: &mut Pod| {
        if now() >= pod.period_ends {
            (pod.period_ends, pod.new_flows) = (flow.expires, 0);
        }
        pod.new_flows += 1;
        pod.new_flows <= NEW_FLOWS_PER_POD
    };
    PODS.edit(&flow.from_link, admit).or_else(|| PODS.edit(&flow.to_link, admit)).unwrap_or(true)
}
