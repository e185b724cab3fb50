//! What a change is about. Each entry of the cache lists its topics, and ends when one of them changes.
//!
//! A topic is a hash, so a change can also end an entry that it does not concern.

use super::connection::mix;
use crate::Words;

/// An index into the map that holds each topic's last change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Topic(pub u16);

/// The lengths of the blocks into which IPv4 and IPv6 ranges are cut. A Node's pod range is usually one block.
pub const BLOCK_LENGTHS: [u8; 2] = [24, 64];

impl Topic {
    pub const COUNT: u32 = 1 << u16::BITS;
    /// Every entry has this one, without listing it.
    pub const EVERYTHING: Self = Self(0);

    #[inline(always)]
    fn of(kind: u32, [a, b, c, d]: Words) -> Self {
        let absorb = |hash: u32, word: u32| mix(hash.rotate_left(15) ^ word);
        let hash = absorb(absorb(absorb(absorb(mix(kind), a), b), c), d);
        Self(((absorb(hash, 0) >> u16::BITS) as u16).max(1))
    }

    #[inline(always)]
    pub fn address(address: Words) -> Self {
        Self::of(1, address)
    }

    #[inline(always)]
    pub fn ipv4_block([address, ..]: Words) -> Self {
        Self::of(2, [address & (u32::MAX << 8).to_be(), 0, 0, 0])
    }

    #[inline(always)]
    pub fn ipv6_block([high, low, ..]: Words) -> Self {
        Self::of(3, [high, low, 0, 0])
    }

    #[inline(always)]
    pub fn link(index: u32) -> Self {
        Self::of(4, [index, 0, 0, 0])
    }

    #[inline(always)]
    pub fn neighbour(link: u32, [a, b, c]: [u16; 3]) -> Self {
        Self::of(5, [link, a.into(), b.into(), c.into()])
    }

    /// Takes the topics of the source and of the destination.
    #[inline(always)]
    pub fn flow(source: Self, destination: Self, ports: u32) -> Self {
        Self::of(6, [source.0.into(), destination.0.into(), ports, 0])
    }
}
