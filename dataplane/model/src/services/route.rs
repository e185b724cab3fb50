//! The plan for one Service, before conflicts with others are settled.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::{Basis, LocalNode, Name, Policy, Selection, Service, Slice};
use crate::{Family, Frontend, Protocol};

/// In the order of right: the API server allocates the first two, a controller the third,
/// and any user may write the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

/// What the frontends of one Service port in one family share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub service: Name,
    pub created: i64,
    pub protocol: Protocol,
    pub port: u16,
    pub selection: Selection,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub affinity_seconds: Option<u32>,
    /// Who may use the load balancer addresses; empty for everyone.
    pub source_ranges: Box<[IpNet]>,
}

impl PortPlan {
    pub fn endpoints(&self, policy: Policy) -> &[SocketAddr] {
        match policy {
            Policy::Cluster => &self.selection.cluster.endpoints,
            Policy::Local => &self.selection.local.endpoints,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub kind: Kind,
    pub plan: Arc<PortPlan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub family: Family,
    pub port: u16,
    pub local_endpoints: usize,
}

#[derive(Debug, Default)]
pub(super) struct ServicePlan {
    pub routes: Vec<(Frontend, Route)>,
    pub health_checks: Vec<HealthCheck>,
}

impl ServicePlan {
    pub fn new(name: &Name, service: &Service, slices: &[&Slice], node: &LocalNode) -> Self {
        let mut whole = Self::default();
        for &cluster_ip in &service.cluster_ips {
            let family = Family::of(cluster_ip);
            let mut ready_here = BTreeSet::new();
            for port in &service.ports {
                let slices = slices.iter().copied().filter(|slice| slice.family == family);
                let plan = Arc::new(PortPlan {
                    service: name.clone(),
                    created: service.created,
                    protocol: port.protocol,
                    port: port.port,
                    selection: Selection::new(port, slices, node.zone.as_deref()),
                    internal_policy: service.internal_policy,
                    external_policy: service.external_policy,
                    affinity_seconds: service.affinity_seconds,
                    source_ranges: source_ranges(service, family, node).into(),
                });
                if plan.selection.local.basis == Basis::Ready {
                    ready_here.extend(plan.endpoints(Policy::Local).iter().map(SocketAddr::ip));
                }
                let protocol = port.protocol;
                let at = |&ip: &IpAddr| family.has(ip).then_some(Frontend::Address { ip, protocol, port: port.port });
                let mut add = |kind, frontend: Option<Frontend>| {
                    whole.routes.extend(frontend.map(|frontend| (frontend, Route { kind, plan: plan.clone() })));
                };
                add(Kind::ClusterIp, at(&cluster_ip));
                add(Kind::NodePort, port.node_port.map(|port| Frontend::NodePort { family, protocol, port }));
                service.load_balancer_ips.iter().for_each(|ip| add(Kind::LoadBalancer, at(ip)));
                service.external_ips.iter().for_each(|ip| add(Kind::ExternalIp, at(ip)));
            }
            let check = |port| HealthCheck { family, port, local_endpoints: ready_here.len() };
            whole.health_checks.extend(service.health_check_port.map(check));
        }
        whole
    }
}

fn source_ranges(service: &Service, family: Family, node: &LocalNode) -> Vec<IpNet> {
    let mut ranges = family.ranges(&service.source_ranges);
    if ranges.iter().any(|range| range.prefix_len() == 0) {
        return Vec::new();
    }
    // A node that holds the balancer's address uses it as the source of its own connections.
    if ranges.iter().any(|range| node.addresses.iter().any(|ip| range.contains(ip))) {
        ranges.extend(service.load_balancer_ips.iter().filter(|&&ip| family.has(ip)).map(|&ip| IpNet::from(ip)));
    }
    IpNet::aggregate(&ranges)
}
