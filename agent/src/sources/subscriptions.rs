//! Connects workers to sources.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_link::{Change, Events, Route};
use nodeweir_model::services::Name;

use super::address_resolver::AddressResolver;
use super::api::{Api, Object, Query, Update, check_liveness, queries};
use super::directory::{Directory, DirectoryEvent, ObjectChange};
use super::endpoints::{Endpoints, SliceChange};
use super::fact::{Fact, Readiness};
use super::facts::Facts;
use super::local_pods::{LocalPods, Reading};
use super::nodes::{self, NodeChange, Nodes};
use super::pods::{Listed, PodChange, PodLookup, Pods, RemotePods};
use super::watcher::Watcher;
use super::watches::Watches;
use crate::options::Options;
use crate::runtime::health::Health;
use crate::runtime::known_links::KnownLinks;
use crate::runtime::{Due, Inputs, Reconciler, Runtime, Scope, Subscribers, Worker};

/// The source that stands for the API server as a whole.
const SERVER: &str = "api-server";

/// Features subscribe here as they start. A worker that follows a source does not sync until it has heard all that
/// the source has, unless the method says otherwise.
#[derive(Clone)]
pub struct Sources {
    pub api: Api,
    pub facts: Facts,
    /// `None` without our own pod network.
    pub local_pods: Option<LocalPods>,
    pub pods: Pods,
    pub nodes: Nodes,
    pod_lookup: PodLookup,
    endpoints: Endpoints,
    /// It owns the subscriptions that are made through these `Sources`.
    scope: Scope,
    health: Health,
    watches: Watches,
    server_subscribers: Subscribers<Inputs>,
    link_subscribers: Subscribers<Change>,
}

impl Sources {
    pub fn new(api: Api, facts: Facts, options: &Options, runtime: &Runtime) -> Result<Self> {
        let scope = runtime.scope.clone();
        let watches = Watches::default();
        let local_pods = match facts.pod_network.get() {
            Some(_) => Some(LocalPods::start(runtime, &options.flags.folders.state_dir)?),
            None => None,
        };
        let pods = Pods::new(&options.node_name, &watches, &scope);
        let this = Self {
            local_pods,
            pod_lookup: PodLookup::new(pods.clone(), api.clone()),
            pods,
            nodes: Nodes::new(&options.node_name, &facts, &api, &watches, runtime),
            api,
            endpoints: Endpoints::new(options, &facts, &watches, &scope),
            facts,
            scope,
            health: runtime.health.clone(),
            watches,
            server_subscribers: Subscribers::default(),
            link_subscribers: Subscribers::default(),
        };
        if let Some(local_pods) = this.local_pods.clone() {
            this.on_link_change(move |change| local_pods.link_changed(change));
        }
        Ok(this)
    }

    /// The same sources, for one start of a feature.
    pub fn within(&self, scope: &Scope) -> Self {
        Self { scope: scope.clone(), ..self.clone() }
    }

    pub fn address_resolver(&self) -> AddressResolver {
        AddressResolver {
            local_pods: self.local_pods.clone(),
            pods: self.pods.clone(),
            lookup: self.pod_lookup.clone(),
            nodes: self.nodes.clone(),
        }
    }

    pub fn watcher(&self) -> Watcher {
        Watcher::new(self.api.clone())
    }

    /// Brings each object, or its deletion, to the worker.
    pub fn follow<K: Object, T: Clone + Send + 'static, R: Reconciler>(
        &self,
        query: Query<K, T>,
        worker: &Worker<R>,
        set: impl Fn(&mut R, Name, Option<T>) -> Due + Clone + Send + Sync + 'static,
    ) {
        let source = query.name;
        let is_awaited = query.is_awaited;
        self.add_dependency(worker, source);
        if is_awaited {
            worker.set_input(source, Inputs::Incomplete);
        }
        let worker = worker.clone();
        self.subscribe(query, move |update| match update {
            Update::Set(name, object) => {
                let set = set.clone();
                worker.tell(move |reconciler| set(reconciler, name, object));
            }
            Update::State(state) if is_awaited => worker.set_input(source, state),
            Update::State(_) => {}
        });
    }

    /// `subscriber` runs on the async thread, and must not block. Queries of one name share one watch.
    pub fn subscribe<K: Object, T: Clone + Send + 'static>(
        &self,
        query: Query<K, T>,
        subscriber: impl Fn(Update<T>) + Send + Sync + 'static,
    ) {
        self.watches.subscribe(&self.scope, query, subscriber);
    }

    /// The worker waits for the local pods, and also hears of the pods that any feature has asked to be watched.
    pub fn follow_pods<R: Reconciler>(&self, worker: &Worker<R>, set: fn(&mut R, PodChange) -> Due) {
        self.follow_directory(&self.pods.directory, worker, |_| true, set);
    }

    /// Lets a follower of the pods ask for other nodes' pods. `note_listed` comes after the last pod of a scope's list.
    pub fn remote_pods<R: Reconciler>(&self, worker: &Worker<R>, note_listed: fn(&mut R, Listed) -> Due) -> RemotePods {
        self.watch_pods(queries::REMOTE_PODS, self.api.clone(), worker, note_listed)
    }

    /// As [`remote_pods`](Self::remote_pods), for a second follower. Its watches are the source of this name, and have
    /// a connection of their own.
    pub fn remote_pods_apart<R: Reconciler>(
        &self,
        source: &'static str,
        worker: &Worker<R>,
        note_listed: fn(&mut R, Listed) -> Due,
    ) -> RemotePods {
        self.watch_pods(source, self.api.on_second_connection(), worker, note_listed)
    }

    fn watch_pods<R: Reconciler>(
        &self,
        source: &'static str,
        api: Api,
        worker: &Worker<R>,
        note_listed: fn(&mut R, Listed) -> Due,
    ) -> RemotePods {
        self.health.add_dependency(worker.name, source);
        let worker = worker.clone();
        let on_listed = Arc::new(move |listed| worker.tell(move |reconciler| note_listed(reconciler, listed)));
        let remote_pods = RemotePods::new(source, self.pods.clone(), api, self.health.clone(), on_listed);
        let stopped = remote_pods.clone();
        self.scope.on_stop(move || stopped.set_scopes(&[].into(), Duration::ZERO));
        remote_pods
    }

    pub fn follow_nodes<R: Reconciler>(
        &self,
        worker: &Worker<R>,
        set: impl Fn(&mut R, NodeChange) -> Due + Clone + Send + Sync + 'static,
    ) {
        self.health.add_dependency(worker.name, nodes::READS);
        self.follow_directory(&self.nodes.directory, worker, |_| true, set);
    }

    /// As [`follow_nodes`](Self::follow_nodes), but the worker does not wait for the first list.
    pub fn follow_nodes_unawaited<R: Reconciler>(&self, worker: &Worker<R>, set: fn(&mut R, NodeChange) -> Due) {
        self.add_dependency(worker, self.nodes.directory.source);
        let worker = worker.clone();
        self.nodes.directory.follow(&self.scope, move |event| {
            if let DirectoryEvent::Changed(change) = event {
                worker.tell(move |reconciler| set(reconciler, change));
            }
        });
    }

    /// Only a feature that publishes [`ServiceProxy`](super::facts::ServiceProxy) may count on getting all slices.
    pub fn follow_endpoints<R: Reconciler>(&self, worker: &Worker<R>, set: fn(&mut R, SliceChange) -> Due) {
        self.follow_directory(&self.endpoints.0, worker, |_| true, set);
    }

    /// The worker also hears of a slice that has just left the Service.
    pub fn follow_endpoints_of<R: Reconciler>(
        &self,
        service: Name,
        worker: &Worker<R>,
        set: impl Fn(&mut R, SliceChange) -> Due + Clone + Send + Sync + 'static,
    ) {
        let is_wanted = move |SliceChange { old, new, .. }: &SliceChange| {
            [old, new].into_iter().flatten().any(|timed| timed.slice.service == service)
        };
        self.follow_directory(&self.endpoints.0, worker, is_wanted, set);
    }

    /// Does nothing without our own pod network.
    pub fn follow_local_pods<R: Reconciler>(&self, worker: &Worker<R>, set: fn(&mut R, Reading) -> Due) {
        if let Some(local_pods) = &self.local_pods {
            local_pods.follow(&self.scope, worker, set);
        }
    }

    /// The worker does not sync while the fact is pending. It hears nothing of a fact that no feature publishes.
    pub fn follow_fact<T: Clone + PartialEq + Send + 'static, R: Reconciler>(
        &self,
        fact: &Fact<T>,
        worker: &Worker<R>,
        set: fn(&mut R, T, Readiness) -> Due,
    ) {
        fact.follow(&self.scope, worker, set);
    }

    /// `subscriber` gets every change of a link, an address or a route, and must not block.
    pub fn on_link_change(&self, subscriber: impl Fn(&Change) + Send + Sync + 'static) {
        self.link_subscribers.add(&self.scope, move |change| subscriber(&change));
    }

    /// For a worker that keeps [`KnownLinks`], and that also wants to hear of each route.
    pub fn follow_links<R: Reconciler>(
        &self,
        worker: &Worker<R>,
        links: fn(&mut R) -> &mut KnownLinks,
        note_route: fn(&mut R, Route) -> Due,
    ) {
        let worker = worker.clone();
        self.on_link_change(move |change| match change {
            Change::Link(_) => worker.tell(|_| KnownLinks::DUE),
            &Change::Route(route) => worker.tell(move |reconciler| note_route(reconciler, route)),
            Change::Address(_) => {}
            Change::Unknown => worker.tell(move |reconciler| {
                links(reconciler).touch_all();
                KnownLinks::DUE
            }),
        });
    }

    fn follow_directory<T: Clone + PartialEq + Send + Sync + 'static, R: Reconciler>(
        &self,
        directory: &Directory<T>,
        worker: &Worker<R>,
        is_wanted: impl Fn(&ObjectChange<T>) -> bool + Send + Sync + 'static,
        set: impl Fn(&mut R, ObjectChange<T>) -> Due + Clone + Send + Sync + 'static,
    ) {
        let source = directory.source;
        self.add_dependency(worker, source);
        let worker = worker.clone();
        directory.follow(&self.scope, move |event| match event {
            DirectoryEvent::Changed(change) if is_wanted(&change) => {
                let set = set.clone();
                worker.tell(move |reconciler| set(reconciler, change));
            }
            DirectoryEvent::Changed(_) => {}
            DirectoryEvent::State(state) => worker.set_input(source, state),
        });
    }

    /// The worker is stale while its source is, and while the API server is.
    fn add_dependency<R: Reconciler>(&self, worker: &Worker<R>, source: &'static str) {
        self.health.add_dependency(worker.name, source);
        self.health.add_dependency(worker.name, SERVER);
        let worker = worker.clone();
        self.server_subscribers.add(&self.scope, move |state| worker.set_input(SERVER, state));
    }

    /// Starts the watches that have been asked for since the last call. Call it on the async thread.
    pub fn start_watches(&self) {
        self.watches.start(&self.api, &self.health);
    }

    /// Finds out for ever whether the API server answers.
    pub async fn check_server(self) {
        check_liveness(self.api.clone(), &self.pods.own_node, |state, cause| {
            self.health.set_source(SERVER, state, cause);
            self.server_subscribers.notify(state.into());
        })
        .await;
    }

    /// Blocks until the socket fails.
    pub fn deliver_link_events(&self, events: Events) -> nodeweir_link::Error {
        events.run(|change| self.link_subscribers.notify(change))
    }
}
