//! All that a running agent can ask about an address or a flow: its features, its leases and the Nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::services::Name;

use super::feature::Running;
use crate::sources::local_pods::{LocalPods, Snapshot};
use crate::sources::nodes::Nodes;

#[derive(Clone)]
pub struct Witnesses {
    /// An entry for each feature in the list.
    pub running: Arc<[Option<Box<dyn Running>>]>,
    pub local_pods: Option<LocalPods>,
    pub nodes: Nodes,
}

impl Witnesses {
    pub fn features(&self) -> impl Iterator<Item = &dyn Running> {
        self.running.iter().filter_map(Option::as_deref)
    }

    /// Empty if no witness knows the pod.
    pub async fn addresses_of(&self, pod: &Name) -> Result<Vec<IpAddr>> {
        let mut found = Vec::new();
        for feature in self.features() {
            found.extend(feature.addresses_of(pod).await);
        }
        if let Some(local_pods) = self.local_pods.as_ref().filter(|_| found.is_empty()) {
            let snapshot = local_pods.refresh().await?;
            found.extend(snapshot.named_pods().filter(|it| it.0 == pod).flat_map(|(_, pod)| &pod.addresses));
        }
        Ok(found)
    }

    /// The pods that have these addresses, and perhaps some more.
    pub async fn pods_at(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Name> {
        let leases = self.leases().await;
        let mut found = BTreeMap::new();
        for (name, pod) in leases.named_pods() {
            found.extend(pod.addresses.iter().map(|&ip| (ip, name.clone())));
        }
        for feature in self.features() {
            found.extend(feature.pods_at(addresses).await);
        }
        found
    }

    /// Our plugin's pods, by the index of their links.
    pub async fn pods_on_links(&self) -> BTreeMap<u32, Name> {
        self.leases().await.named_pods().filter_map(|(name, pod)| Some((pod.link_index?, name.clone()))).collect()
    }

    /// The Nodes that have these addresses, as their own or in their pod ranges.
    pub fn nodes_at(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, String> {
        let mut found = BTreeMap::new();
        for node in self.nodes.all() {
            let of_pods = node.pod_ranges.iter().flat_map(|range| addresses.range(range.network()..=range.broadcast()));
            let own = node.addresses.iter().filter(|ip| addresses.contains(ip));
            found.extend(of_pods.chain(own).map(|&ip| (ip, node.name.clone())));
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
