//! The load balancer addresses that a node's rules serve.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::Frontend;
use crate::services::{Basis, FrontendKind, Name, Policy, ServiceRoute};

/// How well a node serves outside clients, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// The policy is `Local`, and the node has no endpoint.
    Unfit,
    /// The policy is `Local`, and the node's endpoints are terminating, or serve only some of the ports.
    Fading,
    Fit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedAddress {
    pub services: BTreeSet<Name>,
    pub fitness: Fitness,
    /// For outside clients. Services that share an address have the same.
    pub policy: Policy,
}

pub type ServedAddresses = BTreeMap<IpAddr, ServedAddress>;

/// Follows the changes of the Service proxy's routes.
#[derive(Default)]
pub struct Served(BTreeMap<Frontend, (Name, Fitness, Policy)>);

impl Served {
    /// Says whether anything has changed.
    pub fn update(&mut self, changes: &[(Frontend, Option<ServiceRoute>)]) -> bool {
        let mut has_changed = false;
        for (frontend, route) in changes {
            let ours = route.as_ref().filter(|it| it.kind == FrontendKind::LoadBalancer && !it.plan.has_other_balancer);
            let new = ours.map(|route| (route.plan.service.clone(), fitness(route), route.plan.external_policy));
            let old = match new.clone() {
                Some(new) => self.0.insert(*frontend, new),
                None => self.0.remove(frontend),
            };
            has_changed |= old != new;
        }
        has_changed
    }

    pub fn addresses(&self) -> ServedAddresses {
        let mut all = ServedAddresses::new();
        for (frontend, &(ref service, fitness, policy)) in &self.0 {
            let Some(address) = frontend.ip() else { continue };
            let served = all.entry(address).or_insert(ServedAddress { services: BTreeSet::new(), fitness, policy });
            served.services.insert(service.clone());
            if served.fitness != fitness {
                served.fitness = Fitness::Fading;
            }
        }
        all
    }
}

fn fitness(route: &ServiceRoute) -> Fitness {
    let local = route.plan.choice(Policy::Local);
    match route.plan.external_policy {
        Policy::Local if local.endpoints.is_empty() => Fitness::Unfit,
        Policy::Local if local.basis == Basis::Terminating => Fitness::Fading,
        Policy::Local | Policy::Cluster => Fitness::Fit,
    }
}
