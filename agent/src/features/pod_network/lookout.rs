//! Probes a few other Nodes now and then, for the metrics.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nodeweir_model::pod_network::reachability::Reachability;
use tracing::debug;

use super::observations::Observations;
use super::probes::{self, Probed};
use crate::runtime::Runtime;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::sources::nodes::Nodes;

/// The Nodes that a round probes. Up to half are those that have failed the last, so that an alert can wait for them.
const SAMPLE: usize = 8;

/// The alert waits for one more.
const FAILURES_BEFORE_ASKING: u32 = 4;

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Reachable,
    NotReady,
    Narrow,
    Unreachable,
}

impl Outcome {
    const ALL: [Self; 4] = [Self::Reachable, Self::NotReady, Self::Narrow, Self::Unreachable];

    fn of(condition: Reachability) -> Self {
        match condition {
            Reachability::Works | Reachability::WorksUnmeasured => Self::Reachable,
            Reachability::Narrow { .. } => Self::Narrow,
            Reachability::PodsAreSilent | Reachability::AllIsSilent => Self::Unreachable,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Reachable => "reachable",
            Self::NotReady => "not-ready",
            Self::Narrow => "too-narrow",
            Self::Unreachable => "unreachable",
        }
    }
}

#[derive(Clone, Copy)]
struct Sighting {
    outcome: Outcome,
    /// In a row.
    failures: u32,
}

/// By the Node's name.
type Round = BTreeMap<String, Sighting>;

struct Lookout {
    own_name: String,
    observations: Observations,
    nodes: Nodes,
}

pub fn start(
    own_name: &str,
    period: Duration,
    observations: Observations,
    nodes: Nodes,
    runtime: &Runtime,
) -> Result<()> {
    let last = Arc::new(Mutex::new(Round::new()));
    let measured = last.clone();
    runtime.metrics.on_scrape(move || samples(&lock(&measured)));
    let lookout = Lookout { own_name: own_name.into(), observations, nodes };
    runtime.scope.thread("lookout", move || {
        loop {
            std::thread::sleep(period);
            let before = lock(&last).clone();
            let round = lookout.look(&before).inspect_err(|error| debug!("cannot probe other Nodes: {error:#}"));
            *lock(&last) = round.unwrap_or_default();
        }
    })
}

impl Lookout {
    fn look(&self, before: &Round) -> Result<Round> {
        let failures_of = |name: &str| before.get(name).map_or(0, |it| it.failures);
        let Some(plan) = self.observations.lock().plan.clone() else { return Ok(Round::new()) };
        let pod_mtu = plan.pod_mtu;
        let mut others = probes::candidates(&self.own_name, &plan, &self.nodes.all())?;
        drop(plan);
        // A Node that has never had an agent may have no use for its pod range, as a virtual one has none.
        others.retain(|it| it.node.object.peer.on_link.is_some());
        let mut sample = Vec::from_iter(others.extract_if(.., |it| failures_of(&it.node.name) > 0));
        sample.sort_by_key(|it| {
            (before[&it.node.name].outcome == Outcome::NotReady, Reverse(failures_of(&it.node.name)))
        });
        others.extend(sample.split_off(sample.len().min(SAMPLE / 2)));
        others.truncate(SAMPLE - sample.len());
        sample.extend(others);

        let mut outcomes = BTreeMap::new();
        for Probed { node, condition, .. } in probes::probe(sample, pod_mtu)? {
            let worst = outcomes.entry(node.name).or_insert(Outcome::Reachable);
            *worst = Outcome::of(condition).max(*worst);
        }
        // In a partition, all agents would ask the API server without end. So they ask late, and ever more seldom.
        let is_due = |name: &str| failures_of(name) >= FAILURES_BEFORE_ASKING && failures_of(name).is_power_of_two();
        let silent = outcomes.iter().filter(|(name, outcome)| **outcome == Outcome::Unreachable && is_due(name));
        let down = self.nodes.down_among(silent.map(|(name, _)| name.as_str()));
        // The last answer holds until the next is due.
        let is_down = |name: &str| {
            down.contains(name) || before.get(name).is_some_and(|it| it.outcome == Outcome::NotReady) && !is_due(name)
        };
        let sighting = |(name, &outcome): (&String, &Outcome)| {
            let outcome = if outcome == Outcome::Unreachable && is_down(name) { Outcome::NotReady } else { outcome };
            let failures = if outcome == Outcome::Reachable { 0 } else { failures_of(name) + 1 };
            (name.clone(), Sighting { outcome, failures })
        };
        Ok(outcomes.iter().map(sighting).collect())
    }
}

fn samples(round: &Round) -> Vec<Sample> {
    let count = |outcome: Outcome| {
        let nodes = round.values().filter(|it| it.outcome == outcome).count() as u64;
        Sample::gauge("probed_nodes", "The other Nodes that the last round has probed", nodes)
            .by("result", outcome.name())
    };
    let failing = round.iter().filter(|(_, it)| it.outcome > Outcome::NotReady).map(|(name, it)| {
        Sample::gauge("peer_probe_failures", "The rounds in a row in which this Node has failed", it.failures.into())
            .by("peer", name)
            .by("result", it.outcome.name())
    });
    Outcome::ALL.map(count).into_iter().chain(failing).collect()
}
