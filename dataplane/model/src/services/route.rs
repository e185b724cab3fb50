//! The plan for one Service, before conflicts with others are settled.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::selection::Listings;
use super::{
    Basis, Choice, LocalNode, Name, Policy, Scheduler, Selection, Service, ServicePort, Slice, SourceRanges, limits,
};
use crate::flows::Allowed;
use crate::{Family, Frontend, Protocol};

/// In order of precedence. The API server allocates ClusterIPs and NodePorts, a controller assigns load balancer
/// addresses, and any user may write an external IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum FrontendKind {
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
    pub scheduler: Scheduler,
    /// Who may use the load balancer addresses; `None` for everyone.
    pub source_ranges: Option<SourceRanges>,
    /// Its `loadBalancerClass` is not ours.
    pub has_other_balancer: bool,
    /// Its frontends use one map of endpoints, instead of a copy each.
    pub shares_endpoints: bool,
}

impl PortPlan {
    pub fn choice(&self, policy: Policy) -> &Choice {
        match policy {
            Policy::Cluster => &self.selection.cluster,
            Policy::Local => &self.selection.local,
        }
    }

    pub fn endpoints(&self, policy: Policy) -> &[SocketAddr] {
        &self.choice(policy).endpoints
    }

    /// Whether some client may get the endpoints of this policy.
    pub fn uses(&self, policy: Policy) -> bool {
        policy == Policy::Cluster || [self.internal_policy, self.external_policy].contains(&policy)
    }

    /// Where the port's conntrack entries may lead.
    pub fn allowed_flows(&self) -> Allowed {
        match self.protocol {
            Protocol::Tcp | Protocol::Udp => Allowed::Endpoints(self.keeping_flows()),
            Protocol::Sctp => {
                Allowed::Associations { new: self.keeping_flows(), established: self.selection.listed.clone() }
            }
        }
    }

    /// The endpoints with which conntrack entries may stay, sorted. For TCP and SCTP that concerns only handshakes.
    fn keeping_flows(&self) -> Arc<[SocketAddr]> {
        match self.protocol {
            Protocol::Tcp if self.uses(Policy::Local) => {
                let all = Policy::ALL.into_iter().flat_map(|policy| self.endpoints(policy));
                BTreeSet::from_iter(all).into_iter().copied().collect()
            }
            Protocol::Tcp => self.selection.cluster.endpoints.clone(),
            Protocol::Udp | Protocol::Sctp => self.selection.serving.clone(),
        }
    }

    /// For a TCP port, the endpoints to which `old` may have sent a handshake, and which this one lacks.
    pub fn departed_since(&self, old: &Self) -> Option<Vec<SocketAddr>> {
        let kept = self.keeping_flows();
        let departed = || old.keeping_flows().iter().copied().filter(|it| kept.binary_search(it).is_err()).collect();
        (self.protocol == Protocol::Tcp).then(departed)
    }

    /// Whether it takes more than a pick at random. With one endpoint, a scheduler has nothing to decide.
    pub fn is_scheduled(&self) -> bool {
        let has_choice = |policy| self.uses(policy) && self.endpoints(policy).len() > 1;
        self.affinity_seconds.is_some()
            || self.scheduler != Scheduler::Random && Policy::ALL.into_iter().any(has_choice)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceRoute {
    pub kind: FrontendKind,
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
    pub routes: Vec<(Frontend, ServiceRoute)>,
    pub health_checks: Vec<HealthCheck>,
    pub cost: usize,
}

impl ServicePlan {
    /// The caller has worked out the `cost` with this `scheduler`, and found room for it.
    pub fn new(
        name: &Name,
        service: &Service,
        slices: &[&Slice],
        node: &LocalNode,
        (scheduler, cost): (Scheduler, usize),
    ) -> Result<Self, String> {
        let takes = |protected: &&SocketAddr| {
            service.external_ips.contains(&protected.ip())
                && service.ports.iter().any(|it| (it.protocol, it.port) == (Protocol::Tcp, protected.port()))
        };
        if let Some(protected) = node.protected_addresses.iter().find(takes) {
            return Err(format!("an external IP would take {protected}, the API server's or the agent's health port"));
        }
        let mut whole = Self { cost, ..Self::default() };
        for &cluster_ip in &service.cluster_ips {
            let family = Family::of(cluster_ip);
            let listings = Listings::new(slices, family);
            let balancers = service.load_balancer_ips.iter().map(|&ip| (FrontendKind::LoadBalancer, ip));
            let externals = service.external_ips.iter().map(|&ip| (FrontendKind::ExternalIp, ip));
            let addresses = [(FrontendKind::ClusterIp, cluster_ip)].into_iter().chain(balancers).chain(externals);
            let addresses: Vec<_> = addresses.filter(|(_, ip)| family.has(*ip)).collect();
            let source_ranges: Option<SourceRanges> = SourceRanges::of(service, family, node);
            let first_route: usize = whole.routes.len();
            for service_port @ &ServicePort { protocol, port, node_port, .. } in service.ports.iter() {
                let listings = listings.of(service_port);
                let frontends = addresses.len() + usize::from(node_port.is_some());
                let plan = Arc::new(PortPlan {
                    service: name.clone(),
                    created: service.created,
                    protocol,
                    port,
                    selection: Selection::of(protocol, listings, node.zone.as_deref()),
                    internal_policy: service.internal_policy,
                    external_policy: service.external_policy,
                    affinity_seconds: service.affinity_seconds,
                    scheduler,
                    source_ranges: source_ranges.clone(),
                    has_other_balancer: service.has_other_balancer,
                    shares_endpoints: limits::shares_endpoints(frontends, listings.iter().map(|it| it.1.len()).sum()),
                });
                limits::check_endpoint_count(port, plan.endpoints(Policy::Cluster).len())?;
                let mut frontends: Vec<_> =
                    addresses.iter().map(|&(kind, ip)| (kind, Frontend::Address { ip, protocol, port })).collect();
                if let Some(port) = node_port {
                    frontends.insert(1, (FrontendKind::NodePort, Frontend::NodePort { family, protocol, port }));
                }
                whole
                    .routes
                    .extend(frontends.into_iter().map(|(kind, at)| (at, ServiceRoute { kind, plan: plan.clone() })));
            }
            // Each port has exactly one ClusterIP route.
            let ports = whole.routes[first_route..].iter().filter(|(_, route)| route.kind == FrontendKind::ClusterIp);
            if let Some(check) = health_check(service, family, ports.map(|(_, route)| &route.plan)) {
                whole.health_checks.push(check);
            }
        }
        Ok(whole)
    }
}

/// Counts the ready local endpoints that these ports of one family send to.
pub(super) fn health_check<'a>(
    service: &Service,
    family: Family,
    plans: impl Iterator<Item = &'a Arc<PortPlan>>,
) -> Option<HealthCheck> {
    let port: u16 = service.health_check_port?;
    let ready = plans.filter(|plan| plan.selection.local.basis == Basis::Ready);
    let ready_here: BTreeSet<IpAddr> =
        ready.flat_map(|plan| plan.endpoints(Policy::Local)).map(SocketAddr::ip).collect();
    Some(HealthCheck { family, port, local_endpoints: ready_here.len() })
}
