//! Follows the Nodes and the kernel, and keeps the table, the routes and the plugin in place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_kernel::pod_network::{self as table, Forgery, PodNetworkTable};
use nodeweir_link::{Change, Netlink, packet_path, pod_network, sysctl};
use nodeweir_model::pod_network::{NetworkSettings, Peer, Plan, Underlay, Uplinks, plan};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::install::Installer;
use super::observations::Observations;
use super::publisher::{self, Publisher};
use crate::runtime::metrics::Sample;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;
use crate::sources::api::{Node, queries};

/// Repaired after the NetworkPolicy table but before all others, since without it pods can forge their source.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(10) };

struct Syncer {
    settings: NetworkSettings,
    nodes: BTreeMap<String, Peer>,
    netlink: Netlink,
    table: ManagedTable<PodNetworkTable>,
    installer: Installer,
    publisher: Worker<Publisher>,
    observations: Observations,
}

pub fn start(
    settings: NetworkSettings,
    installer: Installer,
    observations: Observations,
    runtime: &Runtime,
    sources: &mut Sources,
) -> Result<()> {
    let nftables = runtime.nftables.clone();
    runtime.metrics.on_scrape(move || {
        Sample::per_family(&Forgery::ALL, |family, forgery| {
            let count = PodNetworkTable::drops(&nftables, family, forgery).ok()?;
            let sample = Sample::counter("forged_packets", "Packets dropped for where they claim to come from", count);
            Some(sample.by("ip_family", family.name()).by("kind", forgery.name()))
        })
    });
    let nftables = runtime.nftables.clone();
    runtime.metrics.on_scrape(move || {
        Sample::per_family(&[()], |family, ()| {
            let count = PodNetworkTable::invalid_drops(&nftables, family).ok()?;
            let help = "Packets dropped since conntrack found them invalid, and so could not masquerade them";
            Some(Sample::counter("masquerade_invalid_packets", help, count).by("ip_family", family.name()))
        })
    });
    let publisher = publisher::start(&settings, observations.clone(), runtime, sources)?;
    let (worker, pending) = runtime.worker("pod-network");
    let table = runtime.table(TABLE, &worker, |this: &mut Syncer| &mut this.table);
    sources.follow(queries::nodes(), &worker, Syncer::set_node);
    sources.on_link_change(move |change| {
        let change = change.clone();
        worker.tell(move |this| Due::soon_if(this.is_affected_by(&change)));
    });
    let (nodes, netlink) = (BTreeMap::new(), Netlink::open()?);
    pending.start(Syncer { settings, nodes, netlink, table, installer, publisher, observations })
}

impl Syncer {
    fn set_node(&mut self, name: Name, node: Option<Node>) -> Due {
        Due::soon_if(match node {
            Some(Node { peer, .. }) => self.nodes.insert(name.name().into(), peer.clone()) != Some(peer),
            None => self.nodes.remove(name.name()).is_some(),
        })
    }

    fn note_for_doctor(&self, uplinks: &Uplinks, plan: Arc<Plan>) {
        let NetworkSettings { node_name, underlay, .. } = &self.settings;
        let others = self.nodes.iter().filter(|(name, peer)| *name != node_name && !peer.pod_ranges.is_empty());
        let silent = others.filter(|(_, peer)| *underlay == Underlay::Auto && peer.on_link.is_none());
        let mut observed = self.observations.lock();
        observed.plan = Some(plan);
        observed.silent_nodes = silent.map(|(name, _)| name.clone()).collect();
        observed.behind_nat = uplinks.behind_nat.clone();
    }

    /// Ignores the link, address and route changes that every pod's start causes.
    fn is_affected_by(&self, change: &Change) -> bool {
        let own_ranges = self.nodes.get(&self.settings.node_name).map_or(&[][..], |own| &own.pod_ranges);
        let comes_with_pods = |net: IpNet| {
            matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local() || net.addr().is_multicast())
                || own_ranges.iter().any(|range| *range != net && range.contains(&net))
        };
        match change {
            Change::Link(link) => !link.name.starts_with(POD_LINK_PREFIX),
            Change::Address(address) => !comes_with_pods(address.net),
            Change::Route(route) => !comes_with_pods(route.destination),
            Change::Unknown => true,
        }
    }
}

impl Reconciler for Syncer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let name = &self.settings.node_name;
        let own = self.nodes.get(name).cloned();
        let mut own = own.with_context(|| format!("there is no Node named {name}; check --hostname-override"))?;
        ensure!(
            !own.pod_ranges.is_empty(),
            "Node {name} has no podCIDR; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr \
             (kubeadm: --pod-network-cidr), or set spec.podCIDR"
        );
        let unusable = own.pod_ranges.extract_if(.., |range| !packet_path::has_family(Family::of(range.addr())));
        let mut problems: Vec<_> =
            unusable.map(|range| format!("pods get no address from {range}: the kernel has no IPv6")).collect();
        ensure!(!own.pod_ranges.is_empty(), problems.join("; "));

        let gateways: Vec<_> =
            own.pod_ranges.iter().filter_map(|&range| Pool::try_from(range).ok()).map(Pool::gateway).collect();
        let uplinks = pod_network::uplinks(&mut self.netlink, &own, &self.nodes)?;
        let plan = Arc::new(plan(&self.settings, &own, &gateways, &self.nodes, &uplinks));
        let Plan { network, table_inputs, pod_mtu, problems: unrouted, .. } = &*plan;
        self.note_for_doctor(&uplinks, plan.clone());
        problems.extend(unrouted.iter().map(|(range, problem)| format!("cannot route pod range {range}: {problem}")));

        // Write the anti-spoofing rules before creating the tunnel and the routes that they protect.
        for family in packet_path::families() {
            match &table_inputs[family] {
                Some(table_inputs) => self.table.write(
                    family,
                    |nftables| PodNetworkTable::load(nftables, family, table_inputs.clone()),
                    |table| table.update(table_inputs.clone()),
                )?,
                None => self.table.remove(family)?,
            }
        }
        own.pod_ranges.iter().try_for_each(|range| sysctl::enable_forwarding(Family::of(range.addr())))?;
        problems.extend(pod_network::write(&mut self.netlink, network)?.iter().map(ToString::to_string));
        // Install the plugin last: its configuration makes the node Ready, and pods then start at once.
        self.installer.install(&own.pod_ranges, *pod_mtu)?;
        self.publisher.tell(|publisher| publisher.set_ready(plan));
        Ok(Progress::Done(problems))
    }
}
