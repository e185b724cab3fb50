//! The addresses that a pod must reach through its primary interface: Services, pods and node-local DNS.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use nodeweir_model::services::Name;

use crate::features::dra::store::Store;
use crate::options::Options;
use crate::runtime::{Due, Reconciler, Worker};
use crate::sources::Sources;
use crate::sources::api::queries;
use crate::sources::nodes::Nodes;

/// Node-local DNS caches listen there by custom, ours or another's.
const LINK_LOCAL: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16);

#[derive(Default)]
pub struct ClusterRanges {
    configured: Vec<IpNet>,
    of_services: BTreeMap<Name, Vec<IpNet>>,
    /// `None` if the cluster's pod range is configured.
    nodes: Option<Nodes>,
}

impl ClusterRanges {
    /// The worker's reconciler must keep the result.
    pub fn follow<R: Reconciler + AsMut<Self> + AsRef<Store>>(
        options: &Options,
        worker: &Worker<R>,
        sources: &Sources,
    ) -> Self {
        sources.follow(queries::service_ranges(), worker, |this: &mut R, name, ranges| {
            this.as_mut().set_service_ranges(name, ranges)
        });
        let mut configured = options.proxy.cluster_ranges.clone();
        let nodes = configured.is_empty().then(|| sources.nodes.clone());
        if nodes.is_some() {
            sources.follow_nodes_unawaited(worker, |this, change| {
                // Only claims need the ranges, and a new one reads them anew.
                let store: &Store = this.as_ref();
                Due::soon_if(store.claims().next().is_some() && change.affects(|node| &node.peer.pod_ranges))
            });
        }
        let caches = sources.facts.dns_cache.get().unwrap_or_default().addresses;
        configured.extend(caches.iter().flatten().map(|&ip| IpNet::from(ip)));
        configured.push(LINK_LOCAL);
        Self { configured, of_services: BTreeMap::new(), nodes }
    }

    pub fn all(&self) -> Vec<IpNet> {
        let mut all = self.nodes.as_ref().map(Nodes::pod_ranges).unwrap_or_default();
        all.extend(self.of_services.values().flatten().chain(&self.configured));
        IpNet::aggregate(&all)
    }

    fn set_service_ranges(&mut self, name: Name, ranges: Option<Vec<IpNet>>) -> Due {
        let old = self.of_services.remove(&name);
        let due = Due::soon_if(old != ranges);
        if let Some(ranges) = ranges {
            self.of_services.insert(name, ranges);
        }
        due
    }
}
