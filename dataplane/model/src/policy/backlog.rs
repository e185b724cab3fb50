//! Holds a change back until the pods that it makes a policy match have been listed.
//!
//! So the kernel goes from one complete set of rules to the next. Changes keep their order within a namespace, and
//! against those of the cluster policies that select it, since a policy that replaces another must not come after its
//! deletion.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use super::planner::Needs;
use super::{Planner, Prospect};
use crate::directory::{OpenScopes, PodScope};
use crate::services::Name;

/// After this, a NetworkPolicy's change goes ahead, and allows each peer only once it has been listed. A cluster policy
/// waits however long it takes, since without the list its denials would hit every pod, or none.
const PATIENCE: Duration = Duration::from_secs(10);
/// The key of the needs that belong to no namespace.
const WHOLE_CLUSTER: &str = "";

/// Who gives pods their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressSource {
    OurPlugin,
    /// It may give out an address that another pod still shows, and only a watch of all pods reveals that.
    AnotherPlugin,
}

struct Held<E> {
    prospect: Prospect,
    event: E,
    since: Instant,
}

/// `E` is what applies a change to the planner.
pub struct Backlog<E> {
    pub scopes: OpenScopes,
    address_source: AddressSource,
    held: Vec<Held<E>>,
    /// By namespace, for what is applied and what is held.
    needs: BTreeMap<Box<str>, Needs>,
    /// The namespaces whose needs may have changed. `None` stands for all.
    stale: Option<BTreeSet<Box<str>>>,
    wanted: BTreeSet<PodScope>,
}

impl<E> Backlog<E> {
    pub fn new(address_source: AddressSource) -> Self {
        let scopes = OpenScopes::default();
        Self { scopes, address_source, held: Vec::new(), needs: BTreeMap::new(), stale: None, wanted: BTreeSet::new() }
    }

    pub fn hold(&mut self, prospect: Prospect, event: E, now: Instant) {
        // An earlier version is never in force, since the two go together. So a deletion need not wait for its list.
        if let Prospect::ClusterPolicy { name, .. } = &prospect {
            for held in &mut self.held {
                if let Prospect::ClusterPolicy { name: other, policy } = &mut held.prospect
                    && other == name
                {
                    *policy = None;
                }
            }
        }
        self.touch(prospect.namespace());
        self.held.push(Held { prospect, event, since: now });
    }

    /// Call when something of a namespace, or of all, has changed in the planner without being held.
    pub fn touch(&mut self, namespace: Option<&str>) {
        match (&mut self.stale, namespace) {
            (Some(stale), Some(namespace)) => _ = stale.insert(namespace.into()),
            _ => self.stale = None,
        }
    }

    /// Updates the scopes, and returns the changes that may go ahead. Apply them and call again, until there is none.
    pub fn release(&mut self, planner: &Planner, now: Instant) -> Vec<E> {
        self.update_needs(planner);
        self.scopes.update(&self.wanted, now);
        // Cluster policies go only together with all else, so that no version in between is ever in force.
        let releases_all = self.first_cluster_policy().is_some_and(|first| {
            let mut namespaces = self.held.iter().filter_map(|held| held.prospect.namespace());
            self.has_listed(self.needs.values().flat_map(Needs::of_any_cluster_policy))
                && namespaces.all(|namespace| self.has_pods_of(namespace, first.since, now))
        });

        let mut blocked = HashSet::<Box<str>>::new();
        let mut follows_cluster_policy = false;
        let mut released = Vec::new();
        for held in std::mem::take(&mut self.held) {
            follows_cluster_policy |= held.prospect.namespace().is_none();
            let may_go = |namespace: &str| {
                !blocked.contains(namespace)
                    && self.has_pods_of(namespace, held.since, now)
                    && (!follows_cluster_policy || self.may_overtake(&held, namespace, now))
            };
            if releases_all || held.prospect.namespace().is_some_and(may_go) {
                // Any namespace's policies may select a namespace by its labels.
                let is_namespace = matches!(held.prospect, Prospect::Namespace { .. });
                self.touch(held.prospect.namespace().filter(|_| !is_namespace));
                released.push(held.event);
            } else {
                blocked.extend(held.prospect.namespace().map(Into::into));
                self.held.push(held);
            }
        }
        released
    }

    fn first_cluster_policy(&self) -> Option<&Held<E>> {
        self.held.iter().find(|held| held.prospect.namespace().is_none())
    }

    fn has_listed<'a>(&self, needs: impl IntoIterator<Item = &'a PodScope>) -> bool {
        needs.into_iter().all(|need| self.scopes.covers(need))
    }

    /// Whether a change of the namespace has the pods that it needs, or has waited long enough for them.
    fn has_pods_of(&self, namespace: &str, since: Instant, now: Instant) -> bool {
        let Some(needs) = self.needs.get(namespace) else { return true };
        self.has_listed(&needs.of_cluster_policies) && (now >= since + PATIENCE || self.has_listed(&needs.of_policies))
    }

    /// A change must not wait for ever behind a cluster policy, unless that may be what replaces a deleted policy.
    fn may_overtake(&self, held: &Held<E>, namespace: &str, now: Instant) -> bool {
        let is_deletion = matches!(held.prospect, Prospect::Policy { reach: None, .. });
        !self.awaits_cluster_policy(namespace) || now >= held.since + PATIENCE && !is_deletion
    }

    fn awaits_cluster_policy(&self, namespace: &str) -> bool {
        self.needs.get(namespace).is_some_and(|needs| needs.of_coming_cluster_policies.is_some())
    }

    fn update_needs(&mut self, planner: &Planner) {
        let stale = self.stale.replace(BTreeSet::new());
        if stale.as_ref().is_some_and(BTreeSet::is_empty) {
            return;
        }
        let prospects: Vec<&Prospect> = self.held.iter().map(|held| &held.prospect).collect();
        let namespaces: BTreeSet<&str> = match &stale {
            Some(stale) => stale.iter().map(|namespace| &**namespace).collect(),
            None => {
                self.needs.clear();
                planner.local_namespaces().into_iter().chain(prospects.iter().filter_map(|it| it.namespace())).collect()
            }
        };
        let mut has_changed = stale.is_none();
        let mut all_needs = planner.needs(namespaces.into_iter(), &prospects);
        if self.address_source == AddressSource::AnotherPlugin {
            all_needs.values_mut().for_each(Needs::widen);
            // Such a pod starts without asking us, so its peers must be known beforehand.
            all_needs.insert(WHOLE_CLUSTER, planner.needs_of_any_pod(&prospects));
        }
        for (namespace, needs) in all_needs {
            has_changed |= self.needs.remove(namespace).unwrap_or_default() != needs;
            if needs != Needs::default() {
                self.needs.insert(namespace.into(), needs);
            }
        }
        if has_changed {
            self.wanted = PodScope::merge(self.needs.values().flat_map(Needs::all));
        }
    }

    /// Whether a change of this pod is held, which its later changes must follow.
    pub fn holds_pod(&self, pod: &Name) -> bool {
        self.held.iter().any(|held| matches!(&held.prospect, Prospect::LocalPod { name, .. } if name == pod))
    }

    /// Whether the namespace's pods have their latest policies, with all the peers. This and the rest are as of the
    /// last [`release`](Self::release).
    pub fn is_settled(&self, namespace: &str) -> bool {
        self.held.iter().all(|held| held.prospect.namespace() != Some(namespace))
            && !self.awaits_cluster_policy(namespace)
            && self.has_listed(self.needs.get(namespace).into_iter().flat_map(Needs::all))
    }

    pub fn has_all_pods(&self) -> bool {
        self.has_listed(self.needs.values().flat_map(Needs::all))
    }

    pub fn holds_cluster_policy(&self) -> bool {
        self.first_cluster_policy().is_some()
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.held.first().is_some_and(|held| now >= held.since + PATIENCE)
    }

    /// When a release is due even if nothing changes.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let overdue = self.held.iter().map(|held| held.since + PATIENCE).find(|time| *time > now);
        overdue.into_iter().chain(self.scopes.next_expiry(now)).min()
    }
}
