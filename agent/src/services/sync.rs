//! The loop that turns events into commits.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::rivals;
use nodeweir_link::Netlink;
use nodeweir_model::Family;
use nodeweir_model::services::{Changes, Conflict};
use tracing::{debug, error, info, warn};

use super::facts::Facts;
use super::health_checks::HealthChecks;
use super::localhost::Localhost;
use super::table::Table;
use super::{Message, NAME};
use crate::agent::Agent;
use crate::api::Kind;
use crate::flows::Flows;
use crate::observe::SyncKind;
use crate::worker::{self, Backoff, Complaint};

/// Lets a program finish its changes, and keeps two that fight over a table from spinning.
const REPAIR_DELAY: Duration = Duration::from_millis(50);

pub struct Syncer {
    agent: Arc<Agent>,
    facts: Facts,
    tables: Vec<(Table, Complaint)>,
    flows: Flows,
    health_checks: HealthChecks,
    localhost: Localhost,
    netlink: Netlink,
    has_planned: bool,
    has_taken_over: bool,
}

impl Syncer {
    pub fn new(agent: &Arc<Agent>, families: &[Family]) -> anyhow::Result<Self> {
        Ok(Self {
            agent: agent.clone(),
            facts: Facts::default(),
            tables: families.iter().map(|&family| (Table::new(family), Complaint::default())).collect(),
            flows: Flows::start(agent)?,
            health_checks: HealthChecks::new(agent, families),
            localhost: Localhost::new(agent, families),
            netlink: Netlink::open()?,
            has_planned: false,
            has_taken_over: false,
        })
    }

    pub(super) fn run(mut self, events: &Receiver<Message>) {
        let (period, least) = (self.agent.options.sync_period, self.agent.options.min_sync_period);
        let mut backoff = Backoff::up_to(period);
        let mut next_sweep = Instant::now() + period;
        let (mut earliest, mut latest) = (Instant::now(), next_sweep);
        loop {
            worker::receive(events, latest).for_each(|event| self.take(event));
            if self.facts.disturbed {
                earliest = Instant::now() + REPAIR_DELAY;
            }
            while Instant::now() < earliest {
                worker::receive(events, earliest).for_each(|event| self.take(event));
            }
            if Instant::now() >= next_sweep {
                self.sweep();
                next_sweep = Instant::now() + period;
            }
            let started = Instant::now();
            (earliest, latest) = match self.sync() {
                Outcome::Idle | Outcome::Written if self.facts.is_complete() && self.facts.planner.has_more() => {
                    (started, started)
                }
                Outcome::Idle => (earliest, next_sweep),
                Outcome::Written => {
                    backoff.reset();
                    (started + least, next_sweep)
                }
                Outcome::Failed => {
                    let retry = Instant::now() + backoff.fail();
                    (retry, retry)
                }
            };
        }
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Event(event) => self.facts.learn(event),
            Message::Question(ask) => ask(&self.facts, &self.tables.iter().map(|(table, _)| table).collect::<Vec<_>>()),
        }
    }

    /// Once ours are in place, so that every connection finds rules.
    fn take_over(&self) {
        for (table, _) in &self.tables {
            match rivals::kube_proxy(&self.agent.nftables, table.family, true) {
                Ok(places) => places.iter().for_each(|place| info!("removed kube-proxy's rules from {place}")),
                Err(error) => warn!("{error}; kube-proxy's rules stay, behind ours"),
            }
        }
    }

    fn sync(&mut self) -> Outcome {
        let (agent, complete) = (self.agent.clone(), self.facts.is_complete());
        agent.health.sync_began(self.tables.iter().map(|(table, _)| table.family).filter(|_| complete));
        let disturbed = std::mem::take(&mut self.facts.disturbed);
        if !complete {
            return Outcome::Idle;
        }
        agent.metrics.sync_began();
        if disturbed {
            agent.repairing(nodeweir_kernel::services::TABLE);
            self.tables.iter_mut().for_each(|(table, _)| table.distrust());
        }
        let planning = Instant::now();
        let changes = self.plan();
        let planning = planning.elapsed();

        let mut outcome = Outcome::Idle;
        for (table, complaint) in &mut self.tables {
            let (family, started) = (table.family, Instant::now());
            match table.sync(&agent, &self.facts, &changes.routes, &self.flows) {
                Ok(kind) => {
                    let elapsed = planning + started.elapsed();
                    match kind {
                        Some(SyncKind::Full) => info!(%family, ?elapsed, "wrote all Services"),
                        Some(SyncKind::Partial) => debug!(%family, ?elapsed, "wrote changed Services"),
                        None => {}
                    }
                    complaint.clear();
                    agent.health.synced(family);
                    agent.metrics.synced(family, kind.map(|kind| (kind, elapsed)), self.facts.planner.starved(family));
                    for (_, triggered) in self.facts.triggers.extract_if(.., |(of, _)| *of == family) {
                        agent
                            .metrics
                            .programmed(family, Timestamp::now().duration_since(triggered).as_secs_f64().max(0.0));
                    }
                    outcome = outcome.max(kind.map_or(Outcome::Idle, |_| Outcome::Written));
                }
                Err(error) => {
                    if complaint.is_new(&error.to_string()) {
                        error!("{error}; will retry");
                    }
                    agent.health.record(NAME, false, Some(error.to_string()));
                    agent.metrics.sync_failed(family);
                    outcome = Outcome::Failed;
                }
            }
        }
        // Both families' tables may refuse one Service.
        let refusals = self.tables.iter_mut().flat_map(|(table, _)| table.take_refusals());
        let refusals: BTreeMap<_, _> = refusals.map(|refusal| (refusal.object.clone(), refusal)).collect();
        refusals.into_values().for_each(|refusal| self.facts.planner.take_back(refusal));
        self.facts.triggers.clear();
        self.localhost.update(&changes.routes);
        self.health_checks.update(changes.health_checks, &self.facts);
        if outcome != Outcome::Failed {
            if !std::mem::replace(&mut self.has_taken_over, true) {
                self.take_over();
            }
            agent.health.record(NAME, true, None);
        }
        outcome
    }

    fn plan(&mut self) -> Changes {
        if self.facts.addresses.is_none() {
            self.facts.addresses = self.addresses().inspect_err(|error| warn!("{error}")).ok();
        }
        if !self.has_planned {
            self.facts.api_server = self.agent.api.addresses();
        }
        let node = self.facts.local_node(&self.agent.options);
        self.facts.planner.set_node(node);
        // The first load must have every Service, or it would remove rules that traffic needs.
        let planner = &mut self.facts.planner;
        let changes =
            if std::mem::replace(&mut self.has_planned, true) { planner.plan_a_turn() } else { planner.plan() };
        self.agent.metrics.conflicts.inc_by(changes.conflicts.len() as u64);
        // Two Services can clash on thousands of addresses and ports.
        let mut told = HashSet::new();
        for conflict in changes.conflicts.iter().filter(|it| told.insert((&it.owner, &it.loser))) {
            let Conflict { frontend, owner, loser } = conflict;
            warn!(%frontend, %owner, %loser, "two Services claim one address and port; the owner keeps it");
            self.agent.api.report_conflict(conflict);
        }
        for refusal in &changes.refusals {
            error!(service = %refusal.object, "{}; the Service keeps its last good rules", refusal.cause);
            self.agent.metrics.service_refusals.inc();
            self.agent.api.report_refusal(Kind::Service, refusal);
        }
        self.agent.health.set_refused(Kind::Service.name(), planner.refusals());
        changes
    }

    /// Without link-local addresses, which change with every pod.
    fn addresses(&mut self) -> Result<Vec<IpAddr>, nodeweir_link::Error> {
        let mut addresses: Vec<_> = self.netlink.addresses()?.iter().map(|address| address.net.addr()).collect();
        addresses.retain(|ip| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        addresses.sort_unstable();
        addresses.dedup();
        Ok(addresses)
    }

    fn sweep(&mut self) {
        for (table, _) in &mut self.tables {
            if let Err(error) = table.sweep() {
                warn!("{error}");
                self.agent.metrics.cleanup_failed(table.family);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Idle,
    Written,
    Failed,
}
