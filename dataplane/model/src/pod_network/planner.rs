//! Decides the routes, the tunnels and the table's rules from the Nodes and the node's uplinks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::encryption::{self, Pair};
use super::inputs::{NetworkSettings, NodeState};
use super::network::{Hop, Network, Tunnel};
use super::overlaps::Overlaps;
use super::peers::{Encryption, Peer, PeerPath, Underlay, Unreachable, choose_paths};
use super::settings::SharedSettings;
use super::table::{TableInputs, table_inputs};
use super::uplinks::{NodeRoute, Uplinks};
use super::wireguard::{Device, PublicKey};
use super::wireguard_plan::{self, EncryptedDestinations};
use super::{node_routes, tunnel};
use crate::links::{Neighbour, NextHop, Target, Vxlan};
use crate::{Family, PerFamily};

/// Why a pod range of another Node gets no route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    NoCommonFamily {
        node: String,
    },
    Taken {
        node: String,
        by: String,
    },
    /// The route would cut this node off from that address.
    HoldsNodeAddress(IpAddr),
    /// Its Node's address is taken for a pod's.
    NodeInPodRange(IpAddr),
    NoRouteToNode(IpAddr),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCommonFamily { node } => {
                write!(f, "we share no address family with Node {node} that could carry it")
            }
            Self::Taken { node, by } => write!(f, "Node {node} has it, but it belongs to Node {by}"),
            Self::HoldsNodeAddress(address) => write!(f, "it holds node address {address}"),
            Self::NodeInPodRange(address) => write!(f, "its node's address {address} lies in a pod range"),
            Self::NoRouteToNode(address) => write!(f, "there is no way to its node at {address}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub network: Network,
    /// `None` where the node has neither an address nor pods, and so nothing to guard.
    pub table_inputs: PerFamily<Option<TableInputs>>,
    pub pod_mtu: u32,
    /// What fits into the uplink beside a tunnel's headers, if that is too little for IPv6. The tunnel takes larger
    /// packets all the same, and the node fragments them.
    pub narrow_path: Option<u32>,
    pub problems: Vec<(IpNet, Problem)>,
    /// What other Nodes must find in this one's [`Peer::on_link`].
    pub on_link: Vec<IpNet>,
    pub settings: SharedSettings,
    /// By the other Node's name. Empty unless this node encrypts.
    pub pairs: BTreeMap<String, Pair>,
    pub encrypted: EncryptedDestinations,
    /// The destinations that this plan moves to another kind of link.
    pub switching: Vec<IpNet>,
    /// A key that this node must give up.
    pub taken_key: Option<PublicKey>,
}

pub fn plan(settings: &NetworkSettings, state: NodeState, nodes: &BTreeMap<String, Peer>) -> Plan {
    let NodeState { own, gateways, uplinks, present } = state;
    let name = &settings.node_name;
    let wireguard_port = match settings.encryption {
        Encryption::WireGuard { port } => Some(port),
        // The others encrypt until they see that we have stopped, so we go on until we see that too.
        Encryption::None => {
            present.wireguard.as_ref().filter(|_| own.encryption_state.encrypts()).map(|device| device.port)
        }
    };
    let is_unencrypted = |peer: &Peer| {
        let is_clear =
            |range| present.routes.get(range).map_or(uplinks.flannel.contains_key(range), |it| it.is_clear());
        peer.pod_ranges.iter().any(is_clear)
    };
    let mut pairs = wireguard_port.map(|_| encryption::pair_up(name, own, nodes, is_unencrypted)).unwrap_or_default();
    let is_encrypted = |name: &str| pairs.get(name).is_some_and(|pair| pair.is_encrypted);
    let mut chosen = choose_paths(name, nodes, settings.underlay, |node| uplinks.is_on_link(node), is_encrypted);
    // A Node that has published nothing, and to which flannel has a route, has not moved to nodeweir yet.
    let unmoved = nodes.values().filter(|peer| peer.on_link.is_none()).flat_map(|peer| &peer.pod_ranges);
    let of_flannel: BTreeMap<_, _> = unmoved.filter_map(|range| uplinks.flannel.get_key_value(range)).collect();
    chosen.paths.retain(|range, path| matches!(path, PeerPath::Encrypted { .. }) || !of_flannel.contains_key(range));

    let tunnels = PerFamily::from_fn(|family| {
        let used = chosen.paths.values().any(|path| matches!(path, PeerPath::Tunnel { node } if family.has(*node)));
        // With `--underlay=vxlan`, create the tunnel before any peer joins, so that early pods get the right MTU.
        let forced = settings.underlay == Underlay::Vxlan
            && wireguard_port.is_none()
            && (family == Family::V4 || own.address(Family::V4).is_none());
        let address = own.address(family).filter(|_| used || forced)?;
        let local = uplinks.private_address(family).unwrap_or(address);
        Some(Tunnel {
            vxlan: Vxlan { id: tunnel::NETWORK_ID, port: settings.tunnel_port, local: Some(local) },
            mac: tunnel::mac(address),
            mtu: uplinks.mtu.saturating_sub(tunnel::overhead(family)),
            up: true,
            // The node's own traffic uses these as its source in the tunnel, so that replies take the tunnel too.
            addresses: gateways.iter().copied().collect(),
            neighbours: BTreeSet::new(),
        })
    });
    // Without these routes, packets for a pod that is gone would leave by the default route.
    let routes = own.pod_ranges.iter().map(|&range| (range, Hop::Plain(Target::Unreachable))).collect();
    let mut network = Network { routes, tunnels, ..Network::default() };

    let problem = |(node, range, reason)| match reason {
        Unreachable::NoAddress => (range, Problem::NoCommonFamily { node }),
        Unreachable::Taken { by } => (range, Problem::Taken { node, by }),
    };
    let mut problems: Vec<_> = chosen.unreachable.into_iter().map(problem).collect();
    let mut encrypted =
        EncryptedDestinations { ranges: BTreeMap::new(), addresses: wireguard_plan::addresses(own, nodes, &pairs) };
    let overlaps = Overlaps::find(own, nodes, &chosen.owners, present);
    for (range, path) in chosen.paths {
        let hop = match (overlaps.refused.get(&range), &path) {
            (Some(&address), _) => Err(Problem::HoldsNodeAddress(address)),
            (_, PeerPath::Direct { node } | PeerPath::Tunnel { node }) if overlaps.of_pods.contains(node) => {
                Err(Problem::NodeInPodRange(*node))
            }
            _ => hop(&mut network, &mut encrypted, range, path, uplinks),
        };
        match hop {
            Ok(hop) => _ = network.routes.insert(range, hop),
            Err(problem) => problems.push((range, problem)),
        }
    }
    node_routes::add(&mut network, settings, state, nodes);
    if let Some(port) = wireguard_port {
        wireguard_plan::reject_looping_endpoints(&mut pairs, &encrypted);
        let peers = wireguard_plan::peers(own, nodes, &pairs, &encrypted);
        let mtu = wireguard_plan::mtu(own, &peers, uplinks.mtu);
        let addresses = gateways.iter().copied().collect();
        // A deleted Node's pods may still run, and the cluster's ranges hold those of Nodes that we have yet to see.
        let of_cluster = || settings.cluster_ranges.iter().chain(&settings.guarded_ranges);
        let addresses_of_nodes = nodes.values().flat_map(|peer| &peer.addresses).copied();
        let of_nodes: BTreeSet<_> = addresses_of_nodes.filter(|ip| !overlaps.of_pods.contains(ip)).collect();
        let node_within = |range: &IpNet| of_nodes.range(range.network()..=range.broadcast()).next();
        // Otherwise a Node could lift the whole cluster's guard by claiming an address in it.
        let keeps_guard = |range: &IpNet| {
            of_cluster().any(|it| it == range)
                && present.guards.contains_key(range)
                && !own.addresses.iter().any(|ip| range.contains(ip))
        };
        let spare = present.guards.keys().chain(of_cluster()).filter(|it| node_within(it).is_none() || keeps_guard(it));
        let device = Device { has_key: true, port, mtu, up: true, addresses, peers };
        wireguard_plan::add(&mut network, own, device, &encrypted, spare.copied());
    }

    // A link with a lower MTU loses IPv6.
    let least_mtu = if Family::V6.ranges(&own.pod_ranges).is_empty() { 0 } else { Family::V6.least_mtu() };
    let narrow_path = network.widen_tunnels(least_mtu);
    let tunnel_mtus =
        network.tunnels.iter().flatten().map(|it| it.mtu).chain(network.wireguard.iter().map(|it| it.mtu));
    let narrowest_tunnel = tunnel_mtus.chain(of_flannel.into_values().copied()).min();
    let pod_mtu = settings.pod_mtu.or(narrowest_tunnel).unwrap_or(uplinks.mtu).max(least_mtu);
    let mut table_inputs =
        PerFamily::from_fn(|family| table_inputs(family, settings, state, nodes, &network, &encrypted));
    for family in Family::ALL {
        if let Some(inputs) = &mut table_inputs[family] {
            inputs.nodes.retain(|node| !overlaps.of_pods.contains(&node.addr()));
            inputs.narrow_path = narrow_path;
        }
    }
    Plan {
        table_inputs,
        settings: SharedSettings::new(settings.underlay, settings.tunnel_port, pod_mtu, settings.encryption),
        switching: switching(present, &network, nodes),
        taken_key: encryption::taken_key(name, own, nodes),
        pod_mtu,
        narrow_path,
        network,
        problems,
        pairs,
        encrypted,
        // With no prefixes, Nodes that are still on `auto` take the tunnel too.
        on_link: if settings.underlay == Underlay::Vxlan { Vec::new() } else { uplinks.on_link_prefixes() },
    }
}

/// The pod ranges and addresses of the Nodes whose routes move into a tunnel, out of it, or into another.
fn switching(present: &Network, wanted: &Network, nodes: &BTreeMap<String, Peer>) -> Vec<IpNet> {
    let switches = |range: &IpNet| match (present.routes.get(range), wanted.routes.get(range)) {
        (Some(Hop::Tunnel { underlay, .. }), Some(new)) => !new.uses_tunnel(*underlay),
        (Some(Hop::WireGuard), Some(new)) => new.is_clear(),
        (Some(old), Some(new)) => old.is_direct() && !new.is_direct(),
        _ => false,
    };
    let peers = nodes.values().filter(|peer| peer.pod_ranges.iter().any(switches));
    peers.flat_map(|peer| peer.addresses.iter().map(|&ip| ip.into()).chain(peer.pod_ranges.iter().copied())).collect()
}

/// Also tells the path's tunnel of the range.
fn hop(
    network: &mut Network,
    encrypted: &mut EncryptedDestinations,
    range: IpNet,
    path: PeerPath,
    uplinks: &Uplinks,
) -> Result<Hop, Problem> {
    Ok(match path {
        PeerPath::Encrypted { name } => {
            encrypted.ranges.insert(range, name);
            Hop::WireGuard
        }
        PeerPath::Tunnel { node } => {
            let underlay = Family::of(node);
            let gateway = tunnel::gateway(range, node);
            let mac = tunnel::mac(node);
            let tunnel = network.tunnels[underlay].as_mut().ok_or(Problem::NoRouteToNode(node))?;
            tunnel.neighbours.extend([Neighbour::Gateway { ip: gateway, mac }, Neighbour::Remote { ip: node, mac }]);
            Hop::Tunnel { underlay, gateway }
        }
        PeerPath::Direct { node } => match uplinks.routes.get(&node) {
            Some(NodeRoute { next_hops: Some(hops), .. }) => {
                let with_gateway = |hop: &NextHop| NextHop { gateway: hop.gateway.or(Some(node)), ..*hop };
                let mut hops = Vec::from_iter(hops.iter().map(with_gateway));
                hops.sort();
                Hop::Multipath(hops.into())
            }
            Some(&NodeRoute { target: Target::Link(link), .. }) => Hop::Plain(Target::Gateway { address: node, link }),
            // Direct routes were forced, so the routers in between are trusted to know the range.
            Some(&NodeRoute { target: router @ Target::Gateway { .. }, .. }) => Hop::Plain(router),
            _ => return Err(Problem::NoRouteToNode(node)),
        },
    })
}
