//! Makes a flow from a packet's two appearances: as it arrives on the node, and as the stack sends it out.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf_common::fast_path::connection::Handle;
use nodeweir_ebpf_common::fast_path::{Flow, MAX_FLOWS, Settings, Tuple, way};

use crate::cache::{ALWAYS_FITS, FLOWS, NOT_COUNTED, PODS, is_valid};
use crate::ip::Ip;
use crate::notes::{self, Notes};
use crate::packet::Packet;
use crate::{candidates, checksum, connections};

#[map(name = "flow_arrivals")]
static ARRIVALS: Notes<Arrival> = Notes::with_max_entries(1, 0);
/// Room for a new flow, which is too large for a program's stack.
#[map(name = "flow_draft")]
static DRAFT: PerCpuArray<Flow> = PerCpuArray::with_max_entries(1, 0);

/// The flows that one pod may add in a flow's lifetime. So no pod can push out the flows that others still use.
const NEW_FLOWS_PER_POD: u32 = MAX_FLOWS / 4;

#[repr(C)]
struct Arrival {
    /// This and `generation` date from before nftables judged the packet, so that an outdated verdict is not cached.
    expires: u64,
    generation: u32,
    link: u32,
    connection: Handle,
    macs: [u16; 6],
    tuple: Tuple,
    hash: u32,
    length: u32,
    hops: u8,
    class: u8,
}

#[inline(always)]
pub fn note_arrival(frame: Frame, packet: &Packet, connection: Handle, settings: &Settings) {
    // The cache could not check that later packets were encrypted too.
    if frame.was_encrypted() {
        return;
    }
    if let Some(macs) = frame.header(0)
        && let Some(arrival) = notes::record(&ARRIVALS, frame)
    {
        *arrival = Arrival {
            expires: now() + u64::from(settings.lifetime),
            generation: settings.generation,
            link: frame.link(),
            connection,
            macs,
            tuple: packet.tuple,
            hash: frame.hash(),
            length: frame.length(),
            hops: packet.hops,
            class: packet.class,
        };
    }
}

/// `packet` is leaving, and nftables has accepted it.
#[inline(always)]
pub fn learn<H: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> Option<()> {
    let Some(arrival) = notes::look_up(&ARRIVALS, frame) else {
        return candidates::count(frame, packet, settings);
    };
    let is_own = arrival.hash == frame.hash() && arrival.link == frame.arrival_link();
    let was_only_routed = arrival.length >= frame.length()
        && arrival.tuple.ether_type == packet.tuple.ether_type
        && arrival.tuple.protocol == packet.tuple.protocol
        && arrival.class == packet.class
        && arrival.hops == packet.hops.wrapping_add(1);
    if !is_own || !was_only_routed {
        return None;
    }
    if packet.is_tcp() {
        let ingress = connections::note_accepted::<H>(frame, packet, arrival.connection)?;
        ingress.link = arrival.link;
        ingress.macs = arrival.macs;
    }
    // Renew in place, since an insert would free the entry under a reader on another CPU.
    let (flow, is_new) = match FLOWS.value(&arrival.tuple) {
        Some(flow) => (flow, false),
        None => (DRAFT.value(&0)?, true),
    };
    // The flow may have been learnt from an earlier packet of the same batch.
    let is_known = !is_new && is_valid(flow, settings) && flow.to_link == frame.link();
    flow.way = match PODS.value(&frame.link()).map(|pod| pod.skips_queue != 0) {
        Some(true) if packet.has_payload || is_known && flow.way == way::SETTLING => way::SETTLING,
        // It does no harm to overtake a bare acknowledgement.
        Some(true) => way::DIRECT,
        _ => way::QUEUED,
    };
    flow.largest = packet.size.max(if is_known { flow.largest } else { ALWAYS_FITS });
    flow.from_link = arrival.link;
    flow.to_link = frame.link();
    flow.macs = frame.header(0)?;
    flow.translated = packet.tuple;
    flow.address_change = checksum::address_change(&arrival.tuple, &packet.tuple);
    flow.priority = frame.priority();
    flow.dscp = packet.dscp();
    flow.packets = 0;
    flow.answers = NOT_COUNTED;
    flow.outer.link = 0;
    flow.outer.largest = 0;
    flow.connection = arrival.connection;
    flow.generation = arrival.generation;
    flow.expires = arrival.expires;
    if is_new && admits(flow) {
        FLOWS.insert(arrival.tuple, flow, 0).ok()?;
    }
    Some(())
}

/// Counts a new flow against the pod that sends it, or else against the one that receives it.
#[inline(always)]
fn admits(flow: &Flow) -> bool {
    let Some(pod) = PODS.value(&flow.from_link).or_else(|| PODS.value(&flow.to_link)) else { return true };
    if now() >= pod.period_ends {
        pod.period_ends = flow.expires;
        pod.new_flows = 0;
    }
    pod.new_flows += 1;
    pod.new_flows <= NEW_FLOWS_PER_POD
}
