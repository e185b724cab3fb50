//! Which other nodes' pods the local pods' policies can match, now or after changes that wait.

use std::collections::{BTreeMap, BTreeSet};

use super::Planner;
use crate::directory::{Labels, MOST_NAMESPACES, PodScope, Selector};
use crate::policy::label_index::LabelIndex;
use crate::policy::prospect::{Reach, cluster_peers};
use crate::policy::{ClusterPolicy, PodPeer, Prospect};

/// What the local pods of one namespace need.
#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::policy) struct Needs {
    pub of_policies: BTreeSet<PodScope>,
    pub of_cluster_policies: BTreeSet<PodScope>,
}

impl Needs {
    pub fn all(&self) -> impl Iterator<Item = &PodScope> {
        self.of_policies.iter().chain(&self.of_cluster_policies)
    }
}

/// Every version that a namespace's objects have now, or will have.
#[derive(Default)]
struct Versions<'a> {
    pods: BTreeSet<&'a Labels>,
    namespace: Vec<&'a Labels>,
    policies: Vec<&'a Reach>,
    cluster_policies: Vec<&'a ClusterPolicy>,
}

impl Planner {
    pub(in crate::policy) fn local_namespaces(&self) -> BTreeSet<&str> {
        self.owners.local_labels().map(|(name, _)| name.namespace()).collect()
    }

    pub(in crate::policy) fn needs<'a>(
        &self,
        namespaces: impl Iterator<Item = &'a str>,
        prospects: &[&Prospect],
    ) -> BTreeMap<&'a str, Needs> {
        let peers_of = |namespace| {
            let versions = self.versions(namespace, prospects);
            (namespace, versions.policy_peers(), versions.cluster_policy_peers())
        };
        let peers: Vec<_> = namespaces.map(peers_of).collect();
        let all_peers = peers.iter().flat_map(|(_, of_policies, of_cluster)| of_policies.iter().chain(of_cluster));
        let selected = self.select_namespaces(all_peers);
        let scopes = |peers: &[PodPeer]| peers.iter().flat_map(|peer| scopes(peer, &selected)).collect();
        let needs = |(namespace, of_policies, of_cluster): &(&'a str, Vec<PodPeer>, Vec<PodPeer>)| {
            (*namespace, Needs { of_policies: scopes(of_policies), of_cluster_policies: scopes(of_cluster) })
        };
        peers.iter().map(needs).collect()
    }

    /// Whether a cluster policy can match pods, whichever pods it selects.
    pub(in crate::policy) fn cluster_policies_match_pods(&self, prospects: &[&Prospect]) -> bool {
        self.versions("", prospects).cluster_policies.iter().any(|policy| !cluster_peers(policy).is_empty())
    }

    fn versions<'a>(&'a self, namespace: &str, prospects: &[&'a Prospect]) -> Versions<'a> {
        let local_pods = self.owners.local_labels().filter(|(name, _)| name.namespace() == namespace);
        let mut versions = Versions {
            pods: local_pods.map(|(_, labels)| labels).collect(),
            namespace: self.owners.namespace(namespace).map(|it| &it.labels).into_iter().collect(),
            policies: self.policies.get(namespace).into_iter().flatten().map(|(_, held)| &held.reach).collect(),
            cluster_policies: self.cluster.as_written().collect(),
        };
        for prospect in prospects.iter().filter(|it| it.namespace().is_none_or(|own| own == namespace)) {
            match prospect {
                Prospect::Policy { reach, .. } => versions.policies.extend(reach),
                Prospect::ClusterPolicy { policy, .. } => versions.cluster_policies.extend(policy),
                Prospect::Namespace { labels, .. } => versions.namespace.extend(labels),
                Prospect::LocalPod { labels, .. } => versions.pods.extend(labels),
            }
        }
        versions
    }

    /// The namespaces of each selector among the `peers`, unless it is better served by a watch of all.
    fn select_namespaces<'a>(
        &'a self,
        peers: impl Iterator<Item = &'a PodPeer>,
    ) -> BTreeMap<&'a Selector, Vec<&'a str>> {
        let selector = |peer: &'a PodPeer| match peer {
            PodPeer::Anywhere { namespaces, .. } if !namespaces.0.is_empty() => Some(namespaces),
            _ => None,
        };
        let selectors: BTreeSet<&Selector> = peers.filter_map(selector).collect();
        if selectors.is_empty() {
            return BTreeMap::new();
        }
        let all: Vec<(&str, &Labels)> = self.owners.namespace_labels().collect();
        let index = LabelIndex::new(selectors.iter().copied(), all.iter().map(|(_, labels)| Some(*labels)));
        let select = |selector| {
            let positions = index.select(selector);
            let is_narrow = positions.len() <= MOST_NAMESPACES as u64;
            is_narrow.then(|| (selector, positions.iter().map(|position| all[position as usize].0).collect()))
        };
        selectors.iter().copied().filter_map(select).collect()
    }
}

impl Versions<'_> {
    fn policy_peers(&self) -> Vec<PodPeer> {
        if self.pods.is_empty() {
            return Vec::new();
        }
        let matching = || self.policies.iter().filter(|reach| !reach.peers.is_empty());
        let index = LabelIndex::new(matching().map(|reach| &reach.subject), self.pods.iter().copied().map(Some));
        let selecting = matching().filter(|reach| !index.select(&reach.subject).is_empty());
        selecting.flat_map(|reach| &reach.peers).cloned().collect()
    }

    fn cluster_policy_peers(&self) -> Vec<PodPeer> {
        let selects = |policy: &&&ClusterPolicy| {
            self.namespace.iter().any(|labels| policy.namespaces.matches(labels))
                && self.pods.iter().any(|labels| policy.pods.matches(labels))
        };
        self.cluster_policies.iter().filter(selects).flat_map(|policy| cluster_peers(policy)).collect()
    }
}

fn scopes(peer: &PodPeer, selected: &BTreeMap<&Selector, Vec<&str>>) -> Vec<PodScope> {
    match peer {
        PodPeer::Neighbours { namespace, pods } => vec![PodScope::new(Some(namespace), pods)],
        PodPeer::Anywhere { namespaces, pods } => match selected.get(namespaces) {
            Some(names) => names.iter().map(|name| PodScope::new(Some(name), pods)).collect(),
            None => vec![PodScope::new(None, pods)],
        },
    }
}
