//! Follows the Nodes and the kernel, and keeps routes, masquerading and the plugin in place.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_kernel::{Interference, masquerade};
use nodeweir_link::{Change, Netlink, sysctl};
use nodeweir_model::peers::Peer;
use nodeweir_model::{Family, POD_LINK_PREFIX};
use tracing::info;

use super::{install, routes, tunnel};
use crate::agent::Agent;
use crate::api::{Node, Update};
use crate::features::Feature;
use crate::worker::{Due, Progress, Reconciler, Worker};

pub struct PodNetwork {
    agent: Arc<Agent>,
    netlink: Netlink,
    nodes: BTreeMap<String, Peer>,
    listed: bool,
    installed: bool,
    /// Our ranges and the exempt ones, as last written.
    masquerading: Option<(Vec<IpNet>, Vec<IpNet>)>,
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

    fn interference(&self, interference: Interference) {
        if interference.touches(masquerade::TABLE) {
            self.tell(|this| {
                if this.masquerading.take().is_some() {
                    this.agent.repairing(masquerade::TABLE);
                }
                Due::SOON
            });
        }
    }
}

impl PodNetwork {
    pub fn start(agent: &Arc<Agent>) -> Result<Worker<Self>> {
        let (netlink, nodes) = (Netlink::open()?, BTreeMap::new());
        Worker::start(
            agent,
            Self { agent: agent.clone(), netlink, nodes, listed: false, installed: false, masquerading: None },
        )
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
        let options = &self.agent.options;
        let (name, flags) = (&options.node_name, &options.flags.pod_network);
        let own = self
            .nodes
            .get(name)
            .with_context(|| format!("there is no Node named {name}; check --hostname-override"))?;
        ensure!(
            !own.pod_ranges.is_empty(),
            "Node {name} has no podCIDR; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr \
             (kubeadm: --pod-network-cidr), or set spec.podCIDR"
        );
        for range in &own.pod_ranges {
            sysctl::enable_forwarding(Family::of(range.addr()))?;
        }

        let all_pods =
            self.nodes.values().flat_map(|peer| &peer.pod_ranges).chain(&options.configuration.cluster_cidr.0);
        let masquerading =
            (own.pod_ranges.clone(), IpNet::aggregate(&all_pods.chain(&flags.masquerade_exclude).copied().collect()));
        if self.masquerading.take().as_ref() != Some(&masquerading) {
            for &range in &own.pod_ranges {
                masquerade::write(&self.agent.nftables, range, &masquerading.1, tunnel::LINKS)?;
            }
        }
        self.masquerading = Some(masquerading);

        let routes::Outcome { pod_mtu, problems } =
            routes::reconcile(&mut self.netlink, flags, name, own, &self.nodes)?;

        // Last, and in this order: the configuration makes the node Ready, and pods follow at once.
        if !self.installed || !install::has_plugin(&flags.cni_bin_dir) {
            install::plugin(&flags.cni_bin_dir)?;
            self.installed = true;
        }
        if install::configuration(&options.flags, &own.pod_ranges, pod_mtu)? {
            info!(ranges = ?own.pod_ranges, mtu = pod_mtu, "configured the pod network");
        }
        Ok(Progress::Done(problems.into_iter().collect()))
    }
}
