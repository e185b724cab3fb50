//! Probes a few other Nodes now and then, for the metrics.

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
        let mut sample = Vec::from_iter(others.extract_if(.., |it| failures_of(&it.node.name) > 0));
        sample.sort_by_key(|it| std::cmp::Reverse(failures_of(&it.node.name)));
        others.extend(sample.split_off(sample.len().min(SAMPLE / 2)));
        others.truncate(SAMPLE - sample.len());
        sample.extend(others);

        let mut outcomes = BTreeMap::new();
        for Probed { node, condition, .. } in probes::probe(sample, pod_mtu)? {
            let worst = outcomes.entry(node.name).or_insert(Outcome::Reachable);
            *worst = Outcome::of(condition).max(*worst);
        }
        // Every agent would ask the API server in every round of a partition, so it asks ever more seldom.
        let is_due = |name: &str| failures_of(name) == 0 || failures_of(name).is_power_of_two();
        let silent = outcomes.iter().filter(|(name, outcome)| **outcome == Outcome::Unreachable && is_due(name));
        let down = self.nodes.down_among(silent.map(|(name, _)| name.as_str()));
        let sighting = |(name, &outcome): (&String, &Outcome)| {
            let outcome = if down.contains(name.as_str()) { Outcome::NotReady } else { outcome };
            let failures = if outcome > Outcome::NotReady { failures_of(name) + 1 } else { 0 };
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
    let failing = round.iter().filter(|(_, it)| it.failures > 0).map(|(name, it)| {
        Sample::gauge("peer_probe_failures", "The rounds in a row in which this Node has failed", it.failures.into())
            .by("peer", name)
            .by("result", it.outcome.name())
    });
    Outcome::ALL.map(count).into_iter().chain(failing).collect()
}
