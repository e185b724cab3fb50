//! What holds as of the last plan.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::{Entry, NoLocalEndpoints, Planner};
use crate::services::selection::candidates;
use crate::services::{EndpointChoice, FrontendKind, Name, Policy, ServiceRoute};
use crate::{Family, Frontend, Refusal};

impl Planner {
    /// Why the Service's current spec was refused, if it was.
    pub fn refusal(&self, service: &Name) -> Option<&str> {
        self.refused.get(service).map(|refused| &*refused.cause)
    }

    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.refused.iter().map(|(name, refused)| Refusal { object: name.clone(), cause: refused.cause.clone() })
    }

    /// Why the Service is served at random, if it asks for another scheduler.
    pub fn fallback(&self, service: &Name) -> Option<&str> {
        self.fallbacks.get(service).map(String::as_str)
    }

    pub fn fallbacks(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.fallbacks.iter().map(|(name, cause)| Refusal { object: name.clone(), cause: cause.clone() })
    }

    /// Why some of the Service's external IPs are not served, if that is so.
    pub fn refused_ip(&self, service: &Name) -> Option<&str> {
        self.refused_ips.get(service).map(String::as_str)
    }

    pub fn refused_ips(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.refused_ips.iter().map(|(name, cause)| Refusal { object: name.clone(), cause: cause.clone() })
    }

    /// Every route, as of the last [`plan`](Self::plan).
    pub fn routes(&self) -> impl Iterator<Item = (Frontend, &ServiceRoute)> {
        self.claims.winners(&self.node.node_port_addresses)
    }

    pub fn route(&self, frontend: Frontend) -> Option<&ServiceRoute> {
        self.claims.winner(frontend, &self.node.node_port_addresses)
    }

    /// The route that a packet to this address and port takes, which may be a NodePort's.
    pub fn route_to(&self, address: Frontend) -> Option<(Frontend, &ServiceRoute)> {
        let is_on_node = address.ip().is_some_and(|ip| self.node.node_port_addresses.contains(&ip));
        let candidates = [Some(address), is_on_node.then(|| address.on_node())];
        candidates.into_iter().flatten().find_map(|frontend| Some((frontend, self.route(frontend)?)))
    }

    /// The Service of each of the addresses that is a ClusterIP. This looks at every frontend.
    pub fn owners(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, &Name> {
        let cluster_ips = self.routes().filter(|(_, route)| route.kind == FrontendKind::ClusterIp);
        let owners = cluster_ips.filter_map(|(frontend, route)| Some((frontend.ip()?, &route.plan.service)));
        if addresses.is_empty() { BTreeMap::new() } else { owners.filter(|(ip, _)| addresses.contains(ip)).collect() }
    }

    /// The frontends in the Service's plan, including those that it lost in a conflict.
    pub fn frontends_of(&self, service: &Name) -> Option<&[Frontend]> {
        self.entries.get(service).filter(|entry| entry.service.is_some()).map(|entry| &*entry.frontends)
    }

    /// Every endpoint of the route's port, chosen under `policy` or passed over.
    pub fn endpoint_choices(
        &self,
        frontend: Frontend,
        ServiceRoute { plan, .. }: &ServiceRoute,
        policy: Policy,
    ) -> Vec<EndpointChoice> {
        let Some(Entry { service: Some(service), slices, .. }) = self.entries.get(&plan.service) else {
            return Vec::new();
        };
        let Some(port) = service.ports.iter().find(|it| (it.protocol, it.port) == (plan.protocol, plan.port)) else {
            return Vec::new();
        };
        let slices = slices
            .iter()
            .filter_map(|name| self.slices.get(name))
            .map(Arc::as_ref)
            .filter(|slice| slice.family == frontend.family());
        candidates(port, slices)
            .into_iter()
            .map(|(address, endpoint)| plan.choice(policy).choice(policy, address, endpoint))
            .collect()
    }

    pub fn no_local_endpoints(&self, family: Family) -> NoLocalEndpoints {
        self.no_local_endpoints[family]
    }
}
