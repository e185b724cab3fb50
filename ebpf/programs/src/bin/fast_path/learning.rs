//! Makes a flow from a packet's two appearances: as it arrives on the node, and as the stack sends it out.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::connection::Handle;
use nodeweir_ebpf_common::fast_path::topic::Topic;
use nodeweir_ebpf_common::fast_path::{Flow, MAX_FLOWS, Settings, Tuple, way};

use crate::cache::{ALWAYS_FITS, FLOWS, NOT_COUNTED, PODS};
use crate::ip::Ip;
use crate::notes::{self, Notes};
use crate::packet::Packet;
use crate::terms::{self, Start};
use crate::{checksum, connections};

#[map(name = "flow_arrivals")]
static ARRIVALS: Notes<Arrival> = Notes::with_max_entries(1, 0);
/// Room for a new flow, which is too large for a program's stack.
#[map(name = "flow_draft")]
static DRAFT: PerCpuArray<Flow> = PerCpuArray::with_max_entries(1, 0);

/// The flows that one pod may add in a second. So no pod can push out the flows that others still use.
const NEW_FLOWS_PER_POD: u32 = MAX_FLOWS / 4;

#[repr(C)]
struct Arrival {
    start: Start,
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
pub fn note_arrival<H: Ip>(frame: Frame, connection: &Handle, settings: &Settings) {
    // The cache could not check that later packets were encrypted too.
    if frame.was_encrypted() {
        return;
    }
    if let Some(packet) = &Packet::read::<H>(frame, NETWORK_HEADER)
        && let Some(macs) = frame.header(0)
        && let Some(arrival) = notes::record(&ARRIVALS, frame)
    {
        *arrival = Arrival {
            start: Start::now(settings),
            link: frame.link(),
            connection: *connection,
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
    let arrival = notes::look_up(&ARRIVALS, frame)?;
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
    let is_unchanged = !is_new && flow.to_link == frame.link() && terms::is_current(&mut flow.term, settings);
    let is_known = is_unchanged && flow.term.has_time_left(now(), settings);
    // Or each of a connection's larger packets would miss again after every renewal. A retransmission takes the
    // stack, and so finds an MTU that has fallen without an event.
    let keeps_mtu = is_known || packet.is_tcp() && is_unchanged && settings.is_vouched(now());
    flow.way = match PODS.value(&frame.link()).map(|pod| pod.skips_queue != 0) {
        Some(true) if packet.has_payload || is_known && flow.way == way::SETTLING => way::SETTLING,
        // It does no harm to overtake a bare acknowledgement.
        Some(true) => way::DIRECT,
        _ => way::QUEUED,
    };
    flow.largest = packet.size.max(if keeps_mtu { flow.largest } else { ALWAYS_FITS });
    flow.from_link = arrival.link;
    flow.to_link = frame.link();
    flow.macs = frame.header(0)?;
    flow.translated = packet.tuple;
    flow.address_change = checksum::address_change(&arrival.tuple, &packet.tuple);
    flow.priority = frame.priority();
    flow.dscp = packet.dscp();
    flow.packets = 0;
    flow.answers = NOT_COUNTED;
    flow.connection = arrival.connection;
    name_topics(flow, &arrival.tuple);
    let extension = match packet.is_tcp() {
        true if connections::may_last(arrival.connection) => settings.extensions.tcp,
        true => 0,
        false => settings.extensions.udp,
    };
    arrival.start.begin(&mut flow.term, extension);
    if is_new && admits(flow) {
        FLOWS.insert(arrival.tuple, flow, 0).ok()?;
    }
    Some(())
}

#[inline(never)]
fn name_topics(flow: &mut Flow, arrival: &Tuple) {
    let topics = &mut flow.term.topics;
    let [source, destination, new_source, new_destination] = &mut topics.addresses;
    terms::name_address(source, &arrival.source, arrival.ether_type);
    terms::name_address(destination, &arrival.destination, arrival.ether_type);
    terms::name_address(new_source, &flow.translated.source, arrival.ether_type);
    terms::name_address(new_destination, &flow.translated.destination, arrival.ether_type);
    topics.identity = Topic::flow(source[0], destination[0], arrival.ports);
    topics.links = [Topic::link(flow.from_link), Topic::link(flow.to_link)];
    topics.neighbour = Topic::neighbour(flow.to_link, [flow.macs[0], flow.macs[1], flow.macs[2]]);
}

/// Counts a new flow against the pod that sends it, or else against the one that receives it.
#[inline(always)]
fn admits(flow: &Flow) -> bool {
    let Some(pod) = PODS.value(&flow.from_link).or_else(|| PODS.value(&flow.to_link)) else { return true };
    if now() >= pod.period_ends {
        pod.period_ends = flow.term.expires;
        pod.new_flows = 0;
    }
    pod.new_flows += 1;
    pod.new_flows <= NEW_FLOWS_PER_POD
}
