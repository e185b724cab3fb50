//! Health as kube-proxy defines it for `/livez` and `/healthz`: no change of Services has waited too long for the
//! kernel. The API server's state has no part in it, since a restart would not bring that server back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Family;
use serde::Serialize;

use super::threads::lock;

#[derive(Clone)]
pub struct ProxyHealth {
    timeout: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    eligible: bool,
    /// When the oldest change that no sync has picked up was queued.
    queued: Option<Instant>,
    families: BTreeMap<Family, FamilyState>,
}

#[derive(Default)]
struct FamilyState {
    updated: Option<Timestamp>,
    /// When the oldest change that no sync has written was queued.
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

impl ProxyHealth {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, state: Arc::default() }
    }

    pub fn set_eligible(&self, eligible: bool) {
        lock(&self.state).eligible = eligible;
    }

    pub fn queued(&self) {
        let state = &mut *lock(&self.state);
        // Before the first sync a change waits for the API server's lists, and not for the kernel.
        if !state.families.is_empty() {
            state.queued.get_or_insert_with(Instant::now);
        }
    }

    /// Marks each of `families` as behind, until its sync has written the queued changes.
    pub fn sync_began(&self, families: impl Iterator<Item = Family>) {
        let state = &mut *lock(&self.state);
        let since = state.queued.take().unwrap_or_else(Instant::now);
        for family in families {
            state.families.entry(family).or_default().behind.get_or_insert(since);
        }
    }

    pub fn synced(&self, family: Family) {
        lock(&self.state).families.insert(family, FamilyState { updated: Some(Timestamp::now()), behind: None });
    }

    /// For `/livez`.
    pub fn liveness(&self) -> Report {
        self.report(None)
    }

    /// For `/healthz`, which also fails while the Node is being deleted.
    pub fn liveness_and_eligibility(&self) -> Report {
        let is_eligible = lock(&self.state).eligible;
        self.report(Some(is_eligible))
    }

    fn report(&self, node_eligible: Option<bool>) -> Report {
        let state = lock(&self.state);
        let now = Timestamp::now();
        let format = |time: Option<Timestamp>| time.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let family = |(family, progress): (&Family, &FamilyState)| {
            let healthy = progress.behind.or(state.queued).is_none_or(|since| since.elapsed() < self.timeout);
            (family.name(), FamilyReport { last_updated: format(progress.updated), healthy })
        };
        let status: BTreeMap<_, _> = state.families.iter().map(family).collect();
        let mut report = Report {
            last_updated: format(Some(now)),
            current_time: format(Some(now)),
            node_eligible,
            healthy: status.values().all(|family| family.healthy),
            status,
        };
        if !report.passes() {
            report.last_updated = format(state.families.values().filter_map(|progress| progress.updated).max());
        }
        report
    }
}
