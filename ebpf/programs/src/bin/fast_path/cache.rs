//! The flows, and how a packet follows one.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap, PerCpuArray};
use nodeweir_ebpf::Edit;
use nodeweir_ebpf_common::fast_path::{Counts, Flow, MAX_FLOWS, MAX_PODS, Pod, Settings, Tuple, way};

use crate::packet::{Packet, reversed};
use crate::terms;

#[map(name = "flows")]
pub static FLOWS: LruHashMap<Tuple, Flow> = LruHashMap::with_max_entries(MAX_FLOWS, 0);
#[map(name = "flow_pods")]
pub static PODS: HashMap<u32, Pod> = HashMap::with_max_entries(MAX_PODS, 0);
#[map(name = "flow_counts")]
pub static COUNTS: PerCpuArray<Counts> = PerCpuArray::with_max_entries(1, 0);

/// A packet of this size fits every path: the kernel accepts no lower path MTU.
pub const ALWAYS_FITS: u32 = 552;
/// The value of [`Flow::answers`] before the flow's first packet.
pub const NOT_COUNTED: u32 = u32::MAX;

/// Whether the stack has passed a packet like this one, which has come in on `link`.
#[inline(always)]
pub fn covers(flow: &mut Flow, packet: &Packet, link: u32, settings: &Settings) -> bool {
    if flow.from_link != link || !terms::holds(&mut flow.term, settings) {
        return false;
    }
    let is_alike = packet.size <= flow.largest && packet.dscp() == flow.dscp;
    if !is_alike {
        // The next packets follow this one through the stack, or they could overtake it.
        flow.term.expires = 0;
    }
    is_alike && packet.hops > 1
}

#[inline(always)]
pub fn count_hit(flow: &mut Flow) {
    flow.packets += 1;
    COUNTS.edit(&0, |counts| counts.hits += 1);
}

/// A packet that goes straight into a pod would overtake those that still wait in its link's queue. An answer from the
/// pod shows that the queue has been served.
#[inline(always)]
pub fn settle(flow: &mut Flow) {
    let answers = FLOWS.value(&reversed(&flow.translated)).map_or(0, |opposite| opposite.packets);
    if flow.answers != answers && flow.answers != NOT_COUNTED {
        flow.way = way::DIRECT;
    }
    flow.answers = answers;
}
