//! The fast path's maps. Each agent starts with no flows, so their layout may change. [`Tuple`] is pinned too.

pub mod connection;
pub mod peer;
mod settings;
pub mod stream;
pub mod term;
pub mod topic;
mod tuple;

use self::connection::Handle;
pub use self::settings::{Extensions, Settings};
use self::term::Term;
pub use self::tuple::Tuple;

/// Each direction of a connection is a flow of its own.
pub const MAX_FLOWS: u32 = 1 << 16;
pub const MAX_PODS: u32 = 1 << 12;

/// What the stack did with a packet, and so what the cache does with the next ones.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Flow {
    /// Leads nowhere for UDP.
    pub connection: Handle,
    pub from_link: u32,
    pub to_link: u32,
    /// The size of the largest IP packet that the stack has passed on whole.
    pub largest: u32,
    pub priority: u32,
    /// What the new addresses add to a checksum.
    pub address_change: u32,
    pub dscp: u32,
    /// One of [`way`].
    pub way: u32,
    /// The destination's, then the source's.
    pub macs: [u16; 6],
    /// How many the cache has forwarded.
    pub packets: u32,
    /// The opposite flow's `packets`, as of this flow's last packet.
    pub answers: u32,
    pub translated: Tuple,
    pub term: Term,
}

/// How a flow's packets leave.
pub mod way {
    /// Through the link's queue, as the stack sends them.
    pub const QUEUED: u32 = 0;
    /// Straight into the pod behind the link.
    pub const DIRECT: u32 = 1;
    /// Queued until the pod answers, and direct from then on.
    pub const SETTLING: u32 = 2;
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

const _: () = assert!(size_of::<Flow>() == 136 && size_of::<Tuple>() == 40, "padding is not allowed");
