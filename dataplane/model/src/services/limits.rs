//! What Services may cost a node. The unit is the work of writing one map element.

use std::collections::HashMap;

use super::{Name, Place, Policy, PortPlan, Service, Slice};
use crate::Family;

pub(super) const SERVICE_LIMIT: usize = 200_000;
const NAMESPACE_LIMIT: usize = 1_000_000;
const NODE_LIMIT: usize = 4_000_000;
/// This much of the node's limit is reserved for namespaces that cost no more than [`MODEST`].
const RESERVE: usize = 1_000_000;
const MODEST: usize = 10_000;

const MAX_ENDPOINTS: usize = 50_000;
/// With affinity each endpoint needs two rules, which a new connection may have to traverse.
const MAX_STICKY_ENDPOINTS: usize = 5000;

/// The cost of a frontend. Whenever one is added, the kernel walks all frontends and the rules that they lead to.
const FRONTEND: usize = 4;
const RULE: usize = 16;
const MAP: usize = 200;

/// Whether a port's endpoints get one map for all its frontends, instead of a copy for each in the common maps.
pub(super) fn shares_endpoints(frontends: usize, endpoints: usize) -> bool {
    frontends * endpoints > 256
}

/// An upper bound on a Service's cost, computed without expanding ports × addresses × endpoints.
pub(super) fn cost(service: &Service, slices: &[&Slice]) -> usize {
    let is_local = [service.internal_policy, service.external_policy].contains(&Policy::Local);
    let mut total = 0_usize;
    for family in service.cluster_ips.iter().map(|&ip| Family::of(ip)) {
        // For each port, its endpoints, and those of them that are in a `Local` list too.
        let mut listed = HashMap::<_, [usize; 2]>::new();
        for slice in slices.iter().filter(|slice| slice.family == family) {
            let count = |place| slice.endpoints.iter().filter(|endpoint| endpoint.runs == place).count();
            let (all, here, hairpins) = (slice.endpoints.len(), count(Place::Here), count(Place::Unstated));
            total += here + hairpins;
            for port in &slice.ports {
                let counts = listed.entry((&port.name, port.protocol)).or_default();
                *counts = [counts[0] + all, counts[1] + if is_local { here } else { 0 }];
            }
        }
        let [balancers, externals] = [&service.load_balancer_ips, &service.external_ips]
            .map(|all| all.iter().filter(|&&ip| family.has(ip)).count());
        let ranges = service.source_ranges.iter().filter(|range| balancers > 0 && family.has(range.addr())).count();
        for port in &service.ports {
            let [all, local] = listed.get(&(&port.name, port.protocol)).copied().unwrap_or_default();
            let frontends = 1 + usize::from(port.node_port.is_some()) + balancers + externals;
            let sticky_rules = if service.affinity_seconds.is_some() { 2 * (all + local) } else { 0 };
            let endpoints = match service.affinity_seconds {
                // A port with affinity has chains of its own, with a few more rules.
                Some(_) => (sticky_rules + 4) * RULE + sticky_rules * frontends,
                None if shares_endpoints(frontends, all) => all + local + MAP * (1 + usize::from(local > 0)),
                None => frontends * (all + local),
            };
            // Each source range is a rule that leads on to the endpoints.
            let filter = ranges * (RULE + balancers * (FRONTEND + sticky_rules));
            total = total.saturating_add(frontends * FRONTEND + endpoints + filter);
        }
    }
    total
}

pub(super) fn too_many_endpoints(plan: &PortPlan) -> Option<String> {
    let count = plan.endpoints(Policy::Cluster).len();
    let (most, kind) =
        if plan.affinity_seconds.is_some() { (MAX_STICKY_ENDPOINTS, " with affinity") } else { (MAX_ENDPOINTS, "") };
    (count > most).then(|| format!("port {} has {count} endpoints, and the limit{kind} is {most}", plan.port))
}

/// What the Services in force cost.
#[derive(Debug, Default)]
pub(super) struct Budget {
    namespaces: HashMap<Box<str>, usize>,
    node: usize,
}

impl Budget {
    /// Returns the limit that a Service would exceed if its cost went from `held` to `wanted`, as a message.
    pub fn excess(&self, service: &Name, held: usize, wanted: usize) -> Option<String> {
        if wanted > SERVICE_LIMIT {
            return Some(format!(
                "its ports, addresses and endpoints would cost {wanted} elements, and the limit is {SERVICE_LIMIT}"
            ));
        }
        let more = wanted.checked_sub(held).filter(|&more| more > 0)?;
        let namespace = self.namespaces.get(service.namespace()).unwrap_or(&0) + more;
        let node_limit = if namespace > MODEST { NODE_LIMIT - RESERVE } else { NODE_LIMIT };
        let full =
            |holder, limit| format!("the Services of {holder} would cost more than the limit of {limit} elements");
        if namespace > NAMESPACE_LIMIT {
            return Some(full("its namespace", NAMESPACE_LIMIT));
        }
        (self.node + more > node_limit).then(|| full("the cluster", node_limit))
    }

    pub fn change(&mut self, service: &Name, held: usize, wanted: usize) {
        self.node = self.node + wanted - held;
        let namespace = self.namespaces.entry(service.namespace().into()).or_default();
        *namespace = *namespace + wanted - held;
        if *namespace == 0 {
            self.namespaces.remove(service.namespace());
        }
    }
}
