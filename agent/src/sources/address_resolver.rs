//! Finds the pod or the Node that has an address, for `explain` and for the flows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::services::Name;

use super::local_pods::{LocalPods, Snapshot};
use super::nodes::{AddressOwner, Nodes};
use super::pods::{Place, PodLookup, Pods};

/// Why a pod's name is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Question,
    Flows,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existence {
    Present,
    Absent,
    /// The agent may not ask the API server, or gets no answer.
    Unknown,
}

/// A lease overrules the API server, which may still show the last pod that had the address.
#[derive(Clone)]
pub struct AddressResolver {
    /// `None` without our own pod network.
    pub(super) local_pods: Option<LocalPods>,
    pub(super) pods: Pods,
    pub(super) lookup: PodLookup,
    pub(super) nodes: Nodes,
}

impl AddressResolver {
    /// A pod on the host's network counts as absent.
    pub async fn existence_of(&self, pod: &Name) -> Existence {
        if self.pods.get(pod).is_some() || self.leases().await.named_pods().any(|(name, _)| name == pod) {
            return Existence::Present;
        }
        match self.lookup.by_name(pod).await {
            Some(found) if found.is_empty() => Existence::Absent,
            Some(_) => Existence::Present,
            None if self.lookup.has_all() => Existence::Absent,
            None => Existence::Unknown,
        }
    }

    /// Empty if the agent does not know the pod.
    pub async fn addresses_of(&self, pod: &Name) -> Result<Vec<IpAddr>> {
        let leases = match &self.local_pods {
            Some(local_pods) => local_pods.refresh().await,
            None => Ok(Arc::default()),
        };
        let holders = leases.as_deref().map(holders).unwrap_or_default();
        let mut found: Vec<IpAddr> = holders.iter().filter(|(_, holder)| *holder == pod).map(|(&ip, _)| ip).collect();
        if found.is_empty() {
            let shown = match self.pods.get(pod) {
                Some(shown) => Some(shown),
                None => self.lookup.by_name(pod).await.and_then(|mut found| found.pop()).map(|found| found.pod),
            };
            let is_its_own = |ip: &IpAddr| !holders.contains_key(ip) && self.pods.at(*ip).is_none_or(|it| it == *pod);
            found = shown.iter().flat_map(|shown| &shown.addresses).copied().filter(is_its_own).collect();
            found.sort();
        }
        // Leases that cannot be read matter only if nothing else knows the pod.
        if found.is_empty() { leases.map(|_| found) } else { Ok(found) }
    }

    /// The pods that have these addresses, and perhaps some more. It asks the API server for those that it lacks.
    pub async fn find_pods_at(&self, addresses: &BTreeSet<IpAddr>, occasion: Occasion) -> BTreeMap<IpAddr, Name> {
        let mut found = self.pods_at(addresses).await;
        let unknown: BTreeSet<IpAddr> = addresses.iter().copied().filter(|ip| !found.contains_key(ip)).collect();
        if unknown.is_empty() || !self.lookup.can_find_more() {
            return found;
        }
        let owners = self.nodes.owners_of(&unknown);
        // In our own pod network, flows to the outside must not cause a search of all pods.
        let searches = self.local_pods.is_none() || occasion == Occasion::Question;
        let place = |ip: IpAddr| match owners.get(&ip) {
            Some(AddressOwner::Node(_)) => None,
            Some(AddressOwner::PodsOf(node)) if self.local_pods.is_some() => {
                (**node != *self.pods.own_node).then(|| Place::Node(node.clone()))
            }
            _ => searches.then_some(Place::Address(ip)),
        };
        let places = unknown.into_iter().filter_map(|ip| Some((ip, place(ip)?))).collect();
        found.extend(match occasion {
            Occasion::Question => self.lookup.for_question(&places).await,
            Occasion::Flows => self.lookup.for_flows(&places, self.nodes.count()).await,
        });
        found
    }

    /// As [`find_pods_at`](Self::find_pods_at), among the local and the watched pods.
    pub async fn pods_at(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Name> {
        let shown = addresses.iter().filter_map(|&ip| Some((ip, self.pods.at(ip)?)));
        let mut found: BTreeMap<IpAddr, Name> = shown.collect();
        found.extend(holders(&*self.leases().await));
        found
    }

    /// Our plugin's pods, by the index of their links.
    pub async fn pods_on_links(&self) -> BTreeMap<u32, Name> {
        self.leases().await.named_pods().filter_map(|(name, pod)| Some((pod.link_index?, name.clone()))).collect()
    }

    /// The namespaces of our plugin's pods. This blocks.
    pub fn local_namespaces(&self) -> BTreeSet<String> {
        let leases = self.local_pods.as_ref().and_then(|pods| pods.latest_blocking().ok()).unwrap_or_default();
        leases.named_pods().map(|(name, _)| name.namespace().into()).collect()
    }

    /// The Nodes that have these addresses, as their own or in their pod ranges.
    pub fn nodes_at(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, String> {
        let node = |(ip, owner)| match owner {
            AddressOwner::Node(node) => Some((ip, node)),
            // Another pod network may not use the Nodes' ranges.
            AddressOwner::PodsOf(node) => self.local_pods.is_some().then_some((ip, node)),
        };
        self.nodes.owners_of(addresses).into_iter().filter_map(node).collect()
    }

    async fn leases(&self) -> Arc<Snapshot> {
        match &self.local_pods {
            Some(local_pods) => local_pods.latest().await,
            None => Arc::default(),
        }
    }
}

fn holders(leases: &Snapshot) -> BTreeMap<IpAddr, Name> {
    leases.named_pods().flat_map(|(name, pod)| pod.addresses.iter().map(move |&ip| (ip, name.clone()))).collect()
}
