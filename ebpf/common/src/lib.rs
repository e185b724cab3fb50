//! The types in eBPF maps. Pinned maps outlive the agent, so a changed layout needs a map of a new name.
#![no_std]

pub mod backstop;
pub mod fast_path;
#[cfg(feature = "user")]
mod user;

/// Of the frames by which agents elect the holders of floating addresses. IEEE 802 sets it aside for local use.
pub const ELECTION_ETHER_TYPE: u16 = 0x88b5;

/// In network order. An IPv4 address is the first word, and the rest is zero.
pub type Words = [u32; 4];

/// Where the DNS queries of one family go. The index is 0 for IPv4 and 1 for IPv6.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Steering {
    /// Zero while it is unknown.
    pub cluster_dns: Words,
    pub cache: Words,
    pub mark: u32,
    /// Zero while the agent's probes go unanswered.
    pub cache_answers: u32,
}

/// UDP queries and TCP connections of one family.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Queries {
    pub to_cache: u64,
    pub to_cluster: u64,
}

/// As many as a claim's status can list.
pub const MAX_ADDRESSES: usize = 16;

/// The sources that a claimed device may use.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Grant {
    pub mac: [u8; 6],
    /// Zero to count without dropping.
    pub enforced: u16,
    /// Unused entries are zero, the unspecified address, which anyone may use.
    pub ipv4: [u32; MAX_ADDRESSES],
    pub ipv6: [Words; MAX_ADDRESSES],
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Traffic {
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
    pub dropped_packets: u64,
}
