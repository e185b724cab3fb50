//! The controller's copy of the cluster, from its watches and from the answers to its own writes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use nodeweir_model::load_balancer::Cluster;
use nodeweir_model::services::Name;
use nodeweir_objects::{AddressLease, EgressAddress, Service};
use tokio::sync::Notify;

use super::objects;
use crate::options::parse_ip;
use crate::runtime::health::Health;
use crate::runtime::threads::lock;
use crate::runtime::{Inputs, Scope};
use crate::sources::Watches;
use crate::sources::api::{Api, Object, Query, Update, load_balancers, queries};

#[derive(Clone, Default)]
pub struct View {
    cluster: Arc<Mutex<Cluster>>,
    /// The watches that have not finished their first list, or are broken.
    lagging: Arc<Mutex<BTreeSet<&'static str>>>,
    pub changed: Arc<Notify>,
    /// It owns the subscriptions.
    scope: Scope,
}

impl View {
    pub fn watch(api: &Api) -> Self {
        let this = Self::default();
        this.scope.launch();
        let watches = Watches::default();
        let services = Query::new("services", |service: Service, _| objects::applicant(&service));
        let leases =
            Query::new("addressleases", |lease: AddressLease, _| Some(objects::lease(lease))).custom(Vec::new());
        this.follow(&watches, load_balancers::pools(), |cluster, name, pool| set(&mut cluster.pools, name, pool));
        this.follow(&watches, services, |cluster, name, service| set(&mut cluster.services, name, service));
        this.follow(&watches, leases, |cluster, name, lease| {
            objects::leased_address(name.name()).is_some_and(|address| set(&mut cluster.leases, address, lease))
        });
        this.follow(&watches, queries::namespaces(), |cluster, name, namespace| {
            set(&mut cluster.namespaces, name, namespace.map(|it| it.labels))
        });
        this.follow(&watches, queries::nodes(), |cluster, name, node| {
            set(&mut cluster.nodes, name, node.map(|(_, node)| objects::node_addresses(node)))
        });
        this.follow(&watches, queries::service_ranges(), |cluster, name, ranges| {
            set(&mut cluster.service_ranges, name, ranges)
        });
        this.follow(&watches, egress_addresses(), |cluster, name, addresses| {
            set(&mut cluster.egress_addresses, name, addresses)
        });
        watches.start(api, &Health::default());
        this
    }

    /// `apply` says whether it has changed anything.
    fn follow<K: Object, T: Clone + Send + 'static>(
        &self,
        watches: &Watches,
        query: Query<K, T>,
        apply: fn(&mut Cluster, Name, Option<T>) -> bool,
    ) {
        let source = query.name;
        let is_awaited = query.is_awaited;
        lock(&self.lagging).extend(is_awaited.then_some(source));
        let this = self.clone();
        watches.subscribe(&self.scope, query, move |update| {
            let has_changed = match update {
                Update::Set(name, object) => apply(&mut this.cluster(), name, object),
                Update::State(Inputs::Current) => lock(&this.lagging).remove(source),
                Update::State(_) => is_awaited && lock(&this.lagging).insert(source),
            };
            if has_changed {
                this.changed.notify_one();
            }
        });
    }

    pub fn is_current(&self) -> bool {
        lock(&self.lagging).is_empty()
    }

    pub fn cluster(&self) -> MutexGuard<'_, Cluster> {
        lock(&self.cluster)
    }
}

fn egress_addresses() -> Query<EgressAddress, Vec<IpAddr>> {
    let addresses = |object: EgressAddress| object.spec.addresses.iter().flat_map(|text| parse_ip(text)).collect();
    Query::new("egressaddresses", move |object, _| Some(addresses(object))).custom(Vec::new())
}

/// Says whether that is a change.
pub fn set<K: Ord, T: PartialEq>(all: &mut BTreeMap<K, T>, key: K, new: Option<T>) -> bool {
    let has_changed = all.get(&key) != new.as_ref();
    match new {
        Some(new) => all.insert(key, new),
        None => all.remove(&key),
    };
    has_changed
}
