//! What the agent observes of the network between nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::Family;
use crate::links::{NextHops, Target};

/// For each Node address that has a route.
pub type NodeRoutes = BTreeMap<IpAddr, NodeRoute>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRoute {
    pub destination: IpNet,
    /// The first of the `next_hops`, if it has several.
    pub target: Target,
    pub next_hops: Option<NextHops>,
}

impl NodeRoute {
    pub fn new(destination: IpNet, target: Target) -> Self {
        Self { destination, target, next_hops: None }
    }

    pub(super) fn is_on_link(&self) -> bool {
        matches!(self.target, Target::Link(_)) && self.destination.prefix_len() > 0
    }
}

/// How the node reaches other Nodes through routes that are not ours.
#[derive(Clone, Debug, Default)]
pub struct Uplinks {
    pub mtu: u32,
    pub routes: NodeRoutes,
    /// The on-link prefixes that hold this Node's addresses.
    pub subnets: Vec<IpNet>,
    /// The addresses of this Node that the node itself lacks, as behind 1:1 NAT. Each comes with the uplink's own
    /// address of that family, if there is one.
    pub behind_nat: Vec<(IpAddr, Option<IpAddr>)>,
    /// The ranges that flannel routes through a link of its own, each with that link's MTU.
    pub flannel: BTreeMap<IpNet, u32>,
}

impl Uplinks {
    pub fn private_address(&self, family: Family) -> Option<IpAddr> {
        self.behind_nat.iter().find(|(public, _)| family.has(*public))?.1
    }

    pub fn is_on_link(&self, node: IpAddr) -> bool {
        self.routes.get(&node).is_some_and(NodeRoute::is_on_link)
    }

    /// Prefixes that hold exactly those other Nodes that are on-link. They are as wide as the routes, so that a Node
    /// that joins seldom changes them.
    pub fn on_link_prefixes(&self) -> Vec<IpNet> {
        let others = self.routes.iter().filter(|(_, route)| route.target != Target::Local);
        let (near, far): (Vec<_>, Vec<_>) =
            others.map(|(&node, route)| (node, route.destination)).partition(|&(node, _)| self.is_on_link(node));
        let prefixes = IpNet::aggregate(&near.iter().map(|it| it.1).chain(self.subnets.iter().copied()).collect());
        // A longer prefix, a lower metric or a routing rule can send part of a subnet to a gateway.
        let diverted = far.iter().filter(|(node, _)| prefixes.iter().any(|prefix| prefix.contains(node)));
        let hole = |&(node, route): &(IpAddr, IpNet)| {
            if near.iter().any(|(other, _)| route.contains(other)) { node.into() } else { route }
        };
        let holes: BTreeSet<_> = diverted.map(hole).collect();
        prefixes.iter().flat_map(|&prefix| subtract(prefix, &holes)).collect()
    }
}

fn subtract(prefix: IpNet, holes: &BTreeSet<IpNet>) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&prefix)) {
        Vec::new()
    } else if holes.iter().any(|hole| prefix.contains(hole)) {
        prefix.subnets(prefix.prefix_len() + 1).into_iter().flatten().flat_map(|half| subtract(half, holes)).collect()
    } else {
        vec![prefix]
    }
}
