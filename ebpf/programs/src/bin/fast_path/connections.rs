//! The TCP connections that the agent has admitted. The cache forwards no segment of any other.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::connection::{ConnectionRecord, FilterBit, Handle, IngressPath, MAX_CONNECTIONS};
use nodeweir_ebpf_common::fast_path::stream::{Segment, SegmentKind, Stream};
use nodeweir_ebpf_common::fast_path::{Flow, Tuple};

use crate::cache::PODS;
use crate::ip::Ip;
use crate::packet::{Packet, reversed, same_flow};
use crate::tcp;

#[map(name = "connections_v1")]
pub static CONNECTIONS: Array<ConnectionRecord> = Array::with_max_entries(MAX_CONNECTIONS, 0);
/// By the tuple with which each end's packets arrive.
#[map(name = "handles_v1")]
static HANDLES: HashMap<Tuple, Handle> = HashMap::with_max_entries(2 * MAX_CONNECTIONS, BPF_F_NO_PREALLOC);

/// For each slot, the serial of its connection if conntrack would tell the agent of that one's deletion.
#[map(name = "flow_lasting")]
static LASTING: Array<u32> = Array::with_max_entries(MAX_CONNECTIONS, 0);
#[map(name = "flow_ports")]
static PORTS: Array<u64> = Array::with_max_entries(FilterBit::WORDS, 0);

/// Spares most segments of other connections, the short ones among them, two hash lookups.
#[inline(always)]
pub fn may_be_admitted(ports: u32) -> bool {
    let bit = FilterBit::of(ports);
    PORTS.get(bit.word()).is_some_and(|word| word & bit.mask() != 0)
}

#[inline(always)]
pub fn may_last(handle: Handle) -> bool {
    LASTING.get(handle.slot.into()) == Some(&handle.serial)
}

#[inline(always)]
pub fn open(handle: Handle) -> Option<&'static mut ConnectionRecord> {
    CONNECTIONS.value(&handle.slot.into()).filter(|connection| connection.serial == handle.serial)
}

/// The end that has sent an arriving packet.
#[inline(always)]
pub fn find(frame: Frame, tuple: &Tuple) -> Option<Handle> {
    let handle = *HANDLES.value(tuple)?;
    let link = open(handle)?.ingresses[handle.sender() as usize].link;
    // The source check comes later, and a pod must not be able to slow down the connections of others.
    let is_forged = link != 0 && link != frame.link() && PODS.value(&frame.link()).is_some();
    (!is_forged).then_some(handle)
}

/// A packet that the cache may forward, as far as its connection goes.
pub enum Forwardable {
    Datagram,
    Segment(&'static mut Stream, Handle, Segment),
}

impl Forwardable {
    /// For the IP packet at the offset `network`.
    #[inline(always)]
    pub fn of<H: Ip>(frame: Frame, network: usize, flow: &Flow) -> Option<Self> {
        if flow.connection.serial == 0 {
            return Some(Self::Datagram);
        }
        let stream = &mut open(flow.connection)?.stream;
        let handle = flow.connection;
        let segment = tcp::segment::<H>(frame, network)?;
        stream.may_forward(handle.sender(), &segment).then_some(Self::Segment(stream, handle, segment))
    }

    /// Call before the packet is forwarded.
    #[inline(always)]
    pub fn record(self) {
        if let Self::Segment(stream, handle, segment) = self {
            stream.note_forwarded(handle.sender(), &segment);
        }
    }
}

/// `packet` is leaving, and nftables has accepted it. Returns its sender's path, unless the cache is done with it.
#[inline(always)]
pub fn note_accepted<H: Ip>(frame: Frame, packet: &Packet, handle: Handle) -> Option<&'static mut IngressPath> {
    let connection = open(handle)?;
    let sender = handle.sender();
    // Otherwise conntrack has lost the entry, and has made another with a new translation.
    let is_same_connection = same_flow(&reversed(&packet.tuple), &connection.ingresses[sender.other() as usize].tuple);
    match tcp::segment::<H>(frame, NETWORK_HEADER) {
        Some(segment)
            if is_same_connection && segment.kind != SegmentKind::Last && !connection.stream.is_given_up() =>
        {
            connection.stream.note_accepted(sender, &segment);
            Some(&mut connection.ingresses[sender as usize])
        }
        _ => {
            connection.stream.give_up();
            None
        }
    }
}
