//! Holds a change back until the pods that it makes a policy match have been listed.
//!
//! So the kernel goes from one complete set of rules to the next. Changes keep their order within a namespace, and
//! against those of cluster policies, since a policy that replaces another must not come after its deletion.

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
        let barrier = self.held.iter().position(|held| held.prospect.namespace().is_none()).unwrap_or(self.held.len());
        let mut ready = HashSet::<Box<str>>::new();
        for held in &self.held[..barrier] {
            let namespace = held.prospect.namespace().unwrap_or_default();
            if !ready.contains(namespace) && self.may_go_ahead(namespace, held.since, now) {
                ready.insert(namespace.into());
            }
        }
        let releases_all = self.held.get(barrier).is_some_and(|first| {
            let mut namespaces = self.held.iter().filter_map(|held| held.prospect.namespace());
            self.needs.values().flat_map(|needs| &needs.of_cluster_policies).all(|need| self.scopes.covers(need))
                && namespaces.all(|namespace| self.may_go_ahead(namespace, first.since, now))
        });

        let mut released = Vec::new();
        for (position, held) in std::mem::take(&mut self.held).into_iter().enumerate() {
            if releases_all || position < barrier && held.prospect.namespace().is_some_and(|it| ready.contains(it)) {
                // Any namespace's policies may select a namespace by its labels.
                let is_namespace = matches!(held.prospect, Prospect::Namespace { .. });
                self.touch(held.prospect.namespace().filter(|_| !is_namespace));
                released.push(held.event);
            } else {
                self.held.push(held);
            }
        }
        released
    }

    fn may_go_ahead(&self, namespace: &str, since: Instant, now: Instant) -> bool {
        let Some(Needs { of_policies, of_cluster_policies }) = self.needs.get(namespace) else { return true };
        let is_listed = |needs: &BTreeSet<PodScope>| needs.iter().all(|need| self.scopes.covers(need));
        is_listed(of_cluster_policies) && (now >= since + PATIENCE || is_listed(of_policies))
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
        for (namespace, mut needs) in planner.needs(namespaces.into_iter(), &prospects) {
            if self.address_source == AddressSource::AnotherPlugin && needs.all().next().is_some() {
                let widen = |scopes: BTreeSet<PodScope>| scopes.into_iter().map(|_| PodScope::ALL).collect();
                needs = Needs {
                    of_policies: widen(needs.of_policies),
                    of_cluster_policies: widen(needs.of_cluster_policies),
                };
            }
            has_changed |= self.needs.remove(namespace).unwrap_or_default() != needs;
            if needs != Needs::default() {
                self.needs.insert(namespace.into(), needs);
            }
        }
        // Another plugin's pod starts without asking us, so the pods that its denials match must be known beforehand.
        if stale.is_none()
            && self.address_source == AddressSource::AnotherPlugin
            && planner.cluster_policies_match_pods(&prospects)
        {
            self.needs.entry(WHOLE_CLUSTER.into()).or_default().of_cluster_policies.insert(PodScope::ALL);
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
        self.held.iter().all(|held| held.prospect.namespace().is_some_and(|other| other != namespace))
            && self.needs.get(namespace).into_iter().flat_map(Needs::all).all(|need| self.scopes.covers(need))
    }

    pub fn has_all_pods(&self) -> bool {
        self.needs.values().flat_map(Needs::all).all(|need| self.scopes.covers(need))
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
