//! Follows the Nodes and the kernel, and keeps the table, the routes and the plugin in place.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::pod_network::{self as table, PodNetworkTable};
use nodeweir_link::pod_network::{Writer, Written};
use nodeweir_link::{Change, Netlink, packet_path, pod_network, sysctl};
use nodeweir_model::pod_network::{Encryption, NetworkSettings, NodeState, Peer, Plan, Role, Underlay, Uplinks, plan};
use nodeweir_model::{Family, POD_LINK_PREFIX};
use tracing::{debug, warn};

use super::backstop::SourceBackstop;
use super::encryption::{cluster_ranges, key};
use super::install::Installer;
use super::observations::{Observations, Protected};
use super::publisher::{self, Publisher};
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::facts::{Fact, PodNetwork};
use crate::sources::nodes::Nodes;
use crate::sources::{Readiness, Sources};

/// Repaired after the NetworkPolicy table but before all others, since without it pods can forge their source.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(10) };

pub struct Syncer {
    settings: NetworkSettings,
    state_dir: PathBuf,
    nodes: Nodes,
    /// As of the last sync.
    own_ranges: Vec<IpNet>,
    fact: Fact<PodNetwork>,
    has_written_table: bool,
    netlink: Netlink,
    table: ManagedTable<PodNetworkTable>,
    installer: Installer,
    backstop: Option<Worker<SourceBackstop>>,
    publisher: Worker<Publisher>,
    observations: Observations,
}

pub fn start(
    settings: NetworkSettings,
    state_dir: PathBuf,
    installer: Installer,
    backstop: Option<Worker<SourceBackstop>>,
    observations: Observations,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Syncer>> {
    let publisher = publisher::start(&settings, observations.clone(), runtime, sources)?;
    let (worker, pending) = runtime.worker("pod-network");
    let table = runtime.table(TABLE, &worker, |this: &mut Syncer| &mut this.table);
    sources.follow_nodes(&worker, |_, change| Due::soon_if(change.affects(|node| &node.peer)));
    let told = worker.clone();
    if settings.encryption != Encryption::None {
        let set = Syncer::set_guarded_ranges;
        cluster_ranges::start(
            &settings,
            state_dir.clone(),
            observations.clone(),
            runtime,
            sources,
            worker.clone(),
            set,
        )?;
    }
    sources.on_link_change(move |change| {
        let change = change.clone();
        told.tell(move |this| Due::soon_if(this.is_affected_by(&change)));
    });
    let netlink = Netlink::open()?;
    pending.start(Syncer {
        settings,
        state_dir,
        nodes: sources.nodes.clone(),
        own_ranges: Vec::new(),
        fact: sources.facts.pod_network.clone(),
        has_written_table: false,
        netlink,
        table,
        installer,
        backstop,
        publisher,
        observations,
    })?;
    Ok(worker)
}

impl Syncer {
    /// Drops the new connections of these pods for some time.
    pub fn refuse(&mut self, pods: &BTreeSet<(Role, IpAddr)>, time: Duration) -> Due {
        for table in Family::ALL.into_iter().filter_map(|family| self.table.get(family)) {
            table.refuse(pods, time).unwrap_or_else(|error| warn!("{error}"));
        }
        Due::Never
    }

    fn own_node(&self, peers: &BTreeMap<String, Peer>) -> Result<Peer> {
        let name = &self.settings.node_name;
        let own = peers.get(name).cloned();
        let own = own.with_context(|| format!("there is no Node named {name}; check --hostname-override"))?;
        ensure!(
            !own.pod_ranges.is_empty(),
            "Node {name} has no podCIDR; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr \
             (kubeadm: --pod-network-cidr), or set spec.podCIDR"
        );
        Ok(own)
    }

    fn set_guarded_ranges(&mut self, ranges: Vec<IpNet>) -> Due {
        Due::soon_if(std::mem::replace(&mut self.settings.guarded_ranges, ranges.clone()) != ranges)
    }

    fn note_for_doctor(
        &self,
        peers: &BTreeMap<String, Peer>,
        uplinks: &Uplinks,
        plan: Arc<Plan>,
        link_problem: Option<String>,
    ) {
        let NetworkSettings { node_name, underlay, .. } = &self.settings;
        let others = peers.iter().filter(|(name, peer)| *name != node_name && !peer.pod_ranges.is_empty());
        let silent = others.filter(|(_, peer)| *underlay == Underlay::Auto && peer.on_link.is_none());
        let mut observed = self.observations.lock();
        observed.plan = Some(plan);
        observed.link_problem = link_problem;
        observed.silent_nodes = silent.map(|(name, _)| name.clone()).collect();
        observed.behind_nat = uplinks.behind_nat.clone();
    }

    /// Ignores the link, address and route changes that every pod's start causes.
    fn is_affected_by(&self, change: &Change) -> bool {
        let comes_with_pods = |net: IpNet| {
            matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local() || net.addr().is_multicast())
                || self.own_ranges.iter().any(|range| *range != net && range.contains(&net))
        };
        match change {
            Change::Link(link) => !link.name.starts_with(POD_LINK_PREFIX),
            Change::Address(address) => !comes_with_pods(address.net),
            Change::Route(route) => !comes_with_pods(route.destination),
            Change::Unknown => true,
        }
    }

    fn write(&mut self) -> Result<Progress> {
        let peers = self.nodes.peers();
        let refuse_pods =
            |error: &anyhow::Error| self.observations.lock().protected = Protected::Nothing(error.to_string());
        let mut own = self.own_node(&peers).inspect_err(refuse_pods)?;
        self.own_ranges.clone_from(&own.pod_ranges);
        let unusable = own.pod_ranges.extract_if(.., |range| !packet_path::has_family(Family::of(range.addr())));
        let mut problems: Vec<_> =
            unusable.map(|range| format!("pods get no address from {range}: the kernel has no IPv6")).collect();
        ensure!(!own.pod_ranges.is_empty(), problems.join("; "));

        let gateways: Vec<_> =
            own.pod_ranges.iter().filter_map(|&range| Pool::try_from(range).ok()).map(Pool::gateway).collect();
        let uplinks = pod_network::uplinks(&mut self.netlink, &own, &peers)?;
        let encrypts = self.settings.encryption != Encryption::None;
        // Without a key we still route into WireGuard, so that nothing leaves in the clear.
        let key =
            if encrypts { key::load(&self.state_dir).map(Some) } else { key::discard(&self.state_dir).map(|()| None) };
        let key = key.inspect_err(|error| problems.push(format!("{error:#}"))).ok().flatten();
        let writer = Writer::observe(&mut self.netlink, key.as_ref())?;
        let state = NodeState { own: &own, gateways: &gateways, uplinks: &uplinks, present: &writer.present };
        let plan = Arc::new(plan(&self.settings, state, &peers));
        let Plan { network, table_inputs, pod_mtu, problems: unrouted, .. } = &*plan;

        if let Err(error) = untie(&plan.switching) {
            problems.push(error.to_string());
        }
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
        self.has_written_table = true;
        self.fact.set_readiness(Readiness::Ready);
        self.observations.lock().protected = Protected::Ranges(own.pod_ranges.clone());
        if let Some(backstop) = &self.backstop {
            let plan = plan.clone();
            backstop.tell(|backstop| backstop.set_plan(plan));
        }
        own.pod_ranges.iter().try_for_each(|range| sysctl::enable_forwarding(Family::of(range.addr())))?;
        let Written { errors, public_key } = writer.write(network);
        problems.extend(errors.iter().map(ToString::to_string));
        let link_problem = (encrypts && public_key.is_none()).then(|| problems.join("; "));
        self.note_for_doctor(&peers, &uplinks, plan.clone(), link_problem.clone());
        problems.extend(unrouted.iter().map(|(range, problem)| format!("cannot route pod range {range}: {problem}")));
        if plan.taken_key.is_some() && plan.taken_key == public_key {
            key::discard(&self.state_dir)?;
            problems.push("an older Node has this node's WireGuard key, so it makes a new one".into());
        }
        // Install the plugin last: its configuration makes the node Ready, and pods then start at once.
        self.installer.install(&own.pod_ranges, *pod_mtu)?;
        self.publisher.tell(move |publisher| publisher.set_ready(plan, public_key.filter(|_| encrypts)));
        // An agent that is not ready stops a rolling update, before it cuts off every node.
        if let Some(problem) = link_problem {
            bail!(problem);
        }
        Ok(Progress::Done(problems))
    }
}

impl Reconciler for Syncer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let outcome = self.write();
        // A table that has been written goes on checking sources, whatever fails later.
        if !self.has_written_table {
            self.fact.set_readiness(Readiness::Failed);
        }
        outcome
    }
}

/// Lets the masqueraded connections to these destinations outlive their move to another link.
fn untie(destinations: &[IpNet]) -> Result<()> {
    let ranges = HashSet::<_>::from_iter(destinations);
    let lengths = HashSet::<_>::from_iter(destinations.iter().map(IpNet::prefix_len));
    let moves =
        |ip: IpAddr| lengths.iter().flat_map(|&bits| IpNet::new(ip, bits)).any(|it| ranges.contains(&it.trunc()));
    for family in packet_path::families().filter(|family| destinations.iter().any(|it| family.has(it.addr()))) {
        let count = Conntrack::open()?.recreate_masqueraded(family, moves)?;
        debug!(%family, count, "untied masqueraded connections from their link");
    }
    Ok(())
}
