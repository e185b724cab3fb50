//! Follows the Nodes and the kernel, and keeps the table, the routes and the plugin in place.
//!
//! A full sync reads the kernel and plans for all Nodes. Between those, a sync for a few ordinary Nodes writes only
//! their part.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_cni::Pool;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::pod_network::{self as table, PodNetworkTable};
use nodeweir_link::pod_network::{Writer, Written};
use nodeweir_link::{Change, Netlink, Route, packet_path, pod_network, sysctl};
use nodeweir_model::pod_network::{
    Basis, Encryption, NetworkSettings, NodeState, Peer, Plan, Role, Underlay, Uplinks, plan,
};
use nodeweir_model::{Family, POD_LINK_PREFIX};
use tracing::{debug, warn};

use super::backstop::SourceBackstop;
use super::encryption::{cluster_ranges, key};
use super::install::Installer;
use super::observations::{Observations, Protected};
use super::publisher::{self, Publisher};
use crate::runtime::{Due, Inputs, ManagedTable, Pace, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::facts::{Fact, PodNetwork};
use crate::sources::nodes::{NodeChange, Nodes};
use crate::sources::past_connections::PastConnections;
use crate::sources::{Readiness, Sources};

/// Repaired after the NetworkPolicy table but before all others, since without it pods can forge their source.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(10) };

/// For more Nodes than this, one full sync is better than a commit for each.
const MOST_CHANGED_NODES: usize = 100;

/// What a full sync leaves if the kernel has taken all of its plan.
struct Settled {
    basis: Basis,
    /// The time for the next full sync.
    until: Instant,
    /// Those of the full sync. No ordinary Node has a part in them.
    problems: Vec<String>,
    /// The routes that we have written since, and whose events are still to come.
    echoes: Vec<Route>,
}

pub struct Syncer {
    settings: NetworkSettings,
    state_dir: PathBuf,
    nodes: Nodes,
    /// Since the last sync.
    changed_nodes: BTreeSet<String>,
    /// `None` if the next sync must be a full one.
    settled: Option<Settled>,
    sync_period: Duration,
    /// As of the last sync.
    own_ranges: Vec<IpNet>,
    fact: Fact<PodNetwork>,
    has_written_table: bool,
    netlink: Netlink,
    past_connections: PastConnections,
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
    sources.follow_nodes(&worker, Syncer::note_node_change);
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
        told.tell(move |this| this.note_link_change(&change));
    });
    let netlink = Netlink::open()?;
    let local_pods = sources.local_pods.as_ref().context("the registry of local pods has not started")?;
    pending.start(Syncer {
        settings,
        state_dir,
        nodes: sources.nodes.clone(),
        changed_nodes: BTreeSet::new(),
        settled: None,
        sync_period: runtime.sync_period,
        own_ranges: Vec::new(),
        fact: sources.facts.pod_network.clone(),
        has_written_table: false,
        netlink,
        past_connections: local_pods.past_connections.clone(),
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
        if ranges == self.settings.guarded_ranges {
            return Due::Never;
        }
        self.settings.guarded_ranges = ranges;
        self.unsettle()
    }

    fn unsettle(&mut self) -> Due {
        self.settled = None;
        Due::SOON
    }

    fn note_node_change(&mut self, change: NodeChange) -> Due {
        if !change.affects(|node| &node.peer) {
            return Due::Never;
        }
        if self.changed_nodes.len() == MOST_CHANGED_NODES {
            return self.unsettle();
        }
        self.changed_nodes.insert(change.name.name().into());
        Due::SOON
    }

    fn note_link_change(&mut self, change: &Change) -> Due {
        // Each write excuses one event. If another program changes the same route, that makes one more.
        if let (Change::Route(route), Some(Settled { echoes, .. })) = (change, &mut self.settled)
            && let Some(position) = echoes.iter().position(|echo| echo == route)
        {
            echoes.swap_remove(position);
            return Due::Never;
        }
        if self.is_affected_by(change) { self.unsettle() } else { Due::Never }
    }

    /// Whether the Node chooses its paths without us.
    fn is_silent(&self, name: &str, peer: &Peer) -> bool {
        let NetworkSettings { node_name, underlay, .. } = &self.settings;
        *underlay == Underlay::Auto && name != node_name && !peer.pod_ranges.is_empty() && peer.on_link.is_none()
    }

    fn note_for_doctor(
        &self,
        peers: &BTreeMap<String, Peer>,
        uplinks: &Uplinks,
        plan: Arc<Plan>,
        link_problem: Option<String>,
    ) {
        let silent = peers.iter().filter(|(name, peer)| self.is_silent(name, peer));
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
            Change::Route(route) => !comes_with_pods(route.destination) && !route.is_of_edge(),
            Change::Unknown => true,
        }
    }

    /// `None` if it takes a full sync, which also puts right what has failed here.
    fn write_changed_nodes(&mut self) -> Option<Progress> {
        let names = std::mem::take(&mut self.changed_nodes);
        let mut settled = self.settled.take()?;
        let is_damaged = packet_path::families().any(|family| self.table.is_damaged(family));
        if names.is_empty() || is_damaged || Instant::now() >= settled.until {
            return None;
        }
        for name in names {
            let outcome = self.write_node(&mut settled, &name);
            outcome.inspect_err(|error| debug!(node = name, "planning for all Nodes: {error:#}")).ok()?;
        }
        Some(Progress::Done(self.settled.insert(settled).problems.clone()))
    }

    /// In the same order as [`write_all`](Self::write_all).
    fn write_node(&mut self, settled: &mut Settled, name: &str) -> Result<()> {
        let peer = self.nodes.get(name).map(|node| node.peer.clone());
        let is_silent = peer.as_ref().is_some_and(|peer| self.is_silent(name, peer));
        let routes = pod_network::node_routes(&mut self.netlink, &peer)?;
        let plan = self.observations.lock().plan.clone();
        let update = plan.and_then(|plan| settled.basis.prepare(&plan, name, peer, routes));
        let update = update.context("the change bears on more than this Node")?;

        untie(&update.switching, &self.past_connections)?;
        for family in Family::ALL {
            let Some(change) = update.tables[family].clone() else { continue };
            if packet_path::has_family(family) {
                let table = self.table.get_mut(family).context("the table needs a load")?;
                table.change(&change).inspect_err(|_| self.table.forget(family))?;
            }
            if let Some(backstop) = &self.backstop {
                backstop.tell(move |backstop| backstop.change_plan(family, &change));
            }
        }
        settled.echoes.extend(Writer::take_steps(&mut self.netlink, &update.steps)?);

        let mut observed = self.observations.lock();
        settled.basis.apply(Arc::make_mut(observed.plan.as_mut().context("there is no plan")?), update);
        if is_silent {
            observed.silent_nodes.insert(name.into());
        } else {
            observed.silent_nodes.remove(name);
        }
        Ok(())
    }

    fn write_all(&mut self) -> Result<Progress> {
        let peers = self.nodes.peers();
        let refuse_pods =
            |error: &anyhow::Error| self.observations.lock().protected = Protected::Nothing(error.to_string());
        let mut own = self.own_node(&peers).inspect_err(refuse_pods)?;
        self.own_ranges.clone_from(&own.pod_ranges);
        let unusable = own.pod_ranges.extract_if(.., |range| !packet_path::has_family(Family::of(range.addr())));
        let mut problems: Vec<_> =
            unusable.map(|range| format!("pods get no address from {range}: the kernel has no IPv6")).collect();
        ensure!(!own.pod_ranges.is_empty(), problems.join("; "));
        let unusable_ranges = problems.len();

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

        if let Err(error) = untie(&plan.switching, &self.past_connections) {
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
            let table_inputs = table_inputs.clone();
            backstop.tell(|backstop| backstop.set_plan(table_inputs));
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
        let on_link = plan.on_link.clone();
        let settings = plan.settings.clone();
        self.publisher.tell(move |publisher| publisher.set_ready(on_link, settings, public_key.filter(|_| encrypts)));
        // An agent that is not ready stops a rolling update, before it cuts off every node.
        if let Some(problem) = link_problem {
            bail!(problem);
        }
        // Any other problem is a step that has failed.
        if problems.len() == unusable_ranges + unrouted.len() {
            self.settled = Some(Settled {
                basis: Basis::new(self.settings.clone(), own, gateways, uplinks, peers),
                until: Instant::now() + self.sync_period,
                problems: problems.clone(),
                echoes: Vec::new(),
            });
        }
        Ok(Progress::Done(problems))
    }
}

impl Reconciler for Syncer {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let outcome = self.write_changed_nodes().map_or_else(|| self.write_all(), Ok);
        // A table that has been written goes on checking sources, whatever fails later.
        if !self.has_written_table {
            self.fact.set_readiness(Readiness::Failed);
        }
        outcome
    }

    /// Nodes that keep changing must not put off the full sync.
    fn pace(&self) -> Pace {
        self.settled
            .as_ref()
            .map_or(Pace::Usual, |it| Pace::AgainIn(it.until.saturating_duration_since(Instant::now())))
    }
}

/// Lets the masqueraded connections to these destinations outlive their move to another link.
fn untie(destinations: &[IpNet], past_connections: &PastConnections) -> Result<()> {
    let ranges = HashSet::<_>::from_iter(destinations);
    let lengths = HashSet::<_>::from_iter(destinations.iter().map(IpNet::prefix_len));
    let moves =
        |ip: IpAddr| lengths.iter().flat_map(|&bits| IpNet::new(ip, bits)).any(|it| ranges.contains(&it.trunc()));
    for family in packet_path::families().filter(|family| destinations.iter().any(|it| family.has(it.addr()))) {
        let count = past_connections
            .while_writing(|announcer| Conntrack::open()?.recreate_masqueraded(family, announcer, moves))?;
        debug!(%family, count, "untied masqueraded connections from their link");
    }
    Ok(())
}
