//! `doctor`'s probes of the other nodes.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_link::{Netlink, Pinger};
use nodeweir_model::Family;
use nodeweir_model::pod_network::reachability::{Reachability, Way, survey};
use nodeweir_model::pod_network::{Hop, NetworkSettings, Plan};

use crate::declaration::examination::{Assessment, Grade, ok};
use crate::sources::nodes::{NamedNode, Nodes};

/// The most Nodes that one run probes.
const SAMPLE: usize = 32;
/// The most complaints that it spells out.
const SHOWN: usize = 6;

pub fn check(settings: &NetworkSettings, plan: &Plan, directory: &Nodes) -> Result<Assessment> {
    let nodes = directory.all();
    let owners: BTreeMap<_, _> =
        nodes.iter().flat_map(|node| node.object.peer.pod_ranges.iter().map(|&range| (range, &node.name))).collect();
    let own = Netlink::open()?.ips()?;
    let ways_to = |node: &NamedNode| {
        let ranges = node.object.peer.pod_ranges.iter().filter(|range| *owners[range] == node.name);
        Vec::from_iter(ranges.filter_map(|&range| way(plan, &own, node, range)))
    };
    let others = nodes.iter().filter(|node| node.name != settings.node_name);
    let mut sample: Vec<_> = others.map(|node| (node, ways_to(node))).filter(|(_, ways)| !ways.is_empty()).collect();
    let total = sample.len();
    // Nodes with other settings are the likeliest to fail, and those that are down tell the least.
    fastrand::shuffle(&mut sample);
    sample.sort_by_cached_key(|(node, _)| {
        (node.object.is_down, plan.settings.differences(&node.object.settings).is_empty())
    });
    sample.truncate(SAMPLE);
    sample.sort_by_key(|(node, _)| &node.name);

    let (probed, ways): (Vec<_>, Vec<_>) =
        sample.iter().flat_map(|(node, ways)| ways.iter().map(move |way| (*node, way.clone()))).unzip();
    let conditions = survey(&ways, plan.pod_mtu, &mut Pinger::default())?;
    let silent = probed.iter().zip(&conditions).filter(|(_, condition)| is_silent(**condition));
    let down = directory.down_among(silent.map(|(node, _)| node.name.as_str()));
    let mut complaints = Vec::new();
    for ((node, way), &condition) in probed.iter().zip(&ways).zip(&conditions) {
        if is_silent(condition) && down.contains(node.name.as_str()) {
            let detail = format!("Node {} does not answer, and is not Ready", node.name);
            complaints.push(Assessment { result: Grade::Warning, detail, fix: Some("repair or delete it".into()) });
        } else if let Some(complaint) = complaint(settings, plan, node, way, condition) {
            complaints.push(complaint);
        }
    }
    summary(complaints, sample.len(), total).map_or_else(|| all_is_well(plan, &conditions, sample.len(), total), Ok)
}

fn is_silent(condition: Reachability) -> bool {
    matches!(condition, Reachability::PodsAreSilent | Reachability::AllIsSilent)
}

fn way(plan: &Plan, own: &[IpAddr], node: &NamedNode, range: IpNet) -> Option<Way> {
    let family = Family::of(range.addr());
    let hop = *plan.network.routes.get(&range)?;
    let gateway = |range| Pool::try_from(range).ok().map(Pool::gateway);
    let underlay = match hop {
        Hop::Plain(_) => family,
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
        is_tunnel: !matches!(hop, Hop::Plain(_)),
    })
}

fn wireguard_endpoint(plan: &Plan, node: &NamedNode) -> Option<SocketAddr> {
    plan.pairs.get(&node.name).filter(|pair| pair.is_encrypted)?.contact.as_ref().ok().map(|&(_, endpoint)| endpoint)
}

fn complaint(
    settings: &NetworkSettings,
    plan: &Plan,
    node: &NamedNode,
    way: &Way,
    condition: Reachability,
) -> Option<Assessment> {
    let name = &node.name;
    let address = way.node;
    let full = plan.pod_mtu;
    let endpoint = wireguard_endpoint(plan, node);
    let (tunnel, port) = endpoint.map_or(("the tunnel", settings.tunnel_port), |it| ("WireGuard", it.port()));
    let differences = plan.settings.differences(&node.object.settings).join(", ");
    let same_flags = "give the agents of all nodes the same flags".to_owned();
    let open_port = format!("open UDP port {port} between the nodes, both ways, in the network and in their firewalls");
    let (result, detail, fix) = match condition {
        _ if is_silent(condition) && endpoint.is_none() && plan.settings.breaks_path(&node.object.settings, way.is_tunnel) => {
            (Grade::Fault, format!("pods cannot reach Node {name}, whose settings differ: {differences}"), same_flags)
        }
        Reachability::PodsAreSilent if way.is_tunnel => (
            Grade::Fault,
            format!("Node {name} answers at {address}, but not through {tunnel}: UDP port {port} is blocked"),
            open_port + "; if it is open, check that the agent runs there",
        ),
        Reachability::AllIsSilent if way.is_tunnel => (
            Grade::Fault,
            format!(
                "Node {name} answers neither at {address} nor through {tunnel}: it is cut off, or ICMP and UDP port {port} \
                 are blocked"
            ),
            open_port,
        ),
        Reachability::PodsAreSilent => (
            Grade::Fault,
            format!("Node {name} answers at {address}, but packets with pods' addresses are lost on the way"),
            "let the network carry the pod ranges, or give every node --underlay=vxlan; check that the agent runs there"
                .into(),
        ),
        Reachability::AllIsSilent => (
            Grade::Fault,
            format!("Node {name} answers neither at {address} nor in its pod range: it is cut off, or ICMP is blocked"),
            "check the network between the nodes".into(),
        ),
        Reachability::Narrow { mtu } => {
            let works = mtu.map(|mtu| format!(", and an MTU of {mtu} works")).unwrap_or_default();
            let least = Family::V6.least_mtu();
            let fix = match mtu {
                Some(mtu) if mtu >= least => {
                    format!("give every node --pod-mtu={mtu} and make the pods anew, or raise the network's MTU")
                }
                _ => format!("raise the network's MTU; pods need at least {least}"),
            };
            (Grade::Fault, format!("large packets to Node {name} are lost: pods' MTU is {full}{works}"), fix)
        }
        Reachability::Works | Reachability::WorksUnmeasured if differences.is_empty() => return None,
        Reachability::Works | Reachability::WorksUnmeasured => {
            (Grade::Warning, format!("Node {name} answers, but its settings differ: {differences}"), same_flags)
        }
    };
    Some(Assessment { result, detail, fix: Some(fix) })
}

fn summary(mut complaints: Vec<Assessment>, probed: usize, total: usize) -> Option<Assessment> {
    // A Node's two ranges often have one fault.
    complaints.dedup_by(|one, other| one.detail == other.detail);
    complaints.sort_by_key(|complaint| complaint.result != Grade::Fault);
    let result = complaints.first()?.result;
    let more = complaints.len().saturating_sub(SHOWN);
    let mut details = Vec::new();
    let mut fixes = Vec::new();
    for Assessment { detail, fix, .. } in complaints.into_iter().take(SHOWN) {
        details.push(detail);
        if let Some(fix) = fix.filter(|fix| !fixes.contains(fix)) {
            fixes.push(fix);
        }
    }
    if more > 0 {
        details.push(format!("and {more} more"));
    }
    if probed < total {
        details.push(format!("this is a sample of {probed} of {total} Nodes"));
    }
    Some(Assessment { result, detail: details.join("; "), fix: Some(fixes.join("; ")) })
}

fn all_is_well(plan: &Plan, conditions: &[Reachability], probed: usize, total: usize) -> Result<Assessment> {
    let who = if probed < total { format!("a sample of {probed} of the {total}") } else { format!("all {total}") };
    let answer = format!("{who} other Nodes answer on the pods' path, to packets of up to {} bytes", plan.pod_mtu);
    match conditions.iter().filter(|&&condition| condition == Reachability::WorksUnmeasured).count() {
        _ if total == 0 => ok("there is no other Node with a pod range"),
        0 => ok(answer),
        count => ok(format!("{answer}, except for {count} ranges that answer no ping and got only a small packet")),
    }
}
