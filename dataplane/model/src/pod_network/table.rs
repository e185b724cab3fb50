//! The part of a plan that goes into nftables.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::inputs::{MasqueradePorts, NetworkSettings, NodeState};
use super::network::{Hop, Network};
use super::peers::Peer;
use super::wireguard_plan::EncryptedDestinations;
use crate::Family;

/// What one family's table needs to drop forged packets and to masquerade. Every address here is of that family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableInputs {
    pub own_address: Option<IpAddr>,
    pub own_range: Option<IpNet>,
    /// The address of each Node, and this one's private address if it is behind NAT.
    pub nodes: BTreeSet<IpNet>,
    /// The pod ranges that this node reaches through the tunnel.
    pub tunnelled: BTreeSet<IpNet>,
    /// The pod ranges of the whole cluster.
    pub pods: BTreeSet<IpNet>,
    /// Other destinations that see pods' own addresses.
    pub excluded: Vec<IpNet>,
    /// The node has [routes](Network::node_routes) for the packets that the table marks.
    pub has_node_routes: bool,
    /// As in [`Plan`](super::Plan).
    pub narrow_path: Option<u32>,
    /// `None` unless some pod range has several next hops.
    pub multipath_source: Option<MultipathSource>,
    pub tunnel_port: u16,
    pub masquerade_ports: MasqueradePorts,
    /// `None` unless this node encrypts.
    pub encrypted: Option<EncryptionInputs>,
}

/// The connections to other nodes' pods that have the `mark` for masquerading get this address instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MultipathSource {
    pub mark: u32,
    pub address: IpAddr,
}

/// The part of [`EncryptedDestinations`] that is of one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncryptionInputs {
    pub ranges: BTreeSet<IpNet>,
    pub nodes: BTreeSet<IpNet>,
    pub port: u16,
    /// This Node's address and the one that the node has in its place, if it is behind NAT.
    pub nat: Option<(IpAddr, IpAddr)>,
}

/// The inputs before and after a change of one Node, without those of all other Nodes.
#[derive(Clone, Debug)]
pub struct TableChange {
    pub old: TableInputs,
    pub new: TableInputs,
}

impl TableInputs {
    pub fn apply(&mut self, TableChange { old, new }: &TableChange) {
        let replace = |whole: &mut BTreeSet<IpNet>, old: &BTreeSet<IpNet>, new: &BTreeSet<IpNet>| {
            for range in old {
                whole.remove(range);
            }
            whole.extend(new);
        };
        replace(&mut self.nodes, &old.nodes, &new.nodes);
        replace(&mut self.tunnelled, &old.tunnelled, &new.tunnelled);
        replace(&mut self.pods, &old.pods, &new.pods);
        if let (Some(whole), Some(old), Some(new)) = (&mut self.encrypted, &old.encrypted, &new.encrypted) {
            replace(&mut whole.ranges, &old.ranges, &new.ranges);
            replace(&mut whole.nodes, &old.nodes, &new.nodes);
        }
    }

    /// Whether a connection leaves the pod network, or enters a tunnel from outside this node's range.
    pub fn masquerades(&self, client: IpAddr, server: IpAddr) -> bool {
        let Some(own) = self.own_range else { return false };
        let has_server = |ranges: &BTreeSet<IpNet>| ranges.iter().any(|range| range.contains(&server));
        match own.contains(&client) {
            true => ![own].iter().chain(&self.pods).chain(&self.excluded).any(|range| range.contains(&server)),
            false => {
                has_server(&self.tunnelled) || self.encrypted.iter().any(|encrypted| has_server(&encrypted.ranges))
            }
        }
    }
}

pub(super) fn table_inputs(
    family: Family,
    settings: &NetworkSettings,
    NodeState { own, uplinks, .. }: NodeState,
    nodes: &BTreeMap<String, Peer>,
    network: &Network,
    encrypted: &EncryptedDestinations,
) -> Option<TableInputs> {
    let own_address = own.address(family);
    let own_range = family.ranges(&own.pod_ranges).pop();
    let in_family = |range: &IpNet| family.has(range.addr());
    let tunnelled = network.routes.iter().filter(|(_, hop)| matches!(hop, Hop::Tunnel { .. }));
    let pods = nodes.values().flat_map(|peer| &peer.pod_ranges).chain(&settings.cluster_ranges);
    let addresses = nodes.values().filter_map(|peer| peer.address(family)).chain(uplinks.private_address(family));
    (own_address.is_some() || own_range.is_some()).then(|| TableInputs {
        own_address,
        own_range,
        nodes: addresses.map(IpNet::from).collect(),
        tunnelled: tunnelled.map(|(&range, _)| range).filter(in_family).collect(),
        pods: pods.copied().filter(in_family).collect(),
        excluded: family.ranges(&settings.excluded),
        has_node_routes: network.node_route_sources.iter().any(in_family),
        narrow_path: None,
        multipath_source: uplinks
            .private_address(family)
            .or(own_address)
            .filter(|_| network.has_multipath())
            .map(|address| MultipathSource { mark: settings.masquerade_mark, address }),
        tunnel_port: settings.tunnel_port,
        masquerade_ports: settings.masquerade_ports,
        encrypted: network.wireguard.as_ref().map(|device| EncryptionInputs {
            ranges: encrypted.ranges.keys().copied().filter(in_family).collect(),
            nodes: encrypted.addresses.keys().copied().map(IpNet::from).filter(in_family).collect(),
            port: device.port,
            nat: own_address.zip(uplinks.private_address(family)),
        }),
    })
}
