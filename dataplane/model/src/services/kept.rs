//! What serves a Service whose spec is refused.
//!
//! Its last good plan gives only the size: the frontends, and how many endpoints each port may have. Who gets in and
//! where they go always comes from the current objects, since an address that has left may be another tenant's by now.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use ipnet::IpNet;

use super::limits::SERVICE_LIMIT;
use super::route::{ServicePlan, health_check};
use super::selection::{Listing, Listings};
use super::{
    FrontendKind, LocalNode, Policy, PortPlan, Selection, Service, ServicePort, ServiceRoute, Slice, SourceRanges,
};
use crate::{Family, Protocol};

type PortKey = (Protocol, u16);

impl ServicePlan {
    /// Drops the addresses and ports that the new spec no longer has, since another Service may own them by now.
    pub fn trim_to(&mut self, service: &Service, node: &LocalNode) {
        let ports: HashMap<PortKey, &ServicePort> = ports_of(service);
        let cluster_ips: HashSet<IpAddr> = service.cluster_ips.iter().copied().collect();
        let balancers: HashSet<IpAddr> = service.load_balancer_ips.iter().copied().collect();
        let externals: HashSet<IpAddr> = service.external_ips.iter().copied().collect();
        self.routes.retain(|(frontend, ServiceRoute { kind, plan })| {
            let Some(port) = ports.get(&(plan.protocol, plan.port)) else { return false };
            let has = |addresses: &HashSet<IpAddr>| frontend.ip().is_some_and(|ip| addresses.contains(&ip));
            let is_protected: bool =
                plan.protocol == Protocol::Tcp && node.protected_addresses.contains(&frontend.socket_address());
            plan.created == service.created
                && cluster_ips.iter().any(|&ip| frontend.family().has(ip))
                && match kind {
                    FrontendKind::ClusterIp => has(&cluster_ips),
                    FrontendKind::NodePort => port.node_port == Some(frontend.port()),
                    FrontendKind::LoadBalancer => has(&balancers),
                    // As a load balancer's address, it would have to obey the source ranges.
                    FrontendKind::ExternalIp => has(&externals) && !has(&balancers) && !is_protected,
                }
        });
        if self.routes.is_empty() {
            *self = Self::default();
        }
    }

    /// This [trimmed](Self::trim_to) plan with the current endpoints, traffic policies and source ranges.
    ///
    /// `cost_with_ranges` is its cost with all the source ranges, if the budget has room for those.
    pub fn refilled(
        &self,
        service: &Service,
        slices: &[&Slice],
        node: &LocalNode,
        cost_with_ranges: Option<usize>,
    ) -> Self {
        let ports: HashMap<PortKey, &ServicePort> = ports_of(service);
        let mut whole = Self { cost: cost_with_ranges.unwrap_or(self.cost), ..Self::default() };
        for family in Family::ALL {
            let routes = || self.routes.iter().filter(|(frontend, _)| frontend.family() == family);
            let old_plans: HashMap<PortKey, &PortPlan> =
                routes().map(|(_, route)| ((route.plan.protocol, route.plan.port), &*route.plan)).collect();
            let Some(any_old_plan) = old_plans.values().next() else { continue };
            let mut source_ranges: Option<SourceRanges> = SourceRanges::of(service, family, node);
            if cost_with_ranges.is_none() {
                let old: &[IpNet] = any_old_plan.source_ranges.as_ref().map_or(&[], SourceRanges::ranges);
                source_ranges = source_ranges.map(|new| SourceRanges::new(at_most(old.len(), new.ranges(), old)));
            }

            let listings = Listings::new(slices, family);
            let mut plans: HashMap<PortKey, Arc<PortPlan>> = HashMap::default();
            for (key, &old) in &old_plans {
                let Some(port) = ports.get(key) else { continue };
                // The slices may be what is too large, so bound the work too.
                let listed: Vec<Listing> = first(room(old) + SERVICE_LIMIT / old_plans.len(), listings.of(port));
                let plan = PortPlan {
                    selection: narrowed(Selection::of(port.protocol, &listed, node.zone.as_deref()), old),
                    internal_policy: service.internal_policy,
                    external_policy: service.external_policy,
                    source_ranges: source_ranges.clone(),
                    ..old.clone()
                };
                plans.insert(*key, Arc::new(plan));
            }
            if let Some(check) = health_check(service, family, plans.values()) {
                whole.health_checks.push(check);
            }
            whole.routes.extend(routes().filter_map(|(frontend, ServiceRoute { kind, plan })| {
                Some((*frontend, ServiceRoute { kind: *kind, plan: plans.get(&(plan.protocol, plan.port))?.clone() }))
            }));
        }
        whole
    }
}

fn ports_of(service: &Service) -> HashMap<PortKey, &ServicePort> {
    service.ports.iter().map(|port| ((port.protocol, port.port), port)).collect()
}

/// How many endpoints the port's cost covers.
fn room(plan: &PortPlan) -> usize {
    plan.endpoints(Policy::Cluster).len().max(plan.endpoints(Policy::Local).len())
}

/// The listings, cut off after `count` endpoints.
fn first<'a>(mut count: usize, listings: &[Listing<'a>]) -> Vec<Listing<'a>> {
    let mut taken: Vec<Listing> = Vec::new();
    for &(port, endpoints) in listings {
        let length: usize = endpoints.len().min(count);
        taken.push((port, &endpoints[..length]));
        count -= length;
    }
    taken
}

/// Leaves no more endpoints than `old` has room for.
fn narrowed(mut selection: Selection, old: &PortPlan) -> Selection {
    for (choice, policy) in [(&mut selection.cluster, Policy::Cluster), (&mut selection.local, Policy::Local)] {
        choice.endpoints = at_most(room(old), &choice.endpoints, old.endpoints(policy)).into();
    }
    let chosen = selection.cluster.endpoints.iter().chain(&*selection.local.endpoints);
    let chosen: HashSet<IpAddr> = chosen.map(SocketAddr::ip).collect();
    selection.hairpin.retain(|ip| chosen.contains(ip));
    selection
}

/// Up to `count` of the `wanted`, sorted. Those that the sorted `old` has too are the last to be left out.
fn at_most<T: Copy + Ord>(count: usize, wanted: &[T], old: &[T]) -> Vec<T> {
    let mut taken: Vec<T> = wanted.to_vec();
    taken.sort_by_cached_key(|item| old.binary_search(item).is_err());
    taken.truncate(count);
    taken.sort_unstable();
    taken
}
