//! A feature's watches of other nodes' pods. The pods reach it through the directory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use nodeweir_model::directory::PodScope;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::known::Pods;
use super::merger::WatchId;
use crate::runtime::health::{Health, SourceState};
use crate::runtime::threads::lock;
use crate::sources::api::{Api, Update, Watch, queries};

/// Hears of a list once the directory's followers have got all its pods.
type OnListed = Arc<dyn Fn(Listed) + Send + Sync>;

/// News that one watch has its first list.
pub struct Listed(WatchId);

#[derive(Clone)]
pub struct RemotePods {
    /// The name under which `status` shows these watches.
    source: &'static str,
    pods: Pods,
    api: Api,
    health: Health,
    tasks: Handle,
    on_listed: OnListed,
    open: Arc<Mutex<BTreeMap<PodScope, OpenWatch>>>,
}

struct OpenWatch {
    id: WatchId,
    state: SourceState,
    cause: Option<String>,
    is_listed: bool,
    /// The watch ends when this is dropped.
    _alive: oneshot::Sender<()>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WatchStatus {
    /// `None` for all.
    pub namespace: Option<String>,
    pub label_selector: String,
    pub state: SourceState,
}

impl RemotePods {
    pub(in crate::sources) fn new(
        source: &'static str,
        pods: Pods,
        api: Api,
        health: Health,
        on_listed: OnListed,
    ) -> Self {
        Self { source, pods, api, health, tasks: Handle::current(), on_listed, open: Arc::default() }
    }

    /// Opens and ends watches, so that just these are open. A new one of all pods begins at some time within `spread`.
    pub fn set_scopes(&self, scopes: &BTreeSet<&PodScope>, spread: Duration) {
        let mut open = lock(&self.open);
        if open.keys().eq(scopes.iter().copied()) {
            return;
        }
        open.retain(|scope, _| scopes.contains(scope));
        for &scope in scopes {
            let delay = if *scope == PodScope::ALL { spread.mul_f64(fastrand::f64()) } else { Duration::ZERO };
            open.entry(scope.clone()).or_insert_with(|| self.begin(scope.clone(), delay));
        }
        self.report(&open);
    }

    /// `None` if that watch has ended since.
    pub fn scope_of(&self, Listed(id): Listed) -> Option<PodScope> {
        lock(&self.open).iter().find(|(_, watch)| watch.id == id).map(|(scope, _)| scope.clone())
    }

    pub fn statuses(&self) -> Vec<WatchStatus> {
        let status = |(scope, watch): (&PodScope, &OpenWatch)| WatchStatus {
            namespace: scope.namespace().map(Into::into),
            label_selector: scope.label_selector(),
            state: watch.state,
        };
        lock(&self.open).iter().map(status).collect()
    }

    fn begin(&self, scope: PodScope, delay: Duration) -> OpenWatch {
        let (alive, ended) = oneshot::channel();
        let Pods { directory, merger, own_node, newest, .. } = self.pods.clone();
        let id = lock(&merger).new_watch();
        let query = queries::remote_pods(&scope, &own_node).not_older_than(newest);
        let this = self.clone();
        let reporter = Box::new(move |state, cause| this.set_state(id, &scope, state, cause));
        let pods = self.pods.clone();
        let subscriber = move |update| {
            if let Update::Set(name, pod) = update {
                lock(&pods.merger).set(id, name, pod, |it| pods.directory.apply(it));
            }
        };
        let watch = Watch::new(query, self.api.clone(), subscriber, reporter);
        self.tasks.spawn(async move {
            tokio::select! {
                () = sleep(delay).then(|()| watch.run()) => {}
                _ = ended => {}
            }
            lock(&merger).end_watch(id, |it| directory.apply(it));
        });
        OpenWatch { id, state: SourceState::Listing, cause: None, is_listed: false, _alive: alive }
    }

    fn set_state(&self, id: WatchId, scope: &PodScope, state: SourceState, cause: Option<String>) {
        let mut open = lock(&self.open);
        let Some(watch) = open.get_mut(scope).filter(|watch| watch.id == id) else { return };
        watch.state = state;
        watch.cause = cause;
        if state == SourceState::Current && !std::mem::replace(&mut watch.is_listed, true) {
            (self.on_listed)(Listed(id));
        }
        self.report(&open);
    }

    /// The source has the state of the worst watch.
    fn report(&self, open: &BTreeMap<PodScope, OpenWatch>) {
        let has_all = open.get(&PodScope::ALL).is_some_and(|watch| watch.is_listed);
        lock(&self.pods.has_all).insert(self.source, has_all);
        let worst = open.values().max_by_key(|watch| (watch.state.is_stale(), watch.state == SourceState::Listing));
        let state = worst.map_or(SourceState::Current, |watch| watch.state);
        self.health.set_source(self.source, state, worst.and_then(|watch| watch.cause.clone()));
    }
}
