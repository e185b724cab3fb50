//! Brings conntrack up to date before a segment of a cached connection takes the stack.
//!
//! The stand-ins go into this CPU's backlog. The segment goes in behind them, and comes by here a second time.

use nodeweir_ebpf::forwarding::{Frame, LAST_TAG, arrive_on, cpu, now};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{DROP, Edit, IPV4, NEXT, Packet as _};
use nodeweir_ebpf_common::backstop::tag;
use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_ebpf_common::fast_path::connection::{CatchUpRequest, ConnectionRecord, Handle};
use nodeweir_ebpf_common::fast_path::stream::Sender;

use crate::connections::{self, CONNECTIONS};
use crate::ip::{Ip, Ipv4, Ipv6, TCP};
use crate::stand_in;
use crate::tcp::{self, Tcp};

/// No packet stays in a backlog for this many ticks, which are 1 to 10 ms each.
const LONGEST_WAIT: u32 = 30;

/// What becomes of a packet that the cache does not forward.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Outcome {
    /// Conntrack is ready for it.
    Proceeds,
    /// It is a stand-in, from which there is nothing to learn.
    StandsIn,
    Waits,
    /// The backlog or the memory is full. Conntrack would take it for invalid, so its sender had better repeat it.
    IsDropped,
}

impl Outcome {
    #[inline(always)]
    pub fn verdict(self, frame: Frame) -> i32 {
        match self {
            Self::Proceeds | Self::StandsIn => NEXT,
            Self::Waits => arrive_on(frame.link()),
            Self::IsDropped => DROP,
        }
    }
}

#[inline(always)]
pub fn has_waited(frame: Frame) -> bool {
    frame.tag() > tag::UNWRAPPED
}

#[inline(always)]
pub fn before_segment<H: Ip>(frame: Frame, handle: Handle) -> Outcome {
    if frame.header(NETWORK_HEADER + size_of::<H>()).is_some_and(|tcp: Tcp| tcp.is_stand_in()) {
        return Outcome::StandsIn;
    }
    prepare::<H>(frame, handle, 0)
}

/// For all packets that the cache cannot read, among which are segments with IP options and fragments. Returns the
/// verdict. Conntrack waits for a packet's first fragment, so the others need nothing.
#[inline(always)]
pub fn before_unreadable<H: Ip>(frame: Frame) -> i32 {
    let mut found = None;
    find_unreadable::<H>(frame, &mut found);
    found.map_or(NEXT, |Unreadable { handle, options }| prepare::<H>(frame, handle, options).verdict(frame))
}

#[inline(never)]
fn prepare<H: Ip>(frame: Frame, handle: Handle, options: u16) -> Outcome {
    let Some(connection) = connections::open(handle) else { return Outcome::Proceeds };
    if has_waited(frame) {
        return resume(frame, connection, handle.sender());
    }
    match tcp::segment::<H>(frame, NETWORK_HEADER) {
        Some(segment) => connection.stream.note_offered(handle.sender(), &segment),
        None => connection.stream.give_up(),
    }
    wait_if_needed::<H>(frame, connection, handle.sender(), options)
}

/// A segment of an admitted connection.
struct Unreadable {
    handle: Handle,
    /// The size of all that lies between the fixed IP header and the TCP header.
    options: u16,
}

/// The cache gives that connection up. Never inlined, to spare the stack, and so unable to return more than a number.
#[inline(never)]
fn find_unreadable<H: Ip>(frame: Frame, found: &mut Option<Unreadable>) -> Option<()> {
    let ip = frame.context().read_header::<H, NETWORK_HEADER>()?;
    let transport = ip.find_tcp(frame)?;
    let [source, destination] = ip.addresses();
    let ports = frame.context().read(transport)?;
    let tuple = Tuple { source, destination, ports, ether_type: H::ETHER_TYPE, protocol: TCP.into() };
    let handle = connections::find(frame, &tuple)?;
    if !frame.context().read::<Tcp>(transport)?.is_stand_in() {
        connections::open(handle)?.stream.give_up();
        *found = Some(Unreadable { handle, options: transport.saturating_sub(NETWORK_HEADER + size_of::<H>()) as u16 });
    }
    Some(())
}

#[inline(always)]
fn wait_if_needed<H: Ip>(frame: Frame, connection: &mut ConnectionRecord, sender: Sender, options: u16) -> Outcome {
    let queue = &mut connection.ingresses[sender as usize].queue;
    // Before Linux 5.12, a packet that exceeds its own link's MTU never comes back, and nor would its retransmissions.
    if queue.newest != 0 && (now() as u32).wrapping_sub(queue.since) > LONGEST_WAIT {
        connection.stream.end_catch_up(&queue.snapshot);
        queue.newest = 0;
    }
    // It must not overtake its end's earlier packets, and it can share their catch-up.
    let follows_others = queue.newest != 0 && queue.cpu == cpu();
    let is_ahead =
        if follows_others { connection.stream.is_ahead_of(&queue.snapshot) } else { connection.stream.is_ahead() };
    if !follows_others && !is_ahead {
        return Outcome::Proceeds;
    }
    let hash = frame.hash();
    if is_ahead {
        let snapshot = connection.stream.begin_catch_up();
        let send = |padding| stand_in::send_all::<H>(frame, connection, &snapshot, padding);
        // We cannot see whether the packet's checksum is finished, and so which of the two sets will get through.
        if !send(0) || options != 0 && !send(options) {
            return Outcome::IsDropped;
        }
        connection.ingresses[sender as usize].queue.snapshot = snapshot;
    }
    let queue = &mut connection.ingresses[sender as usize].queue;
    queue.count = queue.count.wrapping_add(1);
    queue.newest = (queue.count | !LAST_TAG).max(tag::UNWRAPPED as u16 + 1);
    queue.cpu = cpu();
    queue.since = now() as u32;
    queue.hash = hash;
    frame.set_tag(queue.newest.into());
    frame.set_hash(0);
    Outcome::Waits
}

/// The packet is back, so conntrack has had all that was before it in the backlog.
#[inline(always)]
fn resume(frame: Frame, connection: &mut ConnectionRecord, sender: Sender) -> Outcome {
    let queue = &mut connection.ingresses[sender as usize].queue;
    if frame.tag() == queue.newest.into() {
        connection.stream.end_catch_up(&queue.snapshot);
        queue.newest = 0;
    }
    frame.set_tag(0);
    frame.set_hash(queue.hash);
    Outcome::Proceeds
}

/// No packet comes back to confirm this catch-up, so the connection's next one repeats it.
#[inline(always)]
pub fn on_request(frame: Frame, request: CatchUpRequest) -> Option<()> {
    let connection = CONNECTIONS.value(&request.slot)?;
    if request.gives_up != 0 {
        connection.stream.give_up();
    }
    if !connection.stream.is_ahead() {
        return Some(());
    }
    let snapshot = connection.stream.begin_catch_up();
    match connection.ingresses[0].tuple.ether_type {
        IPV4 => stand_in::send_all::<Ipv4>(frame, connection, &snapshot, 0),
        _ => stand_in::send_all::<Ipv6>(frame, connection, &snapshot, 0),
    }
    .then_some(())
}
