//! The addresses that a pod must reach through its primary interface: Services, pods and node-local DNS.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use nodeweir_model::services::Name;

use crate::options::Options;
use crate::runtime::{Due, Reconciler, Worker};
use crate::sources::Sources;
use crate::sources::api::queries;

/// Node-local DNS caches listen there by custom, ours or another's.
const LINK_LOCAL: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16);

type ByObject = BTreeMap<Name, Vec<IpNet>>;

pub struct ClusterRanges {
    configured: Vec<IpNet>,
    of_services: ByObject,
    of_nodes: ByObject,
}

impl ClusterRanges {
    pub fn new(options: &Options) -> Self {
        let caches = options.flags.dns.caches.iter().map(|&ip| ip.into());
        let configured = options.proxy.cluster_ranges.iter().copied().chain(caches).chain([LINK_LOCAL]).collect();
        Self { configured, of_services: ByObject::new(), of_nodes: ByObject::new() }
    }

    pub fn follow<R: Reconciler + AsMut<Self>>(options: &Options, worker: &Worker<R>, sources: &Sources) {
        sources.follow(queries::service_ranges(), worker, |this: &mut R, name, ranges| {
            set(&mut this.as_mut().of_services, name, ranges)
        });
        if options.proxy.cluster_ranges.is_empty() {
            sources.follow(queries::nodes().awaited_if(false), worker, |this: &mut R, name, node| {
                set(&mut this.as_mut().of_nodes, name, node.map(|node| node.peer.pod_ranges))
            });
        }
    }

    pub fn all(&self) -> Vec<IpNet> {
        let watched = self.of_services.values().chain(self.of_nodes.values()).flatten();
        IpNet::aggregate(&watched.chain(&self.configured).copied().collect())
    }
}

fn set(all: &mut ByObject, name: Name, ranges: Option<Vec<IpNet>>) -> Due {
    let old = all.remove(&name);
    let due = Due::soon_if(old != ranges);
    if let Some(ranges) = ranges {
        all.insert(name, ranges);
    }
    due
}
