//! The servers for which a node's DNS cache and the DNS forwarder stand in.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::services::{Name, Service, Slice, candidates};
use crate::{Family, PerFamily, Protocol};

#[derive(Debug, Default)]
pub struct ClusterDns {
    /// The addresses of the node's cache. Set them before the first plan.
    pub caches: PerFamily<Option<IpAddr>>,
    service: Service,
    slices: BTreeMap<Name, Arc<Slice>>,
    pub(super) changed: bool,
}

impl ClusterDns {
    pub fn set_service(&mut self, service: Option<Service>) {
        self.service = service.unwrap_or_default();
        self.changed = true;
    }

    pub fn set_slice(&mut self, name: Name, slice: Option<Arc<Slice>>) {
        self.slices.remove(&name);
        if let Some(slice) = slice {
            self.slices.insert(name, slice);
        }
        self.changed = true;
    }

    pub fn cluster_ip(&self, family: Family) -> Option<IpAddr> {
        self.service.cluster_ips.iter().copied().find(|&ip| family.has(ip))
    }

    pub fn has_servers(&self, family: Family, protocol: Protocol) -> bool {
        !self.servers(family, protocol).is_empty()
    }

    pub(super) fn has_server(&self, ip: IpAddr) -> bool {
        self.slices.values().flat_map(|slice| &slice.endpoints).any(|endpoint| endpoint.ip == ip)
    }

    /// The endpoints of port 53. Unready ones count too, since pods should keep the cache while the cluster DNS fails.
    pub fn servers(&self, family: Family, protocol: Protocol) -> Vec<SocketAddr> {
        let ports = self.service.ports.iter().filter(|port| port.port == 53 && port.protocol == protocol);
        let slices = || self.slices.values().map(Arc::as_ref).filter(move |slice| slice.family == family);
        ports.flat_map(|port| candidates(port, slices())).map(|(address, _)| address).collect()
    }
}
