//! Names what flannel, Calico and Cilium have left on the node. None removes anything when it is uninstalled.

use std::collections::BTreeSet;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::pod_network::{ChainName, chain_names};
use nodeweir_link::pod_network::FLANNEL_LINK_PREFIX;
use nodeweir_link::{Link, Netlink, Route, packet_path};

use crate::declaration::examination::{Assessment, fault, ok, warning};

const FLANNEL_BRIDGE: &str = "cni0";
/// The route protocols of Calico's two daemons.
const FELIX: u8 = 80;
const BIRD: u8 = 12;

pub fn check(pod_ranges: &[IpNet]) -> Result<Assessment> {
    let mut netlink = Netlink::open()?;
    let nftables = Nftables::open()?;
    let links = netlink.links()?;
    let addresses = netlink.addresses()?;
    let routes = netlink.routes()?;
    let chains = packet_path::families().map(|family| chain_names(&nftables, family));
    let chains: Vec<_> = chains.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect();
    let addresses_of = |link: u32| addresses.iter().filter(move |it| it.link == link).map(|it| it.net.addr());

    // Container runtimes have a bridge of the same name, with a range of its own.
    let in_pod_range = |ip| pod_ranges.iter().any(|range| range.contains(&ip));
    let bridge = links.iter().find(|link| link.name == FLANNEL_BRIDGE && addresses_of(link.index).any(in_pod_range));
    let of_flannel = links.iter().filter(|link| link.name.starts_with(FLANNEL_LINK_PREFIX)).chain(bridge);
    let flannel = [name_links(of_flannel), name_chains(&chains, "FLANNEL-", "flannel-ipv")].concat();

    // The kernel makes tunl0 by itself, without an address.
    let is_calicos = |link: &&Link| {
        [".calico", ".cali"].iter().any(|suffix| link.name.ends_with(suffix))
            || link.name == "tunl0" && addresses_of(link.index).next().is_some()
    };
    let pods = links.iter().filter(|link| link.kind == "veth" && link.name.starts_with("cali")).count();
    let mut calico = [name_links(links.iter().filter(is_calicos)), name_chains(&chains, "cali-", "calico")].concat();
    if pods > 0 {
        calico.push(format!("pod links cali* ({pods})"));
    }
    if let Some(routes) = name_routes(&routes, FELIX) {
        calico.push(routes);
    }
    // BIRD also runs on nodes that never had Calico.
    if !calico.is_empty()
        && let Some(routes) = name_routes(&routes, BIRD)
    {
        calico.push(routes);
    }

    let of_cilium = links.iter().filter(|link| link.name.starts_with("cilium_"));
    let mut cilium = [name_links(of_cilium), name_chains(&chains, "CILIUM_", "cilium")].concat();
    // LXC's own links have such names too.
    let pods = links.iter().filter(|link| link.name.starts_with("lxc") && link.kind != "bridge").count();
    if pods > 0 && !cilium.is_empty() {
        cilium.push(format!("pod links lxc* ({pods})"));
    }

    let found = [("flannel", flannel), ("Calico", calico), ("Cilium", cilium)]
        .into_iter()
        .filter(|(_, things)| !things.is_empty());
    let found: Vec<_> = found.map(|(plugin, things)| format!("{plugin} has left {}", things.join(", "))).collect();
    let found = found.join("; ");
    if bridge.is_some_and(|bridge| links.iter().any(|link| link.controller == Some(bridge.index))) {
        let detail =
            format!("nodeweir cannot reach the pods on {FLANNEL_BRIDGE}, and may reuse their addresses; {found}");
        fault(detail, "drain the node and reboot it, or make those pods anew")
    } else if found.is_empty() {
        ok("nothing of flannel, Calico or Cilium")
    } else {
        warning(found, "once every node has moved, uninstall that plugin and reboot; see docs/migration.md")
    }
}

fn name_links<'a>(links: impl Iterator<Item = &'a Link>) -> Vec<String> {
    links.map(|link| format!("link {}", link.name.escape_debug())).collect()
}

fn name_routes(routes: &[Route], protocol: u8) -> Option<String> {
    let count = routes.iter().filter(|route| route.protocol == protocol).count();
    (count > 0).then(|| format!("routes of protocol {protocol} ({count})"))
}

/// A plugin has chains in iptables' tables, or nftables tables of its own.
fn name_chains(chains: &[ChainName], chain_prefix: &str, table_prefix: &str) -> Vec<String> {
    let name = |ChainName { is_legacy, table, chain }: &ChainName| {
        let backend = if *is_legacy { "legacy" } else { "nft" };
        let shown = table.escape_debug();
        if table.starts_with(table_prefix) {
            Some(format!("nftables table {shown}"))
        } else {
            chain
                .starts_with(chain_prefix)
                .then(|| format!("chains {chain_prefix}* in iptables-{backend} table {shown}"))
        }
    };
    chains.iter().filter_map(name).collect::<BTreeSet<_>>().into_iter().collect()
}
