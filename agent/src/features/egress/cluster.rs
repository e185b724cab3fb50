//! The objects and the Nodes, in the form that the rest of the feature needs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use nodeweir_model::egress::{EgressAddress, Inside, Ranking, tunnel};

use crate::sources::nodes::NamedNode;

/// A Node, as one end of the tunnel.
#[derive(Clone)]
pub struct End {
    pub node: String,
    pub pod_ranges: Vec<IpNet>,
}

#[derive(Default)]
pub struct Cluster {
    pub ranking: Ranking,
    pub inside: Arc<Inside>,
    pub ends: BTreeMap<IpAddr, End>,
    /// The ends of the other Nodes.
    pub peers: Arc<BTreeSet<IpAddr>>,
    /// By the Nodes' names.
    addresses: BTreeMap<String, IpAddr>,
}

impl Cluster {
    /// `nodes` come oldest first.
    pub fn new(
        objects: impl Iterator<Item = EgressAddress>,
        nodes: &[NamedNode],
        own_name: &str,
        cluster_ranges: &[IpNet],
        api_server: Vec<IpAddr>,
    ) -> Self {
        let end = |NamedNode { name, object }: &NamedNode| {
            let pod_ranges = object.peer.pod_ranges.clone();
            Some((tunnel::end(&pod_ranges)?, End { node: name.clone(), pod_ranges }))
        };
        let ends = BTreeMap::from_iter(nodes.iter().filter_map(end));
        let pod_ranges = nodes.iter().flat_map(|node| &node.object.peer.pod_ranges).chain(cluster_ranges).copied();
        let node_addresses = nodes.iter().flat_map(|node| node.object.addresses.iter().copied()).collect();
        Self {
            ranking: Ranking::new(objects, nodes.iter().map(|node| (node.name.as_str(), &node.object.peer))),
            inside: Inside::new(pod_ranges, node_addresses, api_server).into(),
            peers: Arc::new(ends.iter().filter(|(_, end)| end.node != own_name).map(|(&ip, _)| ip).collect()),
            addresses: ends.iter().map(|(&ip, end)| (end.node.clone(), ip)).collect(),
            ends,
        }
    }

    pub fn end_of(&self, node: &str) -> Option<IpAddr> {
        self.addresses.get(node).copied()
    }

    pub fn name_of(&self, end: IpAddr) -> Option<&str> {
        self.ends.get(&end).map(|end| end.node.as_str())
    }

    /// Each usable address, with its object.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, &EgressAddress)> {
        self.ranking.objects().iter().flat_map(|object| object.usable_addresses().map(move |it| (it, object)))
    }
}
