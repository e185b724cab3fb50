//! The worker that decides from its inputs, writes the kernel, and only then tells other nodes and features.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::bgp::Attributes;
use nodeweir_model::egress::timing::TICK;
use nodeweir_model::egress::{EgressAddress, Message, Outbox, Plan, tunnel};
use nodeweir_model::services::Name;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::cluster::Cluster;
use super::line::{Line, Listener};
use super::memory::{Memory, Stored};
use super::openings::Openings;
use super::pods::{Residents, Sightings};
use super::stance::OwnNode;
use super::status::Findings;
use super::talks::Talks;
use super::writer::Writer;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler};
use crate::sources::Readiness;
use crate::sources::api::Need;
use crate::sources::api::queries::ApiService;
use crate::sources::facts::{BgpRoute, EgressOffers, Fact, Nomination, PodNetwork};
use crate::sources::nodes::Nodes;

/// For a node that has no route to other pods, and so no use for the tunnel yet.
const USUAL_MTU: u32 = 1500;
const API_SERVICE_PATIENCE: Duration = Duration::from_secs(2);

/// What the next sync must work out again.
pub struct Outdated {
    pub cluster: bool,
    pub pods: bool,
    pub links: bool,
}

/// What stays the same while the agent runs.
pub struct Surroundings {
    pub nodes: Nodes,
    pub pod_network: PodNetwork,
    pub cluster_ranges: Vec<IpNet>,
    pub sync_period: Duration,
    pub offers: Fact<Arc<EgressOffers>>,
    pub need: watch::Sender<Need>,
    pub tasks: Handle,
    pub listener: Listener,
}

pub struct Keeper {
    pub objects: BTreeMap<Name, EgressAddress>,
    pub api_service: Option<ApiService>,
    pub sightings: Sightings,
    pub has_leases: bool,
    pub own: OwnNode,
    pub outdated: Outdated,
    /// A sync has had complete lists.
    pub has_lists: bool,
    /// The pod network has its lists, so the API server has answered.
    pub has_reached_api: bool,
    pub cluster: Cluster,
    pub residents: Residents,
    /// `None` while the cluster has no object.
    pub talks: Option<Talks>,
    pub writer: Writer,
    pub memory: Memory,
    line: Option<Line>,
    api_service_deadline: Option<Instant>,
    /// The lowest on the way to other nodes' pods.
    pod_network_mtu: u32,
    next_reading: Instant,
    findings: Findings,
    openings: Openings,
    surroundings: Surroundings,
}

impl Keeper {
    pub fn new(
        node_name: &str,
        writer: Writer,
        memory: Memory,
        findings: Findings,
        openings: Openings,
        surroundings: Surroundings,
    ) -> Self {
        Self {
            objects: BTreeMap::new(),
            api_service: None,
            sightings: Sightings::default(),
            has_leases: false,
            own: OwnNode { name: node_name.into(), ..OwnNode::default() },
            outdated: Outdated { cluster: true, pods: true, links: true },
            has_lists: false,
            has_reached_api: false,
            cluster: Cluster::default(),
            residents: Residents::default(),
            talks: None,
            writer,
            memory,
            line: None,
            api_service_deadline: None,
            pod_network_mtu: USUAL_MTU,
            next_reading: Instant::now(),
            findings,
            openings,
            surroundings,
        }
    }

    /// Without an object, nothing but an object needs a sync.
    pub fn due(&self, due: Due) -> Due {
        if self.objects.is_empty() { Due::Never } else { due }
    }

    pub fn note_pod_change(&mut self) -> Due {
        self.outdated.pods = true;
        self.due(Due::NOW)
    }

    /// Whether it is an egress address, or the tunnel's.
    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.cluster.addresses().any(|(it, _)| it == ip) || self.talks.as_ref().is_some_and(|talks| talks.end == ip)
    }

    /// Until the lists are complete, a gateway answers from memory.
    pub fn resume(&mut self) -> Due {
        let Surroundings { tasks, listener, offers, .. } = &self.surroundings;
        match &self.memory.last {
            // No address of ours can be lost by it, so the load balancers need not wait.
            None => offers.set_readiness(Readiness::Ready),
            // After a reboot the node lacks its end, and this fails.
            Some(stored) => self.line = stored.end.and_then(|end| Line::open(end, tasks, listener.clone()).ok()),
        }
        Due::Never
    }

    pub fn hear(&mut self, from: IpAddr, messages: Vec<Message>) -> Due {
        match (&mut self.talks, &mut self.line, &self.memory.last) {
            (Some(talks), ..) if self.cluster.peers.contains(&from) => {
                messages.into_iter().for_each(|message| talks.hear(from, message));
                return Due::NOW;
            }
            (None, Some(line), Some(stored)) => {
                let answers = messages.iter().filter_map(|message| Some((from, stored.answer(from, message)?)));
                line.send(Outbox { messages: answers.collect(), ..Outbox::default() });
            }
            _ => {}
        }
        Due::Never
    }

    /// Without it, the table would reset the pods' connections to the API server. Until the table is there they leave
    /// as before, so the wait is short, unless an earlier agent has steered them already.
    fn awaits_api_service(&mut self) -> bool {
        let deadline = *self.api_service_deadline.get_or_insert_with(|| Instant::now() + API_SERVICE_PATIENCE);
        self.api_service.is_none() && self.talks.is_none() && (self.memory.last.is_some() || Instant::now() < deadline)
    }

    fn serve(&mut self) -> Result<Progress> {
        self.surroundings.need.send_if_modified(|need| std::mem::replace(need, Need::Begun) == Need::NotYet);
        if self.awaits_api_service() {
            return Ok(Progress::Waiting);
        }
        let ApiService { cluster, addresses } = self.api_service.clone().unwrap_or_default();
        ensure!(self.has_leases, "the leases have not been read");
        self.refresh(addresses)?;
        let end = tunnel::end(&self.own.object.peer.pod_ranges).context("this Node has no podCIDR")?;
        let mut talks = self.talk(end);
        let outcome = self.write_and_send(&mut talks);
        self.own.failing_since = outcome.is_err().then(|| self.own.failing_since.unwrap_or_else(Instant::now));
        self.memory.keep(Some(talks.stored()));
        self.findings.update(&self.own, &self.cluster, &talks);
        self.talks = Some(talks);
        if self.api_service.is_some() {
            self.publish(cluster);
        }
        outcome.map(|()| Progress::DONE)
    }

    fn retire(&mut self) -> Result<Progress> {
        self.surroundings.offers.publish(Arc::default(), Readiness::Ready);
        self.talks = None;
        self.line = None;
        self.cluster = Cluster::default();
        self.residents = Residents::default();
        self.outdated = Outdated { cluster: true, pods: true, links: true };
        self.findings.forget();
        self.openings.update(None);
        self.writer.remove()?;
        self.memory.keep(None);
        Ok(Progress::DONE)
    }

    fn refresh(&mut self, api_server: Vec<IpAddr>) -> Result<()> {
        let Surroundings { nodes, cluster_ranges, .. } = &self.surroundings;
        if std::mem::take(&mut self.outdated.cluster) {
            let objects = self.objects.values().cloned();
            let cluster = Cluster::new(objects, &nodes.all(), &self.own.name, cluster_ranges, api_server);
            // The first other Node may bring a tunnel.
            self.outdated.links |= self.cluster.peers.is_empty();
            self.cluster = cluster;
            self.outdated.pods = true;
        }
        if std::mem::take(&mut self.outdated.pods) {
            self.residents = self.residents.renew(&self.sightings, &self.cluster.ranking);
        }
        if self.outdated.links || Instant::now() >= self.next_reading {
            self.own.topology = self.writer.netlink.floating_topology()?;
            self.pod_network_mtu = self.read_pod_network_mtu()?;
            self.writer.read_again();
            self.outdated.links = false;
            self.next_reading = Instant::now() + self.surroundings.sync_period;
        }
        Ok(())
    }

    fn read_pod_network_mtu(&mut self) -> Result<u32> {
        let Some(end) = tunnel::end(&self.own.object.peer.pod_ranges) else { return Ok(USUAL_MTU) };
        let remote = (self.surroundings.pod_network.routed_ranges)(Family::of(end))?.remote;
        let links = self.writer.netlink.links()?;
        let used = links.iter().filter(|link| remote.iter().any(|&(_, index)| index == link.index));
        Ok(used.map(|link| link.mtu).min().unwrap_or(USUAL_MTU))
    }

    fn talk(&mut self, end: IpAddr) -> Talks {
        let mut talks = self.talks.take().filter(|talks| talks.end == end).unwrap_or_else(|| {
            // Without the tunnel the node has rebooted, and is no gateway any more.
            let has_tunnel = self.writer.netlink.link(tunnel::LINK).is_ok_and(|link| link.is_some());
            Talks::resume(end, self.memory.last.clone().filter(|_| has_tunnel).unwrap_or_default())
        });
        let echoes = self.line.as_mut().map(Line::take_echoes).unwrap_or_default();
        talks.advance(&self.own, &self.cluster, &self.residents, &echoes);
        talks
    }

    /// `None` if this node has no part in any address.
    fn plan(&self, talks: &Talks) -> Option<Plan> {
        let client = |end: &IpAddr| Some((*end, self.cluster.ends.get(end)?.pod_ranges.clone()));
        (!talks.liaisons.is_empty() || !self.residents.profiles.is_empty()).then(|| Plan {
            end: talks.end,
            port: self.surroundings.pod_network.tunnel_port,
            mtu: tunnel::mtu(talks.end, self.pod_network_mtu),
            own_ranges: self.own.object.peer.pod_ranges.clone(),
            inside: self.cluster.inside.clone(),
            peers: self.cluster.peers.clone(),
            pods: self.residents.profiles.clone(),
            lanes: talks.lanes(&self.own),
            clients: Arc::new(talks.clients.iter().filter_map(client).collect()),
        })
    }

    /// A claim leaves only after the kernel has what it promises.
    fn write_and_send(&mut self, talks: &mut Talks) -> Result<()> {
        let outbox = std::mem::take(&mut talks.outbox);
        let plan = self.plan(talks);
        self.openings.update(plan.as_ref());
        let Some(plan) = plan else {
            if let Some(mut line) = self.line.take() {
                line.send(outbox);
            }
            return self.writer.remove();
        };
        self.writer.write(plan, &self.own, &self.residents)?;
        let Surroundings { tasks, listener, .. } = &self.surroundings;
        let line = self.line.take().filter(|line| line.end == talks.end);
        let line = line.map_or_else(|| Line::open(talks.end, tasks, listener.clone()), Ok)?;
        self.line.insert(line).send(outbox);
        Ok(())
    }

    fn publish(&self, cluster_identity: u32) {
        let mut offers = EgressOffers::default();
        offers.nominations.cluster = cluster_identity;
        for (address, object) in self.cluster.addresses() {
            if let Some(stance) = self.own.in_election(address, object, &self.cluster) {
                offers.nominations.addresses.insert(address, Nomination { services: [].into(), stance });
            }
            if object.uses_bgp {
                let is_gateway = self.talks.as_ref().is_some_and(|talks| talks.holds(address));
                let attributes = is_gateway.then(Arc::<Attributes>::default).ok_or("it is not the address's gateway");
                offers.routes.insert(address, BgpRoute { services: [].into(), attributes });
            }
        }
        self.surroundings.offers.publish(offers.into(), Readiness::Ready);
    }
}

impl Reconciler for Keeper {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        self.has_lists = true;
        if self.objects.is_empty() {
            return self.retire();
        }
        let outcome = self.serve();
        // Other features' addresses need not wait, unless an empty offer would give up one of ours.
        if outcome.is_err() && self.memory.last.iter().flat_map(Stored::held).next().is_none() {
            self.surroundings.offers.set_readiness(Readiness::Failed);
        }
        outcome
    }

    fn pace(&self) -> Pace {
        // A sync that fails early makes no tick.
        let not_past = |time: Instant| if time > Instant::now() { time } else { Instant::now() + TICK };
        let tick = self.talks.as_ref().and_then(Talks::next_tick).map(not_past);
        let deadline = self.api_service_deadline.filter(|&time| time > Instant::now());
        tick.or(deadline).map_or(Pace::Usual, Pace::NoLaterThan)
    }
}
