//! What the cache knows of the Nodes at the other end of a tunnel. It serves all packets, of cached flows or not.

use super::term::Term;
use crate::Words;

/// In each direction.
pub const MAX_PEERS: u32 = 1 << 13;

/// All that the tunnel's device goes by when it makes an outer header, apart from the packet's hash and length.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Recipient {
    pub tunnel: u32,
    /// The inner frame's destination.
    pub mac: [u16; 3],
    /// The inner packet's DSCP and ECN.
    pub class: u16,
}

/// The outer headers of the packets for a [`Recipient`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Outer {
    pub term: Term,
    /// The uplink.
    pub link: u32,
    /// The size of the largest inner packet that has left whole.
    pub largest: u32,
    pub macs: [u16; 6],
    pub source: Words,
    pub destination: Words,
    /// The parts of the IP header that are the same in every packet, apart from the addresses and `hops`.
    pub fixed_bits: u32,
    /// What the fields that never change add to the UDP checksum.
    pub fixed_sum: u32,
    pub hops: u32,
}

/// How a Node's datagrams arrive.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Origin {
    pub source: Words,
    pub destination: Words,
    /// The uplink.
    pub link: u32,
    /// The tunnel that takes them, which also tells the family.
    pub tunnel: u32,
}

const _: () = assert!(size_of::<Outer>() == 104 && size_of::<Recipient>() == 12, "padding is not allowed");
