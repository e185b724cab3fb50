//! What the workers and the sources report about themselves. `status`, `/readyz` and the metrics are derived from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Refusal;
use serde::{Deserialize, Serialize};

use super::metrics::Sample;
use super::threads::lock;

/// The most refused objects of one kind that `status` lists.
const LISTED_REFUSALS: usize = 100;

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    features: BTreeMap<&'static str, FeatureStatus>,
    sources: BTreeMap<&'static str, SourceStatus>,
    /// Each worker's sources.
    dependencies: BTreeMap<&'static str, BTreeSet<&'static str>>,
    /// The source without which a feature has nothing to do.
    prerequisites: BTreeMap<&'static str, &'static str>,
    /// For each kind, the number of refused objects, and up to `LISTED_REFUSALS` of them.
    refused: BTreeMap<&'static str, (usize, Vec<Refusal>)>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FeatureStatus {
    pub state: FeatureState,
    pub last_sync: Option<Timestamp>,
    pub last_error: Option<String>,
    pub last_error_time: Option<Timestamp>,
    /// Its last sync has failed as a whole, and not only for some object.
    #[serde(default)]
    pub failing: bool,
    /// For a feature that is unavailable.
    #[serde(skip)]
    pub remedy: Option<&'static str>,
}

impl FeatureStatus {
    /// What is wrong with the feature now, unless that is only its stale data.
    pub fn own_problem(&self) -> Option<&str> {
        let has_problem = !matches!(self.state, FeatureState::Ready | FeatureState::Waiting);
        self.last_error.as_deref().filter(|error| has_problem && !error.starts_with(Staleness::LEAD))
    }

    fn note_problem(&mut self, problem: String) {
        self.state = if self.last_sync.is_some() { FeatureState::Degraded } else { FeatureState::Starting };
        self.last_error = Some(problem);
        self.last_error_time = Some(Timestamp::now());
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum FeatureState {
    #[default]
    Starting,
    Ready,
    Degraded,
    Unavailable,
    /// The cluster lacks an API that the feature needs, which is no problem.
    Waiting,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SourceStatus {
    pub state: SourceState,
    pub since: Timestamp,
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum SourceState {
    Listing,
    Current,
    Stale,
    /// Stale, because the API server rejects our credentials or our rights.
    Refused,
    /// The cluster does not serve this kind.
    Absent,
}

impl SourceState {
    pub fn is_stale(self) -> bool {
        matches!(self, Self::Stale | Self::Refused)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Staleness {
    pub since: Timestamp,
    pub cause: String,
}

impl Staleness {
    const LEAD: &str = "the data from the API server is stale";

    /// Nodes with one problem then have one text, which the kubectl plugin prints once.
    pub fn without_time(&self) -> String {
        format!("{}: {}", Self::LEAD, self.cause)
    }

    /// The staleness of the source that has been stale the longest.
    fn of<'a>(sources: impl Iterator<Item = &'a SourceStatus>) -> Option<Self> {
        let oldest = sources.filter(|source| source.state.is_stale()).min_by_key(|source| source.since)?;
        Some(Self { since: oldest.since, cause: oldest.cause.clone().unwrap_or_default() })
    }
}

impl fmt::Display for Staleness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} since {:.0}: {}", Self::LEAD, self.since, self.cause)
    }
}

impl Health {
    /// The agent is not ready until `feature` has synced.
    pub fn expect(&self, feature: &'static str) {
        lock(&self.0).features.entry(feature).or_default();
    }

    /// `problem` is about one object, and has not stopped the sync.
    pub fn record_sync(&self, feature: &'static str, problem: Option<String>) {
        let mut state = lock(&self.0);
        let feature = state.features.entry(feature).or_default();
        feature.last_sync = Some(Timestamp::now());
        feature.state = FeatureState::Ready;
        feature.failing = false;
        if let Some(problem) = problem {
            feature.note_problem(problem);
        }
    }

    pub fn record_failure(&self, feature: &'static str, problem: String) {
        let mut state = lock(&self.0);
        let feature = state.features.entry(feature).or_default();
        feature.failing = true;
        feature.note_problem(problem);
    }

    /// Call when a feature that was unavailable has started. Its workers report from now on.
    pub fn forget(&self, feature: &'static str) {
        lock(&self.0).features.remove(feature);
    }

    /// `feature` cannot work on this node, and the others go on without it.
    pub fn set_unavailable(&self, feature: &'static str, problem: String, remedy: &'static str) {
        let status = FeatureStatus {
            state: FeatureState::Unavailable,
            last_sync: None,
            last_error: Some(problem),
            last_error_time: Some(Timestamp::now()),
            failing: true,
            remedy: Some(remedy),
        };
        lock(&self.0).features.insert(feature, status);
    }

    /// `feature` is not Ready while `source` is stale.
    pub fn add_dependency(&self, feature: &'static str, source: &'static str) {
        lock(&self.0).dependencies.entry(feature).or_default().insert(source);
    }

    /// `feature` is Waiting while `source` is absent.
    pub fn add_prerequisite(&self, feature: &'static str, source: &'static str) {
        lock(&self.0).prerequisites.insert(feature, source);
    }

    pub fn set_source(&self, source: &'static str, state: SourceState, cause: Option<String>) {
        let sources = &mut lock(&self.0).sources;
        // Keep an outage's start time even if its cause changes.
        let ongoing = sources.get(source).filter(|old| old.state == state || old.state.is_stale() && state.is_stale());
        let since = ongoing.map_or_else(Timestamp::now, |old| old.since);
        sources.insert(source, SourceStatus { state, since, cause });
    }

    pub fn set_refused(&self, kind: &'static str, refusals: impl ExactSizeIterator<Item = Refusal>) {
        let refused = (refusals.len(), refusals.take(LISTED_REFUSALS).collect());
        lock(&self.0).refused.insert(kind, refused);
    }

    pub fn features(&self) -> BTreeMap<&'static str, FeatureStatus> {
        let state = lock(&self.0);
        let mut features = state.features.clone();
        for (name, feature) in &mut features {
            let prerequisite = state.prerequisites.get(name).and_then(|it| state.sources.get(it));
            if let Some(SourceStatus { state: SourceState::Absent, since, cause }) = prerequisite {
                feature.state = FeatureState::Waiting;
                feature.last_error = cause.clone();
                feature.last_error_time = Some(*since);
                continue;
            }
            let sources = state.dependencies.get(name).into_iter().flatten().filter_map(|it| state.sources.get(it));
            let Some(stale) = Staleness::of(sources) else { continue };
            // Staleness must not hide the feature's own error.
            if feature.state == FeatureState::Ready || feature.last_error.is_none() {
                feature.last_error = Some(stale.to_string());
                feature.last_error_time = Some(stale.since);
            }
            if feature.state == FeatureState::Ready {
                feature.state = FeatureState::Degraded;
            }
        }
        features
    }

    pub fn starting(&self) -> Vec<&'static str> {
        lock(&self.0).features.iter().filter(|(_, it)| it.state == FeatureState::Starting).map(|it| *it.0).collect()
    }

    pub fn sources(&self) -> BTreeMap<&'static str, SourceStatus> {
        lock(&self.0).sources.clone()
    }

    pub fn staleness(&self) -> Option<Staleness> {
        Staleness::of(lock(&self.0).sources.values())
    }

    /// The refused objects, each with its Kubernetes kind.
    pub fn refused(&self) -> Vec<(&'static str, Refusal)> {
        lock(&self.0)
            .refused
            .iter()
            .flat_map(|(&kind, (_, some))| some.iter().map(move |it| (kind, it.clone())))
            .collect()
    }

    pub(super) fn samples(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for (name, it) in self.features() {
            let ready = matches!(it.state, FeatureState::Ready | FeatureState::Waiting).into();
            samples.push(
                Sample::gauge("feature_ready", "Whether the feature has no problem now", ready).by("feature", name),
            );
        }
        for (name, SourceStatus { state, since, .. }) in self.sources() {
            let seconds = if state.is_stale() { Timestamp::now().duration_since(since).as_secs().max(1) } else { 0 };
            let both = [
                Sample::gauge(
                    "source_stale_seconds",
                    "How long a watch of the API server has been stale",
                    seconds as u64,
                ),
                Sample::gauge("source_state", "The state of a watch of the API server", 1)
                    .by("state", &format!("{state:?}")),
            ];
            samples.extend(both.map(|sample| sample.by("source", name)));
        }
        for (kind, &(count, _)) in &lock(&self.0).refused {
            samples.push(
                Sample::gauge("refused_objects", "Objects whose rules are refused now", count as u64).by("kind", kind),
            );
        }
        samples
    }
}

#[test]
fn a_stale_source_degrades_only_the_features_that_read_it() {
    let health = Health::default();
    for (feature, source) in [("policy", "pods"), ("services", "slices")] {
        health.record_sync(feature, None);
        health.add_dependency(feature, source);
    }
    let states = || health.features().values().map(|it| it.state).collect::<Vec<_>>();
    health.set_source("slices", SourceState::Absent, None);
    health.set_source("pods", SourceState::Stale, Some("down".into()));
    let began = health.staleness().unwrap().since;
    health.set_source("pods", SourceState::Refused, Some("forbidden".into()));
    assert_eq!(health.staleness().map(|it| (it.since, it.cause)), Some((began, "forbidden".into())));
    assert_eq!(states(), [FeatureState::Degraded, FeatureState::Ready]);
    health.set_source("pods", SourceState::Current, None);
    assert_eq!(states(), [FeatureState::Ready; 2]);
}
