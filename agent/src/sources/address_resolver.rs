//! Finds the pod or the Node that has an address, for `explain` and for the flows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::services::Name;

use super::local_pods::{LocalPods, Snapshot};
use super::nodes::{NamedNode, Nodes};
use super::pods::Pods;

/// A lease overrules the API server, which may still show the last pod that had the address.
#[derive(Clone)]
pub struct AddressResolver {
    /// `None` without our own pod network.
    pub(super) local_pods: Option<LocalPods>,
    pub(super) pods: Pods,
    pub(super) nodes: Nodes,
}

impl AddressResolver {
    /// Empty if the agent does not know the pod.
    pub async fn addresses_of(&self, pod: &Name) -> Result<Vec<IpAddr>> {
        let leases = match &self.local_pods {
            Some(local_pods) => local_pods.refresh().await,
            None => Ok(Arc::default()),
        };
        let holders = leases.as_deref().map(holders).unwrap_or_default();
        let mut found: Vec<IpAddr> = holders.iter().filter(|(_, holder)| *holder == pod).map(|(&ip, _)| ip).collect();
        if found.is_empty()
            && let Some(shown) = self.pods.get(pod)
        {
            let is_its_own = |ip: &IpAddr| !holders.contains_key(ip) && self.pods.at(*ip).as_ref() == Some(pod);
            found = shown.addresses.iter().copied().filter(is_its_own).collect();
            found.sort();
        }
        // Leases that cannot be read matter only if nothing else knows the pod.
        if found.is_empty() { leases.map(|_| found) } else { Ok(found) }
    }

    /// The pods that have these addresses, and perhaps some more.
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

    /// The Nodes that have these addresses, as their own or in their pod ranges.
    pub fn nodes_at(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, String> {
        let mut found = BTreeMap::new();
        for NamedNode { name, object: node } in self.nodes.all() {
            // Another pod network may not use the Nodes' ranges.
            let ranges = if self.local_pods.is_some() { &node.peer.pod_ranges[..] } else { &[] };
            let of_pods = ranges.iter().flat_map(|range| addresses.range(range.network()..=range.broadcast()));
            let own = node.addresses.iter().filter(|ip| addresses.contains(ip));
            found.extend(of_pods.chain(own).map(|&ip| (ip, name.clone())));
        }
        found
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
