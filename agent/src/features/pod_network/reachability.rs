//! `doctor`'s check of the paths to other nodes.

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::pod_network::reachability::Reachability;
use nodeweir_model::pod_network::{NetworkSettings, Plan, Problem};

use super::probes::{self, Candidate, Probed, wireguard_endpoint};
use crate::declaration::examination::{Assessment, Grade, ok};
use crate::sources::nodes::{NamedNode, Nodes};

/// The most Nodes that one run probes.
const SAMPLE: usize = 32;
/// The most complaints that it spells out.
const SHOWN: usize = 6;

pub fn check(settings: &NetworkSettings, plan: &Plan, directory: &Nodes) -> Result<Assessment> {
    let nodes = directory.all();
    let mut sample = probes::candidates(&settings.node_name, plan, &nodes)?;
    let total = sample.len();
    // Nodes with other settings are the likeliest to fail, and those that are down tell the least.
    sample.sort_by_cached_key(|Candidate { node, .. }| {
        (node.object.is_down, plan.settings.differences(&node.object.settings).is_empty())
    });
    sample.truncate(SAMPLE);
    sample.sort_by(|one, other| one.node.name.cmp(&other.node.name));
    let sampled = sample.len();

    let all = probes::probe(sample, plan.pod_mtu)?;
    let down = directory.down_among(all.iter().filter(|it| it.condition.is_silent()).map(|it| it.node.name.as_str()));
    let mut complaints = Vec::from_iter(plan.problems.iter().map(|(range, problem)| unrouted(*range, problem, &nodes)));
    for probed in &all {
        let name = probed.node.name.as_str();
        if probed.condition.is_silent() && down.contains(name) {
            let detail = format!("Node {name} does not answer, and is not Ready");
            complaints.push(Assessment { result: Grade::Warning, detail, fix: Some("repair or delete it".into()) });
        } else {
            complaints.extend(complaint(settings, plan, probed));
        }
    }
    summary(complaints, sampled, total).map_or_else(|| all_is_well(plan, &all, sampled, total), Ok)
}

fn unrouted(range: IpNet, problem: &Problem, nodes: &[NamedNode]) -> Assessment {
    let owner = match problem {
        Problem::Taken { node, .. } => Some(node),
        _ => nodes.iter().rfind(|node| node.object.peer.pod_ranges.contains(&range)).map(|node| &node.name),
    };
    let (result, fix) = match problem {
        Problem::Taken { .. } => (Grade::Warning, "delete the Node that has been replaced"),
        Problem::NodeInPodRange(_) => (Grade::Warning, "unless it is a virtual Node, give it an address of its own"),
        Problem::HoldsNodeAddress(_) => (Grade::Fault, "give that Node a podCIDR outside the nodes' networks"),
        Problem::NoCommonFamily { .. } => (Grade::Fault, "give all Nodes an InternalIP of the same family"),
        Problem::NoRouteToNode(_) => (Grade::Fault, "give this node a route to that address"),
    };
    let owner = owner.map(|name| format!(" of Node {name}")).unwrap_or_default();
    Assessment { result, detail: format!("pod range {range}{owner} has no route: {problem}"), fix: Some(fix.into()) }
}

fn complaint(settings: &NetworkSettings, plan: &Plan, Probed { node, way, condition }: &Probed) -> Option<Assessment> {
    let name = &node.name;
    let address = way.node;
    let full = plan.pod_mtu;
    let endpoint = wireguard_endpoint(plan, node);
    let (tunnel, port) = endpoint.map_or(("the tunnel", settings.tunnel_port), |it| ("WireGuard", it.port()));
    let differences = plan.settings.differences(&node.object.settings).join(", ");
    let same_flags = "give the agents of all nodes the same flags".to_owned();
    let open_port = format!("open UDP port {port} between the nodes, both ways, in the network and in their firewalls");
    let (result, detail, fix) = match *condition {
        _ if condition.is_silent()
            && endpoint.is_none()
            && plan.settings.breaks_path(&node.object.settings, way.is_tunnel) =>
        {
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
            "let the network carry the pod ranges, or give every node --underlay=vxlan (the chart's \
             podNetwork.underlay); check that the agent runs there"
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
                    format!(
                        "give every node --pod-mtu={mtu} (the chart's podNetwork.mtu) and make the pods anew, or \
                         raise the network's MTU"
                    )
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

fn all_is_well(plan: &Plan, all: &[Probed], probed: usize, total: usize) -> Result<Assessment> {
    let who = if probed < total { format!("a sample of {probed} of the {total}") } else { format!("all {total}") };
    let answer = format!("{who} other Nodes answer on the pods' path, to packets of up to {} bytes", plan.pod_mtu);
    match all.iter().filter(|it| it.condition == Reachability::WorksUnmeasured).count() {
        _ if total == 0 => ok("there is no other Node with a pod range"),
        0 => ok(answer),
        count => ok(format!("{answer}, except for {count} ranges that answer no ping and got only a small packet")),
    }
}
