//! This node's pods, with their labels, and what the objects mean for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use nodeweir_model::Family;
use nodeweir_model::directory::{Labels, Pod};
use nodeweir_model::egress::{Conflict, Profile, Ranking, Selection, Subject};
use nodeweir_model::services::Name;

use crate::sources::local_pods::{LocalPod, Snapshot};

/// What the sources have shown.
#[derive(Default)]
pub struct Sightings {
    pub leases: Arc<Snapshot>,
    pub pods: BTreeMap<Name, Arc<Pod>>,
    pub namespaces: BTreeMap<String, Labels>,
}

/// A pod that holds a lease.
#[derive(Clone)]
pub struct Resident {
    pub name: Name,
    pub link: u32,
    pub addresses: Vec<IpAddr>,
    pub subject: Subject,
}

#[derive(Default)]
pub struct Residents {
    /// By the name of their link.
    pub all: BTreeMap<String, Resident>,
    /// By the addresses of the selected ones.
    pub profiles: Arc<BTreeMap<IpAddr, Profile>>,
    /// How many pods use each egress address.
    pub users: BTreeMap<IpAddr, usize>,
    /// By the name of the object that loses.
    pub conflicts: BTreeMap<String, Conflict>,
}

impl Sightings {
    /// The name under which the lease is held, and the pod if the API server shows it.
    fn identify(&self, local: &LocalPod) -> Option<(Name, Option<&Pod>)> {
        let Some(holder) = &local.holder else {
            let lists_address = |pod: &Pod| pod.addresses.iter().any(|ip| local.addresses.contains(ip));
            let newest = self.pods.iter().filter(|(_, pod)| lists_address(pod)).max_by_key(|(_, pod)| pod.created);
            return newest.map(|(name, pod)| (name.clone(), Some(&**pod)));
        };
        let pod = self.pods.get(&holder.pod).filter(|pod| holder.is(&holder.pod, pod));
        Some((holder.pod.clone(), pod.map(|pod| &**pod)))
    }
}

impl Residents {
    /// A pod keeps its last labels until DEL, since it may run on after its object has gone.
    pub fn renew(&self, sightings: &Sightings, ranking: &Ranking) -> Self {
        let mut new = Self::default();
        for (link_name, local) in sightings.leases.live_pods() {
            let link = local.link_index.unwrap_or_default();
            let earlier = self.all.get(link_name).filter(|earlier| earlier.link == link);
            let identity = sightings.identify(local).or_else(|| Some((earlier?.name.clone(), None)));
            let Some((name, pod)) = identity else { continue };
            let last = earlier.map(|earlier| earlier.subject.clone()).unwrap_or_default();
            let subject = Subject {
                namespace: sightings.namespaces.get(name.namespace()).cloned().or(last.namespace),
                pod: pod.map(|pod| pod.labels.clone()).or(last.pod),
            };
            new.add(link_name, Resident { name, link, addresses: local.addresses.clone(), subject }, ranking);
        }
        new
    }

    fn add(&mut self, link_name: &str, resident: Resident, ranking: &Ranking) {
        let selection = Selection::of(&resident.subject, ranking);
        for &ip in &resident.addresses {
            let profile = selection.profile(Family::of(ip));
            for address in BTreeSet::from_iter(profile.addresses()) {
                *self.users.entry(address).or_default() += 1;
            }
            if !profile.0.is_empty() {
                Arc::make_mut(&mut self.profiles).insert(ip, profile);
            }
        }
        for (loser, winner) in selection.losers() {
            let conflict = || Conflict { winner: winner.name.clone(), pod: resident.name.to_string() };
            self.conflicts.entry(loser.name.clone()).or_insert_with(conflict);
        }
        self.all.insert(link_name.into(), resident);
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.all.values().flat_map(|resident| resident.addresses.iter().copied()).collect()
    }

    pub fn at(&self, ip: IpAddr) -> Option<&Resident> {
        self.all.values().find(|resident| resident.addresses.contains(&ip))
    }

    /// The links of the selected pods, by their indexes.
    pub fn selected_links(&self) -> BTreeMap<u32, &str> {
        let selected = self.all.iter().filter(|(_, it)| it.addresses.iter().any(|ip| self.profiles.contains_key(ip)));
        selected.map(|(name, resident)| (resident.link, name.as_str())).collect()
    }
}
