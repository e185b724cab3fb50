//! What the backstops and the tables tell each other. They use the packet's priority, which no pod can set and no
//! route depends on.

use crate::Words;

/// A held packet goes nowhere, until a table releases it on the prerouting hook. It passes for a multicast frame, which
/// the kernel does not forward, and its destination starts with a byte that none of the node's addresses has.
pub mod held {
    /// The priority of a packet that waits for the pod network's table.
    pub const FOR_SOURCE_CHECK: u32 = 0x6e77_0100;
    /// The priority of a packet that waits for the policy table.
    pub const FOR_POLICY: u32 = 0x6e77_0200;
    /// This part of the priority has the bits that were flipped in that byte.
    pub const FLIPPED: u32 = 0xff;
    /// Both are in reserved ranges.
    pub const IPV4_FIRST_BYTE: u8 = 254;
    pub const IPV6_FIRST_BYTE: u8 = 1;
}

/// A table stamps the packets that it has seen.
pub mod stamp {
    /// The priority of a tunnel packet from a Node, and so of the packet inside it.
    pub const TUNNEL: u32 = 0x6e77_0400;
    /// The same for the egress addresses' tunnel.
    pub const EGRESS_TUNNEL: u32 = 0x6e77_0800;
    /// What the table makes of that, so that its standby copy passes the packet too. Queues treat it as they do 0.
    pub const EGRESS_TUNNEL_SEEN: u32 = 9;
    /// The priority of a packet that has its pod's own source, which spares the table a route lookup. The table takes
    /// it off, and without the table queues treat it as they do 0.
    pub const OWN_SOURCE: u32 = 8;
    /// The gates add these bits. The kernel's own priorities are below them, and its queues ignore them.
    pub const EGRESS: u32 = 0x10;
    pub const INGRESS: u32 = 0x20;
    /// A priority from here on is another program's. The gates leave it alone, and the backstop lets it pass.
    pub const FOREIGN: u32 = 0x40;
}

/// The egress addresses' values of the packet mark, which unlike a priority can decide a route.
pub mod egress_mark {
    /// Each has this value of the tunnels' field, which no tunnel has, and a number.
    pub const KIND: u32 = 0xc00;
    pub const KIND_FIELD: u32 = 0xe00;
    pub const FIELD: u32 = KIND_FIELD | 0xff;
    /// The table has yet to see the packet. No route leads on from this mark.
    pub const UNJUDGED: u32 = KIND;
    /// An answer that a gateway sends to another node's pod. A connection has this mark if it has come from one.
    pub const ANSWER: u32 = KIND | 0xff;

    pub const fn of_lane(number: u8) -> u32 {
        KIND | number as u32
    }
}

/// The fast path's tags, which stay with a packet that it makes arrive on a link.
pub mod tag {
    /// It has taken the packet out of a datagram that the table would have [stamped](super::stamp::TUNNEL).
    pub const UNWRAPPED: u32 = 0x8000;
}

/// Which of a link's packets need the policy table. For IPv6 these are shifted left by [`IPV6`](needs::IPV6).
pub mod needs {
    pub const EGRESS: u32 = 1;
    pub const INGRESS: u32 = 2;
    pub const TO_NODE: u32 = 4;
    /// On a bridge's ports: a packet that passes from one to another needs the egress stamp.
    pub const BETWEEN_PORTS: u32 = 8;
    pub const IPV6: u32 = 8;
}

/// The most links in a map.
pub const MAX_LINKS: u32 = 16_384;
/// The most ranges in a map.
pub const MAX_RANGES: u32 = 65_536;
/// The value of a range that a map lets through. Every other range has the value 0.
pub const OPEN: u8 = 1;

/// A pod's addresses, in network order. One that it lacks is zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct PodAddresses {
    pub ipv4: u32,
    pub ipv6: Words,
}

/// An address in a map of ranges. An IPv4 one is mapped into IPv6.
#[inline(always)]
pub const fn mapped(ipv4: u32) -> Words {
    [0, 0, 0xffff_u32.to_be(), ipv4]
}
