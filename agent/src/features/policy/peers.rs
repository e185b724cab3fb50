//! Watches the other nodes' pods that policies can match, and lets a change through once it has them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nodeweir_model::policy::{AddressSource, Backlog, Planner};

use crate::declaration::Row;
use crate::runtime::Runtime;
use crate::runtime::metrics::Sample;
use crate::sources::api::Detail;
use crate::sources::nodes::Nodes;
use crate::sources::pods::{Listed, RemotePods, WatchStatus};

/// Each Node of the cluster adds this to the time over which the agents spread their lists of all pods.
const SPREAD: Duration = Duration::from_millis(20);

/// `E` is what applies a change.
pub struct Peers<E> {
    pub backlog: Backlog<E>,
    /// `None` in a test without an API server.
    watches: Option<PeerWatches>,
}

pub struct PeerWatches {
    pods: RemotePods,
    nodes: Nodes,
    held_changes: Arc<AtomicU64>,
}

impl PeerWatches {
    pub fn new(pods: RemotePods, nodes: Nodes, runtime: &Runtime) -> Self {
        let held_changes = Arc::<AtomicU64>::default();
        let held = held_changes.clone();
        let measured = pods.clone();
        runtime.metrics.on_scrape(move || {
            let watches = measured.statuses();
            let count = |scope, is_counted: fn(&&WatchStatus) -> bool| {
                let count = watches.iter().filter(is_counted).count() as u64;
                Sample::gauge("pod_watches", "Open watches of other nodes' pods", count).by("scope", scope)
            };
            vec![
                count("namespace", |it| it.namespace.is_some()),
                count("labels", |it| it.namespace.is_none() && !it.label_selector.is_empty()),
                count("all", |it| it.namespace.is_none() && it.label_selector.is_empty()),
                Sample::gauge("policy_held_changes", "Changes that wait for a list of pods", held.load(Relaxed)),
            ]
        });
        Self { pods, nodes, held_changes }
    }
}

impl<E> Peers<E> {
    pub fn new(address_source: AddressSource, watches: Option<PeerWatches>) -> Self {
        Self { backlog: Backlog::new(address_source), watches }
    }

    pub fn note_listed(&mut self, listed: Listed) {
        if let Some(scope) = self.watches.as_ref().and_then(|watches| watches.pods.scope_of(listed)) {
            self.backlog.scopes.note_listed(&scope);
        }
    }

    /// As [`Backlog::release`].
    pub fn release(&mut self, planner: &Planner) -> Vec<E> {
        let released = self.backlog.release(planner, Instant::now());
        if let Some(PeerWatches { pods, nodes, held_changes }) = &self.watches {
            // A cluster policy reaches every node at once, and unlike a tenant's it can afford to wait.
            let spread =
                if self.backlog.holds_cluster_policy() { SPREAD * nodes.count() as u32 } else { Duration::ZERO };
            pods.set_scopes(&self.backlog.scopes.iter().collect(), spread);
            held_changes.store(self.backlog.len() as u64, Relaxed);
            // A rule must not miss the new address of a Node whose agent does not tell of it.
            nodes.set_detail(if planner.names_nodes() { Detail::Whole } else { Detail::Metadata });
        }
        released
    }

    pub fn problem(&self) -> Option<String> {
        self.backlog.is_overdue(Instant::now()).then(|| {
            "changes of policies wait for the API server to list the pods that a cluster policy matches".into()
        })
    }
}

impl Row for WatchStatus {
    const HEADINGS: &[&str] = &["WATCHED PODS", "LABELS", "STATE"];

    fn cells(&self) -> Vec<String> {
        let namespace = self.namespace.as_ref().map_or("in all namespaces".into(), |it| format!("in {it}"));
        let labels = if self.label_selector.is_empty() { "any" } else { &self.label_selector };
        vec![namespace, labels.into(), format!("{:?}", self.state)]
    }
}
