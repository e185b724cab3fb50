//! The pods that the watches have brought, by name and by address.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ahash::HashMap;
use ipnet::IpNet;
use nodeweir_model::directory::{Identity, Pod};
use nodeweir_model::services::Name;

use super::merger::Merger;
use crate::runtime::Scope;
use crate::runtime::threads::lock;
use crate::sources::api::{NewestVersion, Update, queries};
use crate::sources::directory::{Directory, ObjectChange};
use crate::sources::watches::Watches;

pub type PodChange = ObjectChange<Arc<Pod>>;

/// The pods whose status lists each address. There can be several, since an old pod's status may lag.
type Claimants = HashMap<IpAddr, Vec<Name>>;

/// It is empty unless a feature follows it.
#[derive(Clone)]
pub struct Pods {
    pub(in crate::sources) directory: Directory<Arc<Pod>>,
    /// Lock it only after the directory.
    claimants: Arc<Mutex<Claimants>>,
    /// Lock it before the directory.
    pub(super) merger: Arc<Mutex<Merger>>,
    /// How far any watch of pods has come.
    pub(super) newest: NewestVersion,
    /// For each source, whether one of its watches has listed all of the cluster's pods.
    pub(super) has_all: Arc<Mutex<HashMap<&'static str, bool>>>,
    pub(in crate::sources) own_node: Arc<str>,
}

impl Pods {
    pub(in crate::sources) fn new(node_name: &str, watches: &Watches, scope: &Scope) -> Self {
        let merger = Arc::<Mutex<Merger>>::default();
        let newest = NewestVersion::default();
        let query = queries::local_pods(node_name).not_older_than(newest.clone());
        let watches = watches.clone();
        let watch_scope = scope.clone();
        let merging = merger.clone();
        let directory = Directory::fed_by(query.name, move |directory| {
            let watch = lock(&merging).new_watch();
            watches.subscribe(&watch_scope, query, move |update| match update {
                Update::Set(name, pod) => lock(&merging).set(watch, name, pod, |it| directory.apply(it)),
                Update::State(state) => directory.apply(Update::State(state)),
            });
        });
        let claimants = Arc::<Mutex<Claimants>>::default();
        let indexed = claimants.clone();
        directory.index(scope, move |change| index(&mut lock(&indexed), &change));
        Self { directory, claimants, merger, newest, has_all: Arc::default(), own_node: node_name.into() }
    }

    pub async fn wait_for_list(&self) {
        self.directory.wait_for_list().await;
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Pod>> {
        self.directory.read(|pods| pods.get(name).cloned())
    }

    /// The pod by whose name the address goes.
    pub fn at(&self, ip: IpAddr) -> Option<Name> {
        self.claimants_of(ip).into_iter().max_by_key(Identity::rank).map(|claimant| claimant.name)
    }

    /// Each address in these ranges that a pod's status lists, with that pod.
    pub fn listed_in(&self, ranges: &[IpNet]) -> Vec<(IpAddr, Identity)> {
        let is_wanted = |ip: &IpAddr| ranges.iter().any(|range| range.contains(ip));
        let addresses: Vec<IpAddr> = lock(&self.claimants).keys().copied().filter(is_wanted).collect();
        let listings = |ip| self.claimants_of(ip).into_iter().map(move |claimant| (ip, claimant));
        addresses.into_iter().flat_map(listings).collect()
    }

    fn claimants_of(&self, ip: IpAddr) -> Vec<Identity> {
        self.directory.read(|pods| {
            let identity = |name: &Name| Some(Identity { name: name.clone(), pod: pods.get(name)?.clone() });
            lock(&self.claimants).get(&ip).into_iter().flatten().filter_map(identity).collect()
        })
    }
}

fn index(claimants: &mut Claimants, PodChange { name, old, new }: &PodChange) {
    for ip in old.as_ref().map_or(&[][..], |pod| &pod.addresses) {
        let Some(names) = claimants.get_mut(ip) else { continue };
        names.retain(|other| other != name);
        if names.is_empty() {
            claimants.remove(ip);
        }
    }
    for &ip in new.as_ref().map_or(&[][..], |pod| &pod.addresses) {
        claimants.entry(ip).or_insert_with(|| Vec::with_capacity(1)).push(name.clone());
    }
}
