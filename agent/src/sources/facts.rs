//! What features know of each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_model::bgp::Attributes;
use nodeweir_model::floating::Willingness;
use nodeweir_model::load_balancer::ServedAddresses;
use nodeweir_model::policy::Direction;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};

use super::api::policies::AuditAnnotation;
pub use super::fact::Fact;

/// Every publisher has given its fact a value before the first feature starts.
#[derive(Clone, Default)]
pub struct Facts {
    /// Ready once the node checks the source of every pod's packets.
    pub pod_network: Fact<PodNetwork>,
    /// Ready once the links have been read.
    pub links_to_pods: Fact<LinksToPods>,
    pub dns_cache: Fact<DnsCache>,
    pub service_proxy: Fact<ServiceProxy>,
    /// Ready once the kernel has the Services' rules. It gains an address after them, and loses an announced one first.
    pub served_addresses: Fact<Arc<ServedAddresses>>,
    /// Ready once it is complete.
    pub nominations: Fact<Arc<Nominations>>,
    /// Ready once it is complete.
    pub bgp_routes: Fact<Arc<BgpRoutes>>,
    /// The load balancer addresses that this node offers to a router.
    pub announced_addresses: Fact<Arc<BTreeSet<IpAddr>>>,
    /// Those of them that the Services' rules have last been about to stop serving. It is ready from the start.
    pub lost_addresses: Fact<Arc<BTreeSet<IpAddr>>>,
    /// Ready once it is complete.
    pub egress_offers: Fact<Arc<EgressOffers>>,
    /// The floating addresses that this node answers for. It is ready from the start, and `None` until that is known.
    pub answered_addresses: Fact<Option<Arc<BTreeSet<IpAddr>>>>,
    /// Whether a BGP session carries the family. It is ready from the start.
    pub reaches_router: Fact<PerFamily<bool>>,
    pub pod_isolation: Fact<PodIsolation>,
    pub policy_audit: Fact<AuditAnnotation>,
    pub cluster_denials: Fact<ClusterDenials>,
}

/// Each of this node's pods with each direction in which a cluster policy denies it something.
pub type ClusterDenials = Arc<BTreeSet<(Name, Direction)>>;

/// Our own CNI plugin attaches the node's pods, and every pod has an address from its Node's `podCIDRs`.
#[derive(Clone, Copy)]
pub struct PodNetwork {
    /// The UDP port of the tunnels to other Nodes.
    pub tunnel_port: u16,
    /// Reads from the kernel, so that it works without an agent too.
    pub routed_ranges: fn(Family) -> Result<RoutedRanges>,
}

impl PartialEq for PodNetwork {
    fn eq(&self, other: &Self) -> bool {
        self.tunnel_port == other.tunnel_port
    }
}

/// The pod ranges of one family that the node has routes for.
#[derive(Default)]
pub struct RoutedRanges {
    pub own: Option<IpNet>,
    /// Each with the index of its route's link.
    pub remote: Vec<(IpNet, u32)>,
}

/// The links on which the node reaches other Nodes' pods, by their indexes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinksToPods {
    /// Those that carry pods' packets in the clear, tunnels included.
    pub clear: BTreeSet<u32>,
    pub tunnels: PerFamily<Option<u32>>,
    /// The traffic on the clear links may move to an encrypted one at any moment.
    pub awaits_encryption: bool,
}

/// Pods' queries for the cluster DNS may go to a cache on the node. Its server listens whatever the agent does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DnsCache {
    pub addresses: PerFamily<Option<IpAddr>>,
    /// The packet mark that sends a query there.
    pub mark: u32,
}

/// This agent, and no other proxy, translates Services.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ServiceProxy;

/// Pods are judged by their addresses. So a pod must keep its address as its source, and must not start unjudged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PodIsolation;

/// The addresses that should float, and whether this node stands in their elections.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Nominations {
    /// The same on all nodes of the cluster.
    pub cluster: u32,
    pub addresses: BTreeMap<IpAddr, Nomination>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Nomination {
    pub services: BTreeSet<Name>,
    pub stance: Stance,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stance {
    Stands(Willingness),
    /// With the reason, in which "it" is this node.
    Abstains(&'static str),
}

impl Stance {
    pub fn willingness(self) -> Option<Willingness> {
        if let Self::Stands(willingness) = self { Some(willingness) } else { None }
    }
}

/// How the egress addresses reach this node. If a Service has one of them too, these win.
#[derive(Default, PartialEq, Eq)]
pub struct EgressOffers {
    pub nominations: Nominations,
    pub routes: BgpRoutes,
}

/// The addresses that routers should learn of.
pub type BgpRoutes = BTreeMap<IpAddr, BgpRoute>;

#[derive(Clone, PartialEq, Eq)]
pub struct BgpRoute {
    pub services: BTreeSet<Name>,
    /// Or why this node, which the text calls "it", does not announce the address.
    pub attributes: Result<Arc<Attributes>, &'static str>,
}
