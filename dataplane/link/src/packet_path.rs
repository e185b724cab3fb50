//! What the features agree on about a packet's way through the node: which families are on, which marks and zones
//! are taken, and the order of their chains. docs/architecture.md shows the same order as a table.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

pub use nodeweir_ebpf_common::backstop::egress_mark;
use nodeweir_model::Family;

/// The families that the plugin and every feature serve: those that the kernel has.
///
/// We ignore `disable_ipv6`. It can differ from link to link and change at any time, so obeying it could leave a pod
/// with an address that no table filters.
pub fn families() -> impl Iterator<Item = Family> {
    Family::ALL.into_iter().filter(|&family| has_family(family))
}

pub fn has_family(family: Family) -> bool {
    family == Family::V4 || Path::new("/proc/sys/net/ipv6/conf/all").exists()
}

/// The default bit of the packet mark that sends a query to the DNS cache.
pub const DNS_MARK_BIT: u8 = 13;
/// The default bit of the packet mark that asks for masquerading, as in kube-proxy.
pub const MASQUERADE_MARK_BIT: u8 = 14;

/// The values of the mark that route a packet for another Node's own address into a tunnel.
///
/// They are matched as a field, since VPNs give their own packets whole marks that have any single bit. wg-quick's is
/// 51820, or 0xca6c.
pub mod tunnel_mark {
    pub const FIELD: u32 = 0xe00;
    pub const VXLAN: u32 = 0x400;
    /// In a connection's mark, it says that the connection came in that way.
    pub const WIREGUARD: u32 = 0x800;
    /// For a packet that has come out of WireGuard, and goes back into it.
    pub const WIREGUARD_AGAIN: u32 = 0xe00;
}

/// The marks that keep a floating address's replies on the link of their request.
pub mod link_mark {
    pub const FIELD: u32 = super::tunnel_mark::FIELD | 0xff;

    /// A value of the tunnels' field that no tunnel has, and the link's number.
    pub fn of_reply(number: u8) -> u32 {
        0x600 | u32::from(number)
    }

    /// Another such value, since VPNs copy a connection's mark to the packets of both directions.
    pub fn of_connection(number: u8) -> u32 {
        0x200 | u32::from(number)
    }
}

/// The chains of the floating addresses, and of those that are announced over BGP.
pub mod floating {
    /// A NAT chain on the prerouting hook. It translates nothing, and so must come before all that do.
    pub const ARRIVAL: i32 = -130;
    /// On the prerouting and output hooks, after conntrack. The tunnels' steering overrules it.
    pub const REPLIES: i32 = -140;
    /// A NAT chain on the output hook, after all that may translate the address.
    pub const OUTPUT_GUARD: i32 = super::dnat::SERVICE_GUARD + 1;
    /// On the input and forward hooks.
    pub const FILTER: i32 = -15;
}

/// The egress addresses' filter chains.
pub mod egress {
    /// On the output hook, before conntrack.
    pub const UNTRACKED: i32 = -320;
    /// On the prerouting and output hooks, after all NAT chains. The tunnels' steering finds its field free again.
    pub const VERDICTS: i32 = super::NODE_STEERING - 1;
    /// On the postrouting hook, after all NAT chains.
    pub const DEPARTURE: i32 = 115;
}

/// The default conntrack zone of queries to the DNS cache. All other traffic is in zone 0.
pub const DNS_ZONE: u16 = 53;

/// The conntrack zone of UDP queries to the DNS forwarder.
pub fn forwarder_zone(dns_zone: u16) -> u16 {
    dns_zone % u16::MAX + 1
}

pub const FORWARDER_PORT: u16 = 28279;

/// Where the DNS forwarder listens. The address is on the loopback link.
pub fn forwarder(family: Family) -> SocketAddr {
    match family {
        Family::V4 => (Ipv4Addr::new(169, 254, 119, 53), FORWARDER_PORT).into(),
        Family::V6 => (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0xa9fe, 0x7735), FORWARDER_PORT).into(),
    }
}

/// The whole mark of a packet that the fast path may learn from. It lasts from the end of netfilter to the link's
/// egress.
pub const FAST_PATH_MARK: u32 = 1 << 12;

/// The nflog groups to which tables send the packets that they stop. A group has one listener, and two agents can share
/// a node, so each table has its own.
pub mod log_group {
    pub const SERVICES: u16 = 28279;
    pub const POD_NETWORK: u16 = 28280;
    pub const POLICY: u16 = 28281;
    pub const DNS_ANSWERS: u16 = 28282;
    pub const EGRESS: u16 = 28283;
    /// No rule logs to these. An agent binds one for each feature that it runs.
    pub const CLAIMS: std::ops::Range<u16> = 28288..28416;

    /// For the policies of a claimed NIC, inside its pod.
    pub fn of_nic(link: u32) -> u16 {
        0x8000 | link as u16
    }
}

/// The priorities of our clsact filters. All filters at one priority must be of one kind, and other programs favour 1.
pub mod clsact {
    /// For programs that pass every packet on, or drop it.
    pub const OBSERVE: u16 = 119;
    /// Each of the backstops' eight programs has a priority, from this one on.
    pub const BACKSTOPS: u16 = 120;
    /// The redirects come after other programs' filters, since they would hide packets from them.
    pub const BANDWIDTH_LIMIT: u16 = 0xf000;
    /// After the limit too, so that a limited pod's packets never reach it.
    pub const FORWARD: u16 = 0xff00;
}

/// Filter chains on the prerouting and output hooks that run before conntrack, in their order.
pub mod before_conntrack {
    const RAW: i32 = -300;

    /// Policy releases what its backstop holds, before any other chain meets such a packet.
    pub const POLICY: i32 = RAW - 35;
    /// Early, so that a forged packet cannot disturb a connection.
    pub const SOURCE_CHECK: i32 = RAW - 30;
    /// Before the cache's chain, since the first zone that a packet gets stays.
    pub const DNS_FORWARDER: i32 = RAW - 15;
    /// Before the NOTRACK rules of node-local-dns.
    pub const DNS_TRACKING: i32 = RAW - 10;
    pub const LOOPBACK_GUARD: i32 = RAW;
}

/// The fast path's two filter chains.
pub mod fast_path {
    /// On the prerouting hook, right after conntrack.
    pub const STAND_INS: i32 = -199;
    /// On the postrouting hook, after all other chains, so that none meets the mark. Only conntrack's own hook follows.
    pub const MARK: i32 = i32::MAX - 1;
}

/// The filter chains on the prerouting and output hooks that see packets after conntrack, but still untranslated.
pub const INVALID_CHECK: i32 = -190;

/// NAT chains on the prerouting and output hooks, in their order. The first that translates a connection wins.
pub mod dnat {
    const DSTNAT: i32 = -100;

    /// Keeps tunnel packets between Nodes untranslated.
    pub const TUNNEL: i32 = DSTNAT - 20;
    pub const EGRESS_TUNNEL: i32 = DSTNAT - 18;
    pub const DNS_FORWARDER: i32 = DSTNAT - 15;
    pub const DNS_CACHE: i32 = DSTNAT - 10;
    /// Just before kube-proxy, so that its stale rules never win while we take over.
    pub const SERVICES: i32 = DSTNAT - 1;
    pub const HOST_PORTS: i32 = DSTNAT + 10;
    /// After other proxies, which may own a ClusterIP through `service-proxy-name`.
    pub const SERVICE_GUARD: i32 = DSTNAT + 100;
}

/// On the prerouting hook, after all NAT chains. It marks packets for VXLAN, and WireGuard's steering overrules it.
pub const NODE_STEERING: i32 = wireguard::STEERING - 1;
/// On the prerouting and postrouting hooks.
pub const SEGMENT_LIMIT: i32 = -150;

/// On the postrouting hook, after all NAT chains, so that an answer has the address that the pod has asked.
pub const DNS_ANSWERS: i32 = 125;

/// The chains of a node that encrypts.
pub mod wireguard {
    /// On the prerouting hook. Before the NAT chains, whose refusals must go back through WireGuard too.
    pub const ARRIVAL: i32 = -150;
    /// On the prerouting and output hooks, after all NAT chains.
    pub const STEERING: i32 = -90;
    /// On the postrouting hook. Before NAT, where a packet on the wrong link would end its masqueraded connection.
    pub const GUARD: i32 = 90;
    /// On the postrouting hook, after all NAT chains.
    pub const DEPARTURE: i32 = 120;
}

/// Filter chains on the input and forward hooks, in their order. Those that drop run before the usual firewalls, whose
/// counters then show only what we have passed.
pub mod filter {
    pub const TUNNEL_CHECK: i32 = -10;
    pub const POLICY_EGRESS: i32 = -5;
    pub const POLICY_INGRESS: i32 = -4;
    /// Sees only what the policies have allowed.
    pub const POLICY_AUDIT: i32 = -3;
}

/// NAT chains on the postrouting hook, in their order.
pub mod snat {
    const SRCNAT: i32 = 100;

    /// It only drops, and so must come before all that translate.
    pub const CONNTRACK_SHARE: i32 = SRCNAT - 30;
    pub const EGRESS: i32 = SRCNAT - 20;
    /// Early, since the others would give the forwarder's queries an address of the node.
    pub const DNS_FORWARDER: i32 = SRCNAT - 10;
    pub const WIREGUARD: i32 = SRCNAT - 5;
    pub const MULTIPATH: i32 = SRCNAT - 4;
    pub const SERVICES: i32 = SRCNAT;
    pub const HOST_PORTS: i32 = SRCNAT + 5;
    pub const POD_NETWORK: i32 = SRCNAT + 10;
}
