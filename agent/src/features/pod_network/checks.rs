//! The pod network's checks for `doctor`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use nodeweir_cni::store::Store;
use nodeweir_link::Netlink;
use nodeweir_link::pod_network::ROUTE_PROTOCOL;
use nodeweir_model::pod_network::{NetworkSettings, Plan};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::observations::Observed;
use super::{encryption, install, leftovers, reachability};
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::declaration::{Examination, checks};
use crate::options::Options;
use crate::sources::Facts;

pub fn all(
    options: &Options,
    facts: &Facts,
    settings: &NetworkSettings,
    observed: &Observed,
    examination: &mut Examination,
) {
    let folders = &options.flags.folders;
    let installed = install::installed(&folders.cni_conf_dir);
    let ranges = installed.as_ref().map_or(&options.proxy.cluster_ranges, |it| &it.ranges);
    checks::forwards(ranges, examination);
    examination.check("leases", || leases(&folders.state_dir));
    examination.check("rival-cni", || other_cni(&folders.cni_conf_dir));
    examination.check("cni-leftovers", || leftovers::check(ranges));
    examination.check("mtu", || mtu(settings.pod_mtu.or(installed.map(|it| it.mtu)), observed.plan.as_deref()));
    examination.check("encryption", || encryption::check::assess(settings.encryption, observed));
    if !observed.cluster_ranges.is_empty() || observed.cluster_range_problem.is_some() {
        examination.check("cluster-range", || encryption::cluster_ranges::assess(observed));
    }
    if let Some(plan) = &observed.plan {
        examination.check("node-address", || node_address(options, facts, &observed.behind_nat));
        examination.check("node-paths", || node_paths(observed));
        if let Some(nodes) = &observed.nodes {
            examination.check("reachability", || reachability::check(settings, plan, nodes));
        }
    }
}

fn node_address(options: &Options, facts: &Facts, behind_nat: &[(IpAddr, Option<IpAddr>)]) -> Result<Assessment> {
    let mut details = Vec::new();
    for &(public, private) in behind_nat {
        let Some(private) = private else {
            return warning(
                format!(
                    "the Node's address {public} is on no link, and no default route has an address to use instead"
                ),
                "give the kubelet one of the node's own addresses with --node-ip",
            );
        };
        let detail = format!("the Node's address {public} is on no link, so it needs 1:1 NAT to {private}");
        let family = Family::of(public);
        let primary = options.proxy.node_address.filter(|&ip| family.has(ip)).unwrap_or(public);
        let node_ports = options.proxy.node_port_addresses.ranges(family, &[primary]);
        if facts.service_proxy.is_published() && !node_ports.iter().any(|range| range.contains(&private)) {
            return fault(
                format!("{detail}, where NodePorts do not answer"),
                "give --nodeport-addresses (in the chart's extraArgs) the range of the nodes' private addresses, \
                 or the value all",
            );
        }
        details.push(detail);
    }
    ok(if details.is_empty() { "the node is not behind NAT".into() } else { details.join("; ") })
}

fn node_paths(Observed { publishing_problem, silent_nodes, .. }: &Observed) -> Result<Assessment> {
    match (publishing_problem, silent_nodes.first()) {
        (Some(problem), _) => fault(problem.clone(), "let the agent patch nodes/status, as deploy/nodeweir.yaml does"),
        (None, None) => ok("other Nodes choose the same paths as this one"),
        (None, Some(first)) => warning(
            format!(
                "Nodes that publish no on-link prefixes may choose other paths ({} in all, such as {first})",
                silent_nodes.len()
            ),
            "run the agent there; if pods cannot talk meanwhile, give every node --underlay=vxlan (the chart's \
             podNetwork.underlay)",
        ),
    }
}

fn leases(state_dir: &Path) -> Result<Assessment> {
    if !state_dir.join("leases.db").exists() {
        return ok("no pod has had an address yet");
    }
    match Store::open_soon(state_dir, &mut Netlink::open()?).and_then(|mut store| store.leases()) {
        Ok(leases) => ok(format!("{} addresses are leased", leases.len())),
        Err(error) => fault(
            format!("{error:#}; no pod can start"),
            "make the state directory writable, and end any process that `lslocks` shows on it",
        ),
    }
}

fn other_cni(folder: &Path) -> Result<Assessment> {
    let names =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name().display().to_string());
    let other = names
        .filter(|name| name != install::CONFLIST && [".conf", ".conflist", ".json"].iter().any(|it| name.ends_with(it)))
        .min();
    let fix = "uninstall that plugin and delete its file";
    match other {
        None => ok(format!("no other configuration in {}", folder.display())),
        Some(name) if *name < *install::CONFLIST => {
            fault(format!("the runtime uses {name}, which sorts before ours"), fix)
        }
        Some(name) => warning(format!("{name} is unused, but its agent may still write routes"), fix),
    }
}

fn mtu(configured: Option<u32>, plan: Option<&Plan>) -> Result<Assessment> {
    let mut netlink = Netlink::open()?;
    let links = netlink.links()?;
    let routes = netlink.routes()?;
    let ways_out = routes.iter().filter(|it| it.protocol == ROUTE_PROTOCOL || it.destination.prefix_len() == 0);
    let ways_out: BTreeSet<_> = ways_out.filter_map(|route| route.target.link()).collect();
    let Some(narrowest) = links.iter().filter(|link| ways_out.contains(&link.index)).min_by_key(|link| link.mtu) else {
        return ok("the node has no way out to compare with");
    };
    let name = &narrowest.name;
    let most = narrowest.mtu;
    if let Some(mtu) = configured.filter(|&mtu| mtu > most) {
        return fault(
            format!("pods get {mtu}, but {name} carries {most}"),
            "lower --pod-mtu (the chart's podNetwork.mtu), or leave it out",
        );
    }
    let narrow_path = plan.and_then(|plan| plan.narrow_path);
    if let Some(room) = narrow_path.filter(|_| plan.is_some_and(|plan| plan.network.tunnels[Family::V6].is_some())) {
        return fault(
            format!("the kernel cannot fragment VXLAN over IPv6, so only TCP works with packets of over {room} bytes"),
            "give the Nodes IPv4 addresses, raise the uplink's MTU to 1350, or pass --encryption=wireguard (the \
             chart's podNetwork.encryption)",
        );
    }
    let fragments = narrow_path.map(|room| format!(", and the node fragments packets of over {room} bytes"));
    match links.iter().filter(|link| link.name.starts_with(POD_LINK_PREFIX) && link.mtu > most).count() {
        0 => ok(format!("pods fit in the {most} of {name}{}", fragments.unwrap_or_default())),
        count => warning(
            format!("{count} older pods exceed the {most} of {name}, and rely on path MTU discovery"),
            "make those pods anew",
        ),
    }
}
