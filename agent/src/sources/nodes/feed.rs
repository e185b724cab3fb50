//! Puts each Node together from the watch's metadata and the last whole version, and reads whole Nodes when that is due.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::HashMap;
use anyhow::{Context, Result};
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::directory::Labels;
use nodeweir_model::services::Name;
use tokio::sync::Notify;
use tokio::time::{timeout, timeout_at};
use tracing::warn;

use super::reads::{Cause, Reads};
use crate::runtime::Backoff;
use crate::runtime::health::{Health, SourceState};
use crate::runtime::threads::lock;
use crate::sources::api::queries::{self, NodeQuery, NodeReport};
use crate::sources::api::{Api, Detail, NewestVersion, Node, Update};
use crate::sources::directory::Directory;

/// The source that stands for the reads of whole Nodes.
pub const READS: &str = "node-reads";
/// One request costs the server as much as this many Nodes in a list.
const NODES_PER_REQUEST: usize = 10;
/// A Node gets its addresses and ranges within this many seconds, if it ever does.
const YOUTH: i64 = 300;
/// A little over the API server's own limit on a request.
const DEADLINE: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeptLabels {
    All,
    None,
}

#[derive(Clone)]
pub struct Feed {
    directory: Directory<Arc<Node>>,
    labels: KeptLabels,
    /// Lock it before the directory.
    state: Arc<Mutex<State>>,
    has_reads: Arc<Notify>,
}

#[derive(Default)]
struct State {
    reads: Reads,
    /// The Nodes of which we have only metadata. They enter the directory once they have been read.
    unread: HashMap<Name, Node>,
    /// The Nodes that are being read, without those that have come whole since.
    reading: BTreeSet<Name>,
    /// Some Node has a pod range. Otherwise no new Node will get one.
    has_ranges: bool,
    /// The agent's own Node, once its own watch has brought it. That watch has all of it at once.
    own: Option<Name>,
}

impl Feed {
    pub fn new(directory: Directory<Arc<Node>>, labels: KeptLabels) -> Self {
        Self { directory, labels, state: Arc::default(), has_reads: Arc::default() }
    }

    pub fn apply_own(&self, update: Update<Node>) {
        if let Update::Set(name, node) = update {
            let mut state = lock(&self.state);
            state.own = Some(name.clone());
            self.set_whole(&mut state, name, node);
        }
    }

    pub fn apply(&self, update: Update<NodeReport>) {
        let mut state = lock(&self.state);
        match update {
            Update::State(inputs) => self.directory.apply(Update::State(inputs)),
            Update::Set(name, _) if state.own.as_ref() == Some(&name) => {}
            Update::Set(name, None) => self.set_whole(&mut state, name, None),
            Update::Set(name, Some((Detail::Whole, node))) => self.set_whole(&mut state, name, Some(node)),
            Update::Set(name, Some((Detail::Metadata, node))) => self.set_metadata(&mut state, name, node),
        }
    }

    fn set_whole(&self, state: &mut State, name: Name, node: Option<Node>) {
        state.has_ranges |= node.as_ref().is_some_and(|node| !node.peer.pod_ranges.is_empty());
        state.reads.remove(&name);
        state.unread.remove(&name);
        state.reading.remove(&name);
        self.share(name, node);
    }

    fn set_metadata(&self, state: &mut State, name: Name, node: Node) {
        let cause = match self.held(&name).filter(|held| held.uid == node.uid) {
            Some(held) => {
                let is_incomplete = held.addresses.is_empty() || state.has_ranges && held.peer.pod_ranges.is_empty();
                let is_forming = is_incomplete && Timestamp::now().as_second() < held.peer.created + YOUTH;
                let cause = if is_forming { Some(Cause::Certain) } else { Cause::of(&held, &node) };
                self.share(name.clone(), Some(node.with_body_of(&held)));
                cause
            }
            None => {
                state.unread.insert(name.clone(), node);
                Some(Cause::Certain)
            }
        };
        if let Some(cause) = cause {
            state.reads.add(name, cause, self.count(), Instant::now());
            self.has_reads.notify_one();
        }
    }

    /// Only the watch brings metadata, so that it stays in order.
    fn set_body(&self, name: Name, whole: &Node) {
        let mut state = lock(&self.state);
        if !state.reading.remove(&name) {
            return;
        }
        let metadata = state.unread.get(&name).cloned().or_else(|| self.held(&name).map(Arc::unwrap_or_clone));
        if let Some(metadata) = metadata.filter(|it| it.uid == whole.uid) {
            state.unread.remove(&name);
            self.share(name, Some(metadata.with_body_of(whole)));
        }
    }

    fn held(&self, name: &Name) -> Option<Arc<Node>> {
        self.directory.read(|nodes| nodes.get(name).cloned())
    }

    fn count(&self) -> usize {
        self.directory.read(|nodes| nodes.len())
    }

    fn share(&self, name: Name, node: Option<Node>) {
        let trim =
            |node| if self.labels == KeptLabels::All { node } else { Node { labels: Labels::default(), ..node } };
        self.directory.apply(Update::Set(name, node.map(trim).map(Arc::new)));
    }

    /// `newest` is how far the watch has come.
    pub async fn keep_reading(self, api: Api, newest: NewestVersion, health: Health) {
        let mut backoff = Backoff::of_api_server();
        loop {
            let names = {
                let mut state = lock(&self.state);
                let due = state.reads.take_due(Instant::now());
                state.reading.extend(due);
                state.reading.clone()
            };
            let outcome = self.read(&api, &newest, &names).await;
            if let Err(error) = outcome {
                let cause = format!("cannot read a Node that has changed: {error:#}");
                if backoff.is_new(&cause) && !api.is_unreachable() {
                    warn!("{cause}; will retry");
                }
                health.set_source(READS, SourceState::Stale, Some(cause));
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            health.set_source(READS, SourceState::Current, None);
            let next_time = lock(&self.state).reads.next_time();
            match next_time {
                Some(time) => _ = timeout_at(time.into(), self.has_reads.notified()).await,
                None => self.has_reads.notified().await,
            }
        }
    }

    async fn read(&self, api: &Api, newest: &NewestVersion, names: &BTreeSet<Name>) -> Result<()> {
        let queries: Vec<NodeQuery> = if names.len() > 1 + self.count() / NODES_PER_REQUEST {
            vec![queries::nodes()]
        } else {
            names.iter().map(|name| queries::node_named(name.name())).collect()
        };
        for query in queries {
            let found = timeout(DEADLINE, query.not_older_than(newest.clone()).list(api)).await;
            for (name, (_, node)) in found.context("the API server does not answer")?? {
                self.set_body(name, &node);
            }
        }
        // The rest are gone, as the watch is about to show.
        lock(&self.state).reading.clear();
        Ok(())
    }
}
