//! Who owns a frontend that several Services ask for.

use std::net::IpAddr;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::{FrontendKind, Name, ServiceRoute};
use crate::Frontend;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conflict {
    pub frontend: Frontend,
    pub owner: Name,
    pub loser: Name,
}

/// The routes that Services want at each frontend, the winner first. The order does not depend on arrival order.
#[derive(Debug, Default)]
pub(super) struct Claims(IndexMap<Frontend, SmallVec<[ServiceRoute; 1]>, ahash::RandomState>);

impl Claims {
    pub fn add(&mut self, frontend: Frontend, route: ServiceRoute) {
        let claims = self.0.entry(frontend).or_default();
        let place = claims.partition_point(|other| rank(other) <= rank(&route));
        claims.insert(place, route);
    }

    /// Returns the strongest claim that the Service had.
    pub fn withdraw(&mut self, frontend: Frontend, service: &Name) -> Option<ServiceRoute> {
        let claims = self.0.get_mut(&frontend)?;
        let strongest = claims.iter().find(|route| route.plan.service == *service).cloned();
        claims.retain(|route| route.plan.service != *service);
        if claims.is_empty() {
            self.0.swap_remove(&frontend);
        }
        strongest
    }

    /// Each frontend's [`winner`](Self::winner).
    pub fn winners(&self, node_port_addresses: &[IpAddr]) -> impl Iterator<Item = (Frontend, &ServiceRoute)> {
        let firsts = self.0.iter().filter_map(|(&frontend, claims)| Some((frontend, claims.first()?)));
        firsts.filter(|&(frontend, first)| self.node_port_over(frontend, first, node_port_addresses).is_none())
    }

    pub fn has(&self, frontend: Frontend) -> bool {
        self.0.contains_key(&frontend)
    }

    /// The route to install at `frontend`.
    pub fn winner(&self, frontend: Frontend, node_port_addresses: &[IpAddr]) -> Option<&ServiceRoute> {
        let first = self.first(frontend)?;
        self.node_port_over(frontend, first, node_port_addresses).is_none().then_some(first)
    }

    pub fn conflicts(&self, frontend: Frontend, node_port_addresses: &[IpAddr]) -> Vec<Conflict> {
        let Some(claims @ [first, ..]) = self.0.get(&frontend).map(SmallVec::as_slice) else { return Vec::new() };
        let owner = &self.node_port_over(frontend, first, node_port_addresses).unwrap_or(first).plan.service;
        let losers = claims.iter().map(|route| &route.plan.service).filter(|service| *service != owner);
        losers.map(|loser| Conflict { frontend, owner: owner.clone(), loser: loser.clone() }).collect()
    }

    fn first(&self, frontend: Frontend) -> Option<&ServiceRoute> {
        self.0.get(&frontend)?.first()
    }

    /// Finds another Service's NodePort that `claim` would shadow by using one of the node's addresses.
    fn node_port_over(
        &self,
        frontend: Frontend,
        claim: &ServiceRoute,
        node_port_addresses: &[IpAddr],
    ) -> Option<&ServiceRoute> {
        let hides = claim.kind > FrontendKind::NodePort && node_port_addresses.contains(&frontend.ip()?);
        hides.then(|| self.first(frontend.on_node()))?.filter(|other| other.plan.service != claim.plan.service)
    }
}

fn rank(route: &ServiceRoute) -> (FrontendKind, i64, &Name) {
    (route.kind, route.plan.created, &route.plan.service)
}
