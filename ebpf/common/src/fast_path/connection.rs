//! The TCP connections that the agent has admitted to the cache.
//!
//! Conntrack may depend on a record until the connection's next packet, however late. So the records are pinned, and
//! only the agent frees them.

use super::Tuple;
use super::stream::{Sender, Snapshot, Stream};

pub const MAX_CONNECTIONS: u32 = 1 << 15;

/// The urgent pointer of a stand-in, whose only flag is ACK. No TCP sends that, so the table can drop them by it.
pub const STAND_IN_POINTER: u16 = 0x6e77;

/// Fibonacci hashing, whose high bits depend on all of `word`.
#[inline(always)]
pub fn mix(word: u32) -> u32 {
    word.wrapping_mul(0x9e37_79b1)
}

/// A place in the filter of ports. It is set if an admitted connection may have those ports.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilterBit(u32);

impl FilterBit {
    const BITS: u32 = 16;
    pub const WORDS: u32 = (1 << Self::BITS) / u64::BITS;

    #[inline(always)]
    pub fn of(ports: u32) -> Self {
        Self(mix(ports) >> (u32::BITS - Self::BITS))
    }

    #[inline(always)]
    pub fn word(self) -> u32 {
        self.0 / u64::BITS
    }

    #[inline(always)]
    pub fn mask(self) -> u64 {
        1 << (self.0 % u64::BITS)
    }
}

/// Leads to one end of a connection, without a hash lookup.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Handle {
    /// Zero leads nowhere.
    pub serial: u32,
    pub slot: u16,
    is_server: u16,
}

impl Handle {
    pub fn new(serial: u32, slot: u16, sender: Sender) -> Self {
        Self { serial, slot, is_server: sender as u16 }
    }

    #[inline(always)]
    pub fn sender(self) -> Sender {
        if self.is_server == 0 { Sender::Client } else { Sender::Server }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ConnectionRecord {
    /// Tells it from the connections that have had its slot before.
    pub serial: u32,
    pub stream: Stream,
    /// The client's, then the server's.
    pub ingresses: [IngressPath; 2],
    /// The link of the pod whose share it counts against, or zero.
    pub pod: u32,
}

/// How one end's packets come into the node.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct IngressPath {
    pub tuple: Tuple,
    pub link: u32,
    pub macs: [u16; 6],
    pub queue: Queue,
}

/// One end's packets that wait in a CPU's backlog, behind the stand-ins of a catch-up.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Queue {
    /// The tag of the newest one, or zero if none waits.
    pub newest: u16,
    /// Numbers the packets.
    pub count: u16,
    pub cpu: u32,
    /// When the newest one joined, in the kernel's ticks.
    pub since: u32,
    /// The packets' hash, which they lack while they wait.
    pub hash: u32,
    /// What conntrack will know by the time that the newest one is back.
    pub snapshot: Snapshot,
}

/// A connection that the programs propose to the agent.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Candidate {
    /// As one of its ends sends it.
    pub tuple: Tuple,
    pub pod: u32,
    /// Zero if it is only used now and then.
    pub is_busy: u32,
}

/// The content of the packet with which the agent runs the program that catches up on a silent connection.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CatchUpRequest {
    pub slot: u32,
    /// Nonzero to also send all the connection's later segments through the stack.
    pub gives_up: u32,
}

const _: () = assert!(size_of::<ConnectionRecord>() == 304, "a new layout needs a map of a new name");
