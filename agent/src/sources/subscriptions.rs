//! Connects workers to sources.

use std::any::Any;
use std::collections::HashMap;

use anyhow::Result;
use nodeweir_link::{Change, Events};
use nodeweir_model::services::Name;

use super::api::{Api, Object, Query, Update, Watch, check_access, queries};
use super::local_pods::{LocalPods, Registry};
use super::nodes::Nodes;
use crate::options::Flags;
use crate::runtime::health::Health;
use crate::runtime::{Due, Inputs, Reconciler, Runtime, Worker};

/// The source that stands for the API server as a whole.
const SERVER: &str = "api-server";

type LinkSubscriber = Box<dyn Fn(&Change) + Send>;

/// Features subscribe here as they start. Delivery begins only at [`start`](Self::start), so none misses an event.
pub struct Sources {
    pub api: Api,
    /// `None` without our own pod network.
    pub local_pods: Option<LocalPods>,
    /// Empty unless a feature needs to watch all Nodes.
    pub nodes: Nodes,
    health: Health,
    watches: HashMap<&'static str, Box<dyn Unstarted>>,
    server_subscribers: Vec<Box<dyn Fn(Inputs) + Send + Sync>>,
    link_events: Events,
    link_subscribers: Vec<LinkSubscriber>,
}

/// A [`Watch`] of any kind.
trait Unstarted: Any {
    fn start(self: Box<Self>, api: &Api, health: &Health);
}

impl<K: Object, T: Clone + Send + 'static> Unstarted for Watch<K, T> {
    fn start(self: Box<Self>, api: &Api, health: &Health) {
        tokio::spawn(self.run(api.clone(), health.clone()));
    }
}

impl Sources {
    pub fn new(api: Api, flags: &Flags, runtime: &Runtime) -> Result<Self> {
        // Subscribed before anything reads the kernel's links, so that no change falls in between.
        let link_events = Events::open()?;
        let local_pods = flags.pod_network.then(|| Registry::start(runtime, &flags.folders.state_dir)).transpose()?;
        let health = runtime.health.clone();
        let (watches, server_subscribers, link_subscribers) = Default::default();
        let mut this = Self {
            api,
            local_pods: local_pods.clone(),
            nodes: Nodes::default(),
            health,
            watches,
            server_subscribers,
            link_events,
            link_subscribers,
        };
        local_pods.into_iter().for_each(|pods| this.on_link_change(move |change| pods.link_changed(change)));
        if flags.pod_network || flags.network_policy {
            let nodes = this.nodes.clone();
            let has_pod_network = flags.pod_network;
            this.subscribe(queries::nodes(), move |update| nodes.update(update, has_pod_network));
        }
        Ok(this)
    }

    /// Brings each object, or its deletion, to the worker, which does not sync until the first list is complete.
    pub fn follow<K: Object, T: Clone + Send + 'static, R: Reconciler>(
        &mut self,
        query: Query<K, T>,
        worker: &Worker<R>,
        set: impl Fn(&mut R, Name, Option<T>) -> Due + Clone + Send + 'static,
    ) {
        let source = query.name;
        let worker = worker.clone();
        let is_awaited = query.is_awaited;
        [source, SERVER].into_iter().for_each(|source| self.health.add_dependency(worker.name, source));
        let told = worker.clone();
        self.server_subscribers.push(Box::new(move |state| told.set_input(SERVER, state)));
        if is_awaited {
            worker.set_input(source, Inputs::Incomplete);
        }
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
        &mut self,
        query: Query<K, T>,
        subscriber: impl Fn(Update<T>) + Send + 'static,
    ) {
        let watch: &mut dyn Any = &mut **self.watches.entry(query.name).or_insert_with(|| Box::new(Watch::new(query)));
        watch.downcast_mut::<Watch<K, T>>().expect("two queries have one name").subscribers.push(Box::new(subscriber));
    }

    /// `subscriber` gets every change of a link, an address or a route, and must not block.
    pub fn on_link_change(&mut self, subscriber: impl Fn(&Change) + Send + 'static) {
        self.link_subscribers.push(Box::new(subscriber));
    }

    /// Starts the watches. The returned function delivers link events until their socket fails.
    pub fn start(self) -> impl FnOnce() -> nodeweir_link::Error + Send {
        let Self { api, health, watches, server_subscribers, link_events, link_subscribers, .. } = self;
        watches.into_values().for_each(|watch| watch.start(&api, &health));
        tokio::spawn(check_access(api, move |state, cause| {
            health.set_source(SERVER, state, cause);
            server_subscribers.iter().for_each(|subscriber| subscriber(state.into()));
        }));
        move || link_events.run(|change| link_subscribers.iter().for_each(|subscriber| subscriber(&change)))
    }
}
