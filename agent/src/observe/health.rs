//! kube-proxy's notion of health: no change has waited too long for the kernel.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::{Family, Refusal};
use serde::{Deserialize, Serialize};

use crate::worker::lock;

pub struct Health {
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    eligible: bool,
    /// Since when a change has waited for a sync to begin.
    queued: Option<Instant>,
    families: BTreeMap<Family, Progress>,
    features: BTreeMap<&'static str, FeatureState>,
    refused: BTreeMap<&'static str, Refused>,
}

/// The objects of one kind whose rules are refused.
#[derive(Clone)]
pub struct Refused {
    pub count: usize,
    /// The first hundred by name.
    pub some: Vec<Refusal>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FeatureState {
    pub state: Condition,
    pub last_sync: Option<Timestamp>,
    pub last_error: Option<String>,
    pub last_error_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Condition {
    #[default]
    Starting,
    Ready,
    Degraded,
    Unavailable,
}

#[derive(Default)]
struct Progress {
    updated: Option<Timestamp>,
    /// Since when a change has waited for a sync to succeed.
    behind: Option<Instant>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    last_updated: String,
    current_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_eligible: Option<bool>,
    pub healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyReport {
    last_updated: String,
    healthy: bool,
}

impl Report {
    pub fn passes(&self) -> bool {
        self.healthy && self.node_eligible != Some(false)
    }
}

impl Health {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, state: Mutex::default() }
    }

    pub fn set_eligible(&self, eligible: bool) {
        lock(&self.state).eligible = eligible;
    }

    pub fn queued(&self) {
        lock(&self.state).queued.get_or_insert_with(Instant::now);
    }

    /// What was queued is now the business of each of `families`.
    pub fn sync_began(&self, families: impl Iterator<Item = Family>) {
        let state = &mut *lock(&self.state);
        let since = state.queued.take().unwrap_or_else(Instant::now);
        for family in families {
            state.families.entry(family).or_default().behind.get_or_insert(since);
        }
    }

    pub fn synced(&self, family: Family) {
        lock(&self.state).families.insert(family, Progress { updated: Some(Timestamp::now()), behind: None });
    }

    /// The agent is not ready until `feature` has synced.
    pub fn expect(&self, feature: &'static str) {
        lock(&self.state).features.entry(feature).or_default();
    }

    pub fn record(&self, feature: &'static str, synced: bool, problem: Option<String>) {
        let (mut state, now) = (lock(&self.state), Timestamp::now());
        let feature = state.features.entry(feature).or_default();
        feature.state = match (synced, &problem) {
            (true, None) => Condition::Ready,
            (false, _) if feature.last_sync.is_none() => Condition::Starting,
            _ => Condition::Degraded,
        };
        feature.last_sync = synced.then_some(now).or(feature.last_sync);
        if problem.is_some() {
            (feature.last_error, feature.last_error_time) = (problem, Some(now));
        }
    }

    /// `feature` cannot work on this node, and the rest goes on without it.
    pub fn give_up(&self, feature: &'static str, problem: String) {
        let state = FeatureState {
            state: Condition::Unavailable,
            last_sync: None,
            last_error: Some(problem),
            last_error_time: Some(Timestamp::now()),
        };
        lock(&self.state).features.insert(feature, state);
    }

    pub fn features(&self) -> BTreeMap<&'static str, FeatureState> {
        lock(&self.state).features.clone()
    }

    pub fn set_refused(&self, kind: &'static str, refusals: impl ExactSizeIterator<Item = Refusal>) {
        let refused = Refused { count: refusals.len(), some: refusals.take(100).collect() };
        lock(&self.state).refused.insert(kind, refused);
    }

    pub fn refused(&self) -> BTreeMap<&'static str, Refused> {
        lock(&self.state).refused.clone()
    }

    pub fn starting(&self) -> Vec<&'static str> {
        self.features().into_iter().filter(|(_, it)| it.state == Condition::Starting).map(|(name, _)| name).collect()
    }

    pub fn report(&self, with_node: bool) -> Report {
        let (state, now) = (lock(&self.state), Timestamp::now());
        let format = |time: Option<Timestamp>| time.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let family = |(family, progress): (&Family, &Progress)| {
            let healthy = progress.behind.or(state.queued).is_none_or(|since| since.elapsed() < self.timeout);
            (family.name(), FamilyReport { last_updated: format(progress.updated), healthy })
        };
        let status: BTreeMap<_, _> = state.families.iter().map(family).collect();
        let mut report = Report {
            last_updated: format(Some(now)),
            current_time: format(Some(now)),
            node_eligible: with_node.then_some(state.eligible),
            healthy: status.values().all(|family| family.healthy),
            status,
        };
        if !report.passes() {
            report.last_updated = format(state.families.values().filter_map(|progress| progress.updated).max());
        }
        report
    }
}
