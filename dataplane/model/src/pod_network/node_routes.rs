//! Decides to which Nodes' own addresses pods send through the tunnel.
//!
//! Such a Node expects our pods' packets there, and reverse-path filtering drops those that come another way.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::inputs::{NetworkSettings, NodeState};
use super::network::{Hop, Network};
use super::peers::Peer;
use crate::Family;

/// Pods' own addresses get to a Node that is excluded from masquerading. They also answer the connections that a Node
/// has opened before its pods moved behind the tunnel, which may last for as long as that path does.
pub(super) fn add(
    network: &mut Network,
    settings: &NetworkSettings,
    NodeState { own, present, .. }: NodeState,
    nodes: &BTreeMap<String, Peer>,
) {
    for (peer, range) in nodes.values().flat_map(|peer| peer.pod_ranges.iter().map(move |range| (peer, range))) {
        let family = Family::of(range.addr());
        let Some(hop @ Hop::Tunnel { .. }) = network.routes.get(range) else { continue };
        let Some(node) = peer.address(family).map(IpNet::from) else { continue };
        let was_direct =
            present.routes.get(range).is_some_and(Hop::is_direct) || present.node_routes.contains_key(&node);
        if was_direct || settings.excluded.iter().any(|it| it.contains(&node)) {
            network.node_routes.insert(node, hop.clone());
            network.node_route_sources.extend(family.ranges(&own.pod_ranges));
        }
    }
}
