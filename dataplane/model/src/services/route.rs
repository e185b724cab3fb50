//! The plan for one Service, before conflicts with others are settled.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use ipnet::IpNet;

use super::{Basis, Choice, LocalNode, Name, Policy, Scheduler, Selection, Service, ServicePort, Slice, limits};
use crate::{Family, Frontend, Protocol};

/// In order of precedence. The API server allocates ClusterIPs and NodePorts, a controller assigns load balancer
/// addresses, and any user may write an external IP.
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
    pub scheduler: Scheduler,
    /// Who may use the load balancer addresses; empty for everyone.
    pub source_ranges: Arc<[IpNet]>,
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

    /// The endpoints with which conntrack entries may stay, sorted. For TCP that concerns only unanswered handshakes.
    pub fn keeping_flows(&self) -> Arc<[SocketAddr]> {
        match self.protocol {
            Protocol::Tcp if self.uses(Policy::Local) => {
                let all = Policy::ALL.into_iter().flat_map(|policy| self.endpoints(policy));
                BTreeSet::from_iter(all).into_iter().copied().collect()
            }
            Protocol::Tcp => self.selection.cluster.endpoints.clone(),
            Protocol::Udp | Protocol::Sctp => self.selection.serving.clone(),
        }
    }

    /// Whether this is a TCP port that still has every endpoint to which `old` may have sent a handshake.
    pub fn keeps_handshakes_of(&self, old: &Self) -> bool {
        let kept = self.keeping_flows();
        self.protocol == Protocol::Tcp && old.keeping_flows().iter().all(|it| kept.binary_search(it).is_ok())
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
            let mut listings = HashMap::<_, Vec<_>>::default();
            for slice in slices.iter().filter(|slice| slice.family == family) {
                for port in slice.ports.iter() {
                    listings.entry((&port.name, port.protocol)).or_default().push((port.port, &slice.endpoints[..]));
                }
            }
            let balancers = service.load_balancer_ips.iter().map(|&ip| (Kind::LoadBalancer, ip));
            let externals = service.external_ips.iter().map(|&ip| (Kind::ExternalIp, ip));
            let addresses = [(Kind::ClusterIp, cluster_ip)].into_iter().chain(balancers).chain(externals);
            let addresses: Vec<_> = addresses.filter(|(_, ip)| family.has(*ip)).collect();
            let source_ranges = source_ranges(service, family, node);
            let mut ready_here = BTreeSet::new();
            for &ServicePort { name: ref port_name, protocol, port, node_port } in service.ports.iter() {
                let listings = listings.get(&(port_name, protocol)).map_or(&[][..], Vec::as_slice);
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
                    shares_endpoints: limits::shares_endpoints(frontends, listings.iter().map(|it| it.1.len()).sum()),
                });
                limits::too_many_endpoints(&plan).map_or(Ok(()), Err)?;
                if plan.selection.local.basis == Basis::Ready {
                    ready_here.extend(plan.endpoints(Policy::Local).iter().map(SocketAddr::ip));
                }
                let mut frontends: Vec<_> =
                    addresses.iter().map(|&(kind, ip)| (kind, Frontend::Address { ip, protocol, port })).collect();
                frontends.splice(
                    1..1,
                    node_port.map(|port| (Kind::NodePort, Frontend::NodePort { family, protocol, port })),
                );
                whole
                    .routes
                    .extend(frontends.into_iter().map(|(kind, at)| (at, ServiceRoute { kind, plan: plan.clone() })));
            }
            let check = |port| HealthCheck { family, port, local_endpoints: ready_here.len() };
            whole.health_checks.extend(service.health_check_port.map(check));
        }
        Ok(whole)
    }

    /// Trims the last good plan of a Service whose new spec is refused. It drops only the addresses and ports that the
    /// new spec no longer has, since another Service may own them by now.
    pub fn kept_for(mut self, service: &Service) -> Self {
        let ports: HashMap<_, _> = service.ports.iter().map(|it| ((it.protocol, it.port), it.node_port)).collect();
        let [cluster_ips, balancers, externals] =
            [&*service.cluster_ips, &service.load_balancer_ips, &service.external_ips]
                .map(|all| all.iter().copied().collect::<HashSet<_>>());
        self.routes.retain(|(frontend, ServiceRoute { kind, plan })| {
            let Some(&node_port) = ports.get(&(plan.protocol, plan.port)) else { return false };
            let has = |addresses: &HashSet<IpAddr>| frontend.ip().is_some_and(|ip| addresses.contains(&ip));
            plan.created == service.created
                && cluster_ips.iter().any(|&ip| frontend.family().has(ip))
                && match kind {
                    Kind::ClusterIp => has(&cluster_ips),
                    Kind::NodePort => node_port == Some(frontend.port()),
                    Kind::LoadBalancer => has(&balancers),
                    Kind::ExternalIp => has(&externals),
                }
        });
        self.health_checks.retain(|check| Some(check.port) == service.health_check_port);
        if self.routes.is_empty() { Self::default() } else { self }
    }
}

fn source_ranges(service: &Service, family: Family, node: &LocalNode) -> Arc<[IpNet]> {
    let mut ranges = family.ranges(&service.source_ranges);
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
        return Arc::default();
    }
    // A node that holds the balancer's address uses it as the source of its own connections.
    if ranges.iter().any(|range| node.addresses.iter().any(|ip| range.contains(ip))) {
        ranges.extend(service.load_balancer_ips.iter().filter(|&&ip| family.has(ip)).map(|&ip| IpNet::from(ip)));
    }
    IpNet::aggregate(&ranges).into()
}
