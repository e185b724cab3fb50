//! The fast path's maps. None is pinned: each agent starts with an empty cache, so these layouts may change.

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
    /// The mark of a packet that may teach the cache.
    pub mark: u32,
    /// In network order. nftables judges the datagrams to this port by their content, so they are never cached.
    pub tunnel_port: u32,
}

/// The key of a flow, in network order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tuple {
    pub source: Words,
    pub destination: Words,
    /// The source port, then the destination port.
    pub ports: u32,
    pub ether_type: u16,
    pub protocol: u16,
}

/// What the stack did with a packet, and so what the cache does with the next ones.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Flow {
    /// In the kernel's ticks.
    pub expires: u64,
    pub generation: u32,
    pub from_link: u32,
    pub to_link: u32,
    /// The size of the largest IP packet that the stack has passed on whole.
    pub largest: u32,
    pub priority: u32,
    /// What the new addresses add to a checksum.
    pub address_change: u32,
    pub dscp: u16,
    /// Nonzero if packets go straight into the pod behind `to_link`.
    pub skips_queue: u16,
    /// The destination's, then the source's.
    pub macs: [u16; 6],
    pub translated: Tuple,
}

/// The value for a pod's link.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Pod {
    /// When `new_flows` next starts from zero.
    pub period_ends: u64,
    pub new_flows: u32,
    /// Nonzero if the link has no queue, and so no bandwidth limit.
    pub skips_queue: u32,
}

/// Packets of established flows.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
}

const _: () = assert!(size_of::<Flow>() == 88 && size_of::<Tuple>() == 40, "padding is not allowed");
