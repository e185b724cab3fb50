//! Follows the Nodes and the kernel, and keeps the table, the routes and the plugin in place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_kernel::pod_network::{Forgery, PodNetworkTable, Settings, TABLE, Tunnel};
use nodeweir_link::{Change, Netlink, sysctl};
use nodeweir_model::peers::Peer;
use nodeweir_model::{Family, POD_LINK_PREFIX, PerFamily};
use tracing::info;

use super::{install, routes, tunnel};
use crate::agent::Agent;
use crate::api::{Node, Update};
use crate::features::Feature;
use crate::observe::Sample;
use crate::worker::{Due, Progress, Reconciler, Worker};

pub struct PodNetwork {
    agent: Arc<Agent>,
    netlink: Netlink,
    nodes: BTreeMap<String, Peer>,
    listed: bool,
    installed: bool,
    tables: PerFamily<Option<PodNetworkTable>>,
}

impl Feature for Worker<PodNetwork> {
    fn node(&self, update: &Update<Node>) {
        let update = update.clone();
        self.tell(|this| {
            Due::when(match update {
                Update::Set(name, Some(Node { peer, .. })) => {
                    this.nodes.insert(name.name().into(), peer.clone()) != Some(peer)
                }
                Update::Set(name, None) => this.nodes.remove(name.name()).is_some(),
                Update::Listed => !std::mem::replace(&mut this.listed, true),
            })
        });
    }

    fn link_change(&self, change: &Change) {
        let change = change.clone();
        self.tell(|this| {
            Due::when(match change {
                Change::Link(link) => !link.name.starts_with(POD_LINK_PREFIX),
                Change::Address(address) => !this.comes_with_pods(address.net),
                Change::Route(route) => !this.comes_with_pods(route.destination),
                Change::Unknown => true,
            })
        });
    }

    fn interference(&self, table: &str) {
        if table == TABLE {
            self.tell(|this| {
                let tables = std::mem::take(&mut this.tables);
                if Family::ALL.into_iter().any(|family| tables[family].is_some()) {
                    this.agent.repairing(TABLE);
                }
                // After NetworkPolicy and before the rest, since without this table pods can forge their source.
                Due::after(Duration::from_millis(10))
            });
        }
    }
}

impl PodNetwork {
    pub fn start(agent: &Arc<Agent>) -> Result<Worker<Self>> {
        let nftables = agent.nftables.clone();
        agent.metrics.add_source(move || {
            let drops = |(family, forgery): (Family, Forgery)| {
                let count = PodNetworkTable::drops(&nftables, family, forgery).ok()?;
                let sample =
                    Sample::counter("forged_packets", "Packets dropped for where they claim to come from", count);
                Some(sample.by("ip_family", family.name()).by("kind", forgery.name()))
            };
            Family::ALL.into_iter().flat_map(|family| Forgery::ALL.map(|it| (family, it))).filter_map(drops).collect()
        });
        let (netlink, nodes, tables) = (Netlink::open()?, BTreeMap::new(), PerFamily::default());
        Worker::start(agent, Self { agent: agent.clone(), netlink, nodes, listed: false, installed: false, tables })
    }

    fn write_table(&mut self, family: Family, own: &Peer, tunnelled: &[IpNet]) -> Result<()> {
        let (options, nftables) = (&self.agent.options, &self.agent.nftables);
        let (own_address, own_range) = (own.address(family), family.ranges(&own.pod_ranges).pop());
        let pods = self.nodes.values().flat_map(|peer| &peer.pod_ranges).chain(&options.configuration.cluster_cidr.0);
        let settings = Settings {
            own_address,
            own_range,
            nodes: self.nodes.values().filter_map(|peer| peer.address(family)).map(IpNet::from).collect(),
            tunnelled: family.ranges(tunnelled),
            pods: pods.copied().filter(|range| family.has(range.addr())).collect(),
            excluded: family.ranges(&options.flags.pod_network.masquerade_exclude),
            tunnel: Tunnel { links: tunnel::LINKS, port: options.flags.pod_network.vxlan_port, id: tunnel::NETWORK_ID },
        };
        self.tables[family] = match self.tables[family].take() {
            Some(mut table) => Some(table.update(settings).map(|()| table)?),
            // With neither pods nor a tunnel in this family, there is nothing to guard.
            None if own_address.is_none() && own_range.is_none() => nftables.remove(family, TABLE).map(|_| None)?,
            None => Some(PodNetworkTable::load(nftables.clone(), family, settings)?),
        };
        Ok(())
    }

    fn comes_with_pods(&self, net: IpNet) -> bool {
        let own = self.nodes.get(&self.agent.options.node_name).map_or(&[][..], |own| &own.pod_ranges);
        let on_link = matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local() || net.addr().is_multicast());
        on_link || own.iter().any(|range| *range != net && range.contains(&net))
    }
}

impl Reconciler for PodNetwork {
    const NAME: &str = "pod-network";

    fn sync(&mut self) -> Result<Progress> {
        if !self.listed {
            return Ok(Progress::Waiting);
        }
        let agent = self.agent.clone();
        let options = &agent.options;
        let (name, flags) = (&options.node_name, &options.flags.pod_network);
        let own = self.nodes.get(name).cloned();
        let mut own = own.with_context(|| format!("there is no Node named {name}; check --hostname-override"))?;
        ensure!(
            !own.pod_ranges.is_empty(),
            "Node {name} has no podCIDR; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr \
             (kubeadm: --pod-network-cidr), or set spec.podCIDR"
        );
        let unusable = own.pod_ranges.extract_if(.., |range| !sysctl::has_family(Family::of(range.addr())));
        let unusable = unusable.map(|range| format!("pods get no address from {range}: the kernel has no IPv6"));
        let unusable: Vec<_> = unusable.collect();
        ensure!(!own.pod_ranges.is_empty(), unusable.join("; "));

        // The guards come before the tunnel and the routes that they protect.
        let paths = routes::Paths::choose(&mut self.netlink, flags, name, &self.nodes)?;
        sysctl::families().try_for_each(|family| self.write_table(family, &own, &paths.tunnelled()))?;
        for range in &own.pod_ranges {
            sysctl::enable_forwarding(Family::of(range.addr()))?;
        }
        let routes::Outcome { pod_mtu, problems } = routes::reconcile(&mut self.netlink, flags, &own, paths)?;

        // Last, and in this order: the configuration makes the node Ready, and pods follow at once.
        if !self.installed || !install::has_plugin(&flags.cni_bin_dir) {
            install::plugin(&flags.cni_bin_dir)?;
            self.installed = true;
        }
        if install::configuration(&options.flags, &own.pod_ranges, pod_mtu)? {
            info!(ranges = ?own.pod_ranges, mtu = pod_mtu, "configured the pod network");
        }
        Ok(Progress::Done(unusable.into_iter().chain(problems).collect()))
    }
}
