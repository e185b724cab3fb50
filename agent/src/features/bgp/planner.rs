//! The worker that makes the plan from the BGPPeers, the Node and the other features' facts, and carries it out.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bgp::BgpTable;
use nodeweir_link::packet_path;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};

use super::assignment::{Identity, Parting};
use super::memory::{self, Memory};
use super::openings::Openings;
use super::passwords::Passwords;
use super::peers::{self, PeerObject};
use super::plan::{Plan, PlannedPeer};
use super::report::{Board, Overview, PeerView};
use super::speaker::Speaker;
use crate::options::Options;
use crate::runtime::{Due, Inputs, ManagedTable, Pace, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::api::{Node, queries};
use crate::sources::facts::{BgpRoutes, Fact};
use crate::sources::{Readiness, Sources};

pub const TABLE: TableSpec = TableSpec::named(nodeweir_kernel::bgp::TABLE);

pub struct Settings {
    pub restart_time: Duration,
    pub secret_namespace: String,
}

pub struct Planner {
    objects: BTreeMap<Name, PeerObject>,
    /// It stays when the Node is deleted.
    node: Option<Node>,
    of_services: Arc<BgpRoutes>,
    of_egress: BgpRoutes,
    /// Both together.
    routes: Arc<BgpRoutes>,
    /// The pod network is ours, and has never been ready.
    awaits_pod_network: bool,
    passwords: Passwords,
    plan: Plan,
    /// Why a BGPPeer that selects this node is not in the plan as it is written.
    problems: BTreeMap<String, String>,
    speaker: Speaker,
    table: ManagedTable<BgpTable>,
    may_have_table: bool,
    memory: Memory,
    openings: Openings,
    announced: Fact<Arc<BTreeSet<IpAddr>>>,
    reaches_router: Fact<PerFamily<bool>>,
    board: Board,
}

pub fn start(
    settings: Settings,
    board: Board,
    options: &Options,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Planner>> {
    let (worker, pending) = runtime.worker("bgp");
    sources.follow(peers::query(), &worker, |this: &mut Planner, name, object| {
        match object {
            Some(object) => this.objects.insert(name, object),
            None => this.objects.remove(&name),
        };
        Due::NOW
    });
    sources.follow(queries::own_node(&options.node_name), &worker, |this, _, node| {
        match (node, &mut this.node) {
            // A new Node may get them.
            (None, Some(deleted)) => deleted.peer.pod_ranges.clear(),
            (node, known) => *known = node,
        }
        Due::NOW
    });
    sources.follow_fact(&sources.facts.bgp_routes, &worker, |this, routes, _| {
        this.of_services = routes;
        this.join_routes()
    });
    sources.follow_fact(&sources.facts.egress_offers, &worker, |this, offers, _| {
        this.of_egress = offers.routes.clone();
        this.join_routes()
    });
    // It matters for a recalled plan. Any other is made anew from the routes.
    sources.follow_fact(&sources.facts.lost_addresses, &worker, |this, lost, _| {
        Arc::make_mut(&mut this.plan.addresses).retain(|prefix, _| !lost.contains(&prefix.addr()));
        Due::NOW
    });
    sources.follow_fact(&sources.facts.pod_network, &worker, |this, _, readiness| {
        this.awaits_pod_network &= readiness != Readiness::Ready;
        Due::NOW
    });
    let told = worker.clone();
    let on_change = Arc::new(move || told.tell(|_| Due::NOW));
    let speaker = Speaker::new(&options.node_name, settings.restart_time, on_change, sources);
    let memory = Memory::start(&options.flags.folders.state_dir, runtime)?;
    // Without our table the node has rebooted or been flushed, and so lacks the Services' rules too.
    let may_have_table = runtime.nftables.has_table(TABLE.name)?;
    let plan = if may_have_table { memory.recall(settings.restart_time) } else { Plan::default() };
    let woken = worker.clone();
    pending.start(Planner {
        objects: BTreeMap::new(),
        node: None,
        of_services: Arc::default(),
        of_egress: BgpRoutes::new(),
        routes: Arc::default(),
        awaits_pod_network: sources.facts.pod_network.is_published() && plan.pod_ranges.is_empty(),
        passwords: Passwords::new(settings.secret_namespace, sources.watcher(), move || woken.tell(|_| Due::NOW)),
        plan,
        problems: BTreeMap::new(),
        speaker,
        table: runtime.table(TABLE, &worker, |this: &mut Planner| &mut this.table),
        may_have_table,
        memory,
        openings: Openings::new(runtime.firewall.clone()),
        announced: sources.facts.announced_addresses.clone(),
        reaches_router: sources.facts.reaches_router.clone(),
        board,
    })?;
    Ok(worker)
}

impl Reconciler for Planner {
    /// Until the lists are complete, the earlier agent's plan holds.
    const WAITS_FOR_LISTS: bool = false;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        if inputs != Inputs::Incomplete {
            self.update_plan();
        }
        self.openings.update(self.plan.peers.values().map(|planned| &planned.peer));
        self.speaker.follow(&self.plan, inputs)?;
        self.publish();
        self.memory.keep(&self.plan);
        if inputs == Inputs::Incomplete {
            return Ok(Progress::Waiting);
        }
        Ok(Progress::of([self.write_table()]))
    }

    fn pace(&self) -> Pace {
        if self.plan.peers.is_empty() { Pace::Usual } else { Pace::NoLaterThan(Instant::now() + memory::PERIOD) }
    }
}

impl Planner {
    fn join_routes(&mut self) -> Due {
        self.routes = self.of_services.clone();
        if !self.of_egress.is_empty() {
            Arc::make_mut(&mut self.routes).extend(self.of_egress.clone());
        }
        Due::NOW
    }

    /// Ends all sessions for the agent's exit. The future ends when the routers know, and the plan is stored.
    pub fn part(&mut self, parting: Parting) -> impl Future<Output = ()> + Send + use<> {
        // A kubelet with a graceful shutdown stops the pods itself, before systemd does.
        let is_shutting_down = self.node.as_ref().is_some_and(|node| node.is_shutting_down);
        let parted = self.speaker.part(if is_shutting_down { Parting::SHUTDOWN } else { parting });
        let written = self.memory.writer.written();
        async { _ = tokio::join!(parted, written) }
    }

    fn update_plan(&mut self) {
        let Some(node) = &self.node else { return self.plan = Plan::default() };
        let mut selecting = Vec::from_iter(self.objects.iter().filter(|(_, it)| it.nodes.matches(&node.labels)));
        selecting.sort_by_key(|(_, object)| object.created);
        self.passwords.watch_only(&selecting.iter().filter_map(|(_, object)| object.secret.as_deref()).collect());
        self.problems.clear();
        let mut peers = BTreeMap::<String, PlannedPeer>::new();
        for (name, object) in selecting {
            let name = name.to_string();
            let planned = match self.planned(object) {
                Ok(planned) => Some(planned),
                // A bad edit, or a Secret that is out of reach, leaves a session as it was.
                Err(problem) => {
                    self.problems.insert(name.clone(), problem);
                    self.plan.peers.get(&name).cloned()
                }
            };
            let Some(planned) = planned else { continue };
            match peers.iter().find(|(_, other)| Identity::of(&other.peer) == Identity::of(&planned.peer)) {
                Some((older, _)) => _ = self.problems.insert(name, format!("BGPPeer {older} has the same router")),
                None => _ = peers.insert(name, planned),
            }
        }
        if peers.is_empty() {
            return self.plan = Plan::default();
        }
        let routes = self.routes.iter().filter_map(|(&ip, route)| Some((ip.into(), route.attributes.clone().ok()?)));
        self.plan = Plan {
            peers,
            addresses: Arc::new(routes.collect()),
            egress_addresses: self.of_egress.keys().copied().collect(),
            pod_ranges: if self.awaits_pod_network { Vec::new() } else { node.peer.pod_ranges.clone() },
            node_addresses: node.peer.addresses.clone(),
        };
    }

    fn planned(&self, object: &PeerObject) -> Result<PlannedPeer, String> {
        let mut peer = object.peer.clone()?;
        peer.password = object.secret.as_ref().map(|name| self.passwords.get(name)).transpose()?;
        Ok(PlannedPeer { peer, advertises_pod_ranges: object.advertises_pod_ranges })
    }

    fn publish(&self) {
        let addresses = self.plan.addresses.keys().map(|prefix| prefix.addr());
        let of_services = addresses.filter(|address| !self.plan.egress_addresses.contains(address));
        self.announced.publish(Arc::new(of_services.collect()), Readiness::Ready);
        if let Some(carriage) = self.speaker.carriage() {
            self.reaches_router.publish(carriage, Readiness::Ready);
        }
        let view = |name: &String| {
            let peer = self.plan.peers.get(name).map(|planned| planned.peer.clone());
            let session = peer.and_then(|peer| Some((self.speaker.condition(&peer)?, peer)));
            (name.clone(), PeerView { session, problem: self.problems.get(name).cloned() })
        };
        let is_advertised = self.plan.peers.values().any(|planned| planned.advertises_pod_ranges);
        self.board.set(Overview {
            peers: self.plan.peers.keys().chain(self.problems.keys()).map(view).collect(),
            cluster_has_peers: !self.objects.is_empty(),
            routes: self.routes.clone(),
            pod_ranges: if is_advertised { self.plan.pod_ranges.clone() } else { Vec::new() },
        });
    }

    /// A node without a router has no table.
    fn write_table(&mut self) -> Result<()> {
        if self.plan.peers.is_empty() {
            if self.may_have_table {
                Family::ALL.into_iter().try_for_each(|family| self.table.remove(family))?;
                self.may_have_table = false;
            }
            return Ok(());
        }
        self.may_have_table = true;
        for family in packet_path::families() {
            let addresses = self.routes.keys().copied().filter(|&address| family.has(address)).collect();
            let load = |nftables| BgpTable::load(nftables, family, &addresses);
            self.table.write(family, load, |table| table.update(&addresses))?;
        }
        Ok(())
    }
}
