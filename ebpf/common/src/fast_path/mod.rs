//! The fast path's maps. Each agent starts with no flows, so their layout may change. [`Tuple`] is pinned too.

pub mod connection;
pub mod stream;
mod tuple;

use self::connection::Handle;
pub use self::tuple::Tuple;
use crate::Words;

/// Each direction of a connection is a flow of its own.
pub const MAX_FLOWS: u32 = 1 << 16;
pub const MAX_PODS: u32 = 1 << 12;

/// Written by the agent.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Settings {
    /// The agent raises it to end every flow of the cache at once.
    pub generation: u32,
    /// How long a flow stays valid, in the kernel's ticks.
    pub lifetime: u32,
    /// The mark of a packet that the cache may learn from.
    pub mark: u32,
    /// nftables judges the datagrams to this port by their content, so they never become flows.
    pub tunnel_port: u32,
    /// The header that follows UDP's in the tunnels.
    pub vxlan_header: [u32; 2],
    /// The links of the tunnels over IPv4 and over IPv6, or zero.
    pub tunnels: [u32; 2],
}

/// What the stack did with a packet, and so what the cache does with the next ones.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Flow {
    /// In the kernel's ticks.
    pub expires: u64,
    /// Leads nowhere for UDP.
    pub connection: Handle,
    pub generation: u32,
    pub from_link: u32,
    pub to_link: u32,
    /// The size of the largest IP packet that the stack has passed on whole.
    pub largest: u32,
    pub priority: u32,
    /// What the new addresses add to a checksum.
    pub address_change: u32,
    pub dscp: u16,
    /// One of [`way`].
    pub way: u16,
    /// The destination's, then the source's.
    pub macs: [u16; 6],
    /// How many the cache has forwarded.
    pub packets: u32,
    /// The opposite flow's `packets`, as of this flow's last packet.
    pub answers: u32,
    pub translated: Tuple,
    pub outer: Outer,
}

/// How a flow's packets leave.
pub mod way {
    /// Through the link's queue, as the stack sends them.
    pub const QUEUED: u16 = 0;
    /// Straight into the pod behind the link.
    pub const DIRECT: u16 = 1;
    /// Queued until the pod answers, and direct from then on.
    pub const SETTLING: u16 = 2;
}

/// The outer headers of a flow that goes into a tunnel, or comes out of one.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Outer {
    /// The uplink. Zero until the stack has passed an outer packet.
    pub link: u32,
    /// The size of the largest inner packet that has left whole.
    pub largest: u32,
    pub priority: u32,
    pub macs: [u16; 6],
    pub source: Words,
    pub destination: Words,
    pub ports: u32,
    /// The parts of the IP header that are the same in every packet, apart from the addresses and `hops`.
    pub fixed_bits: u32,
    /// What the fields that never change add to the UDP checksum.
    pub fixed_sum: u32,
    pub hops: u16,
    /// The inner packet's DSCP and ECN, on which the outer's depend.
    pub inner_class: u16,
}

/// The value for a pod's link.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Pod {
    /// When `new_flows` next starts from zero.
    pub period_ends: u64,
    pub new_flows: u32,
    /// Nonzero if packets may go straight into the pod.
    pub skips_queue: u32,
}

/// Packets of established flows.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
}

const _: () = assert!(size_of::<Flow>() == 176 && size_of::<Tuple>() == 40, "padding is not allowed");
