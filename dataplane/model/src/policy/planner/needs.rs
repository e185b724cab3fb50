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
    /// `None` unless a cluster policy that waits selects one of the pods.
    pub of_coming_cluster_policies: Option<BTreeSet<PodScope>>,
}

impl Needs {
    pub fn all(&self) -> impl Iterator<Item = &PodScope> {
        self.of_policies.iter().chain(self.of_any_cluster_policy())
    }

    pub fn of_any_cluster_policy(&self) -> impl Iterator<Item = &PodScope> {
        self.of_cluster_policies.iter().chain(self.of_coming_cluster_policies.iter().flatten())
    }

    /// Each need becomes one of all pods.
    pub fn widen(&mut self) {
        let all = [&mut self.of_policies, &mut self.of_cluster_policies];
        for scopes in all.into_iter().chain(&mut self.of_coming_cluster_policies).filter(|it| !it.is_empty()) {
            *scopes = [PodScope::ALL].into();
        }
    }
}

/// The peers behind [`Needs`].
struct NeededPeers {
    of_policies: Vec<PodPeer>,
    of_cluster_policies: Vec<PodPeer>,
    of_coming_cluster_policies: Option<Vec<PodPeer>>,
}

/// Every version that a namespace's objects have now, or will have.
#[derive(Default)]
struct Versions<'a> {
    pods: BTreeSet<&'a Labels>,
    namespace: Vec<&'a Labels>,
    policies: Vec<&'a Reach>,
    cluster_policies: Vec<&'a ClusterPolicy>,
    coming_cluster_policies: Vec<&'a ClusterPolicy>,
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
        let peers: Vec<_> = namespaces.map(|it| (it, self.versions(it, prospects).peers())).collect();
        let all_peers = peers.iter().flat_map(|(_, it)| {
            it.of_policies.iter().chain(&it.of_cluster_policies).chain(it.of_coming_cluster_policies.iter().flatten())
        });
        let selected = self.select_namespaces(all_peers);
        let scopes = |peers: &[PodPeer]| peers.iter().flat_map(|peer| scopes(peer, &selected)).collect();
        let needs = |peers: &NeededPeers| Needs {
            of_policies: scopes(&peers.of_policies),
            of_cluster_policies: scopes(&peers.of_cluster_policies),
            of_coming_cluster_policies: peers.of_coming_cluster_policies.as_deref().map(scopes),
        };
        peers.iter().map(|(namespace, peers)| (*namespace, needs(peers))).collect()
    }

    /// What a pod that has yet to come may need, whichever its namespace and its labels are. It is all pods or none.
    pub(in crate::policy) fn needs_of_any_pod(&self, prospects: &[&Prospect]) -> Needs {
        let versions = self.versions("", prospects);
        let all_if = |is_needed: bool| BTreeSet::from_iter(is_needed.then_some(PodScope::ALL));
        let matches_pods = |policies: &[&ClusterPolicy]| policies.iter().any(|it| !cluster_peers(it).is_empty());
        Needs {
            of_policies: all_if(self.policies.values().flatten().any(|(_, held)| !held.reach.peers.is_empty())),
            of_cluster_policies: all_if(matches_pods(&versions.cluster_policies)),
            of_coming_cluster_policies: Some(all_if(matches_pods(&versions.coming_cluster_policies))),
        }
    }

    fn versions<'a>(&'a self, namespace: &str, prospects: &[&'a Prospect]) -> Versions<'a> {
        let local_pods = self.owners.local_labels().filter(|(name, _)| name.namespace() == namespace);
        let mut versions = Versions {
            pods: local_pods.map(|(_, labels)| labels).collect(),
            namespace: self.owners.namespace(namespace).map(|it| &it.labels).into_iter().collect(),
            policies: self.policies.get(namespace).into_iter().flatten().map(|(_, held)| &held.reach).collect(),
            cluster_policies: self.cluster.as_written().collect(),
            coming_cluster_policies: Vec::new(),
        };
        for prospect in prospects.iter().filter(|it| it.namespace().is_none_or(|own| own == namespace)) {
            match prospect {
                Prospect::Policy { reach, .. } => versions.policies.extend(reach),
                Prospect::ClusterPolicy { policy, .. } => versions.coming_cluster_policies.extend(policy),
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
    fn peers(&self) -> NeededPeers {
        NeededPeers {
            of_policies: self.policy_peers(),
            of_cluster_policies: self.cluster_policy_peers(&self.cluster_policies).unwrap_or_default(),
            of_coming_cluster_policies: self.cluster_policy_peers(&self.coming_cluster_policies),
        }
    }

    fn policy_peers(&self) -> Vec<PodPeer> {
        if self.pods.is_empty() {
            return Vec::new();
        }
        let matching = || self.policies.iter().filter(|reach| !reach.peers.is_empty());
        let index = LabelIndex::new(matching().map(|reach| &reach.subject), self.pods.iter().copied().map(Some));
        let selecting = matching().filter(|reach| !index.select(&reach.subject).is_empty());
        selecting.flat_map(|reach| &reach.peers).cloned().collect()
    }

    /// `None` if none of the `policies` selects a pod.
    fn cluster_policy_peers(&self, policies: &[&ClusterPolicy]) -> Option<Vec<PodPeer>> {
        let selects = |policy: &&&ClusterPolicy| {
            self.namespace.iter().any(|labels| policy.namespaces.matches(labels))
                && self.pods.iter().any(|labels| policy.pods.matches(labels))
        };
        let mut selecting = policies.iter().filter(selects).peekable();
        selecting.peek()?;
        Some(selecting.flat_map(|policy| cluster_peers(policy)).collect())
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
