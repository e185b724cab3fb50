//! Pings other Nodes along the pods' path.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_link::{Netlink, Pinger};
use nodeweir_model::Family;
use nodeweir_model::pod_network::reachability::{Reachability, Way, survey};
use nodeweir_model::pod_network::{Hop, Plan};

use crate::runtime::threads::lock;
use crate::sources::nodes::NamedNode;

/// A Node, with the way to each of its pod ranges.
pub struct Candidate {
    pub node: NamedNode,
    ways: Vec<Way>,
}

pub struct Probed {
    pub node: NamedNode,
    pub way: Way,
    pub condition: Reachability,
}

/// The other Nodes to whose pods there is a route, in random order. `nodes` has the oldest first.
pub fn candidates(own_name: &str, plan: &Plan, nodes: &[NamedNode]) -> Result<Vec<Candidate>> {
    let owners: BTreeMap<_, _> =
        nodes.iter().flat_map(|node| node.object.peer.pod_ranges.iter().map(|&range| (range, &node.name))).collect();
    let own = Netlink::open()?.ips()?;
    let candidate = |node: &NamedNode| {
        let ranges = node.object.peer.pod_ranges.iter().filter(|range| *owners[range] == node.name);
        let ways = Vec::from_iter(ranges.filter_map(|&range| way(plan, &own, node, range)));
        (!ways.is_empty()).then(|| Candidate { node: node.clone(), ways })
    };
    let mut candidates = Vec::from_iter(nodes.iter().filter(|node| node.name != own_name).filter_map(candidate));
    fastrand::shuffle(&mut candidates);
    Ok(candidates)
}

/// This takes up to seven seconds, after any other probe has ended.
pub fn probe(sample: Vec<Candidate>, pod_mtu: u32) -> Result<Vec<Probed>> {
    // Two probes would share the other Node's allowance of ICMP errors.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let each = |Candidate { node, ways }| ways.into_iter().map(move |way| (node.clone(), way));
    let (nodes, ways): (Vec<_>, Vec<_>) = sample.into_iter().flat_map(each).unzip();
    let conditions = survey(&ways, pod_mtu, &mut Pinger::default())?;
    Ok(nodes
        .into_iter()
        .zip(ways)
        .zip(conditions)
        .map(|((node, way), condition)| Probed { node, way, condition })
        .collect())
}

fn way(plan: &Plan, own: &[IpAddr], node: &NamedNode, range: IpNet) -> Option<Way> {
    let family = Family::of(range.addr());
    let hop = plan.network.routes.get(&range)?;
    let gateway = |range| Pool::try_from(range).ok().map(Pool::gateway);
    let underlay = match *hop {
        Hop::Plain(_) | Hop::Multipath(_) => family,
        Hop::Tunnel { underlay, .. } => underlay,
        // The check `encryption` reports a Node that is no peer of the link.
        Hop::WireGuard => Family::of(wireguard_endpoint(plan, node)?.ip()),
    };
    Some(Way {
        source: plan.table_inputs[family].as_ref()?.own_range.and_then(gateway).filter(|ip| own.contains(ip)),
        range,
        gateway: gateway(range)?,
        node: *node.object.addresses.iter().find(|&&ip| underlay.has(ip))?,
        node_addresses: node.object.addresses.clone(),
        is_tunnel: matches!(hop, Hop::Tunnel { .. } | Hop::WireGuard),
    })
}

pub fn wireguard_endpoint(plan: &Plan, node: &NamedNode) -> Option<SocketAddr> {
    plan.pairs.get(&node.name).filter(|pair| pair.is_encrypted)?.contact.as_ref().ok().map(|&(_, endpoint)| endpoint)
}
