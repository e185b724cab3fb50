//! What Services may cost a node. The unit is the work of writing one map element.

use ahash::HashMap;

use super::{AskedScheduler, DEFAULT_AFFINITY, Locality, Name, Policy, Scheduler, Service, Slice};
use crate::Family;

pub(super) const SERVICE_LIMIT: usize = 200_000;

struct Limits {
    namespace: usize,
    node: usize,
    /// Higher, which keeps a reserve for the namespaces that cost no more than [`MODEST`].
    node_for_modest: usize,
}

const LIMITS: Limits = Limits { namespace: 1_000_000, node: 3_000_000, node_for_modest: 4_000_000 };
/// A Service can do without its scheduler, so schedulers leave room for the Services that come later.
const SCHEDULER_LIMITS: Limits = Limits { namespace: 750_000, node: 2_250_000, node_for_modest: 3_500_000 };
const MODEST: usize = 10_000;

const MAX_ENDPOINTS: usize = 50_000;

const FRONTEND: usize = 4;
const RULE: usize = 16;
const MAP: usize = 200;
/// A range is two elements, in a kind of set that is slower to write.
const RANGE: usize = 4;

/// Whether a port's endpoints get one map for all its frontends, instead of a copy for each in the common maps.
pub(super) fn shares_endpoints(frontends: usize, endpoints: usize) -> bool {
    frontends * endpoints > 256
}

/// An upper bound on a Service's cost, computed without expanding ports × addresses × endpoints.
fn cost(service: &Service, slices: &[&Slice], scheduler: Scheduler) -> usize {
    let is_local = [service.internal_policy, service.external_policy].contains(&Policy::Local);
    let is_sticky = service.affinity_seconds.is_some();
    let mut total = source_ranges_cost(service);
    for family in service.cluster_ips.iter().map(|&ip| Family::of(ip)) {
        // For each port, its endpoints, and those of them that are in a `Local` list too.
        let mut listed = HashMap::<_, [usize; 2]>::default();
        for slice in slices.iter().filter(|slice| slice.family == family) {
            let count = |place| slice.endpoints.iter().filter(|endpoint| endpoint.runs == place).count();
            let all = slice.endpoints.len();
            let here = count(Locality::Here);
            let hairpins = count(Locality::Unstated);
            total += here + hairpins;
            for port in slice.ports.iter() {
                let counts = listed.entry((&port.name, port.protocol)).or_default();
                *counts = [counts[0] + all, counts[1] + if is_local { here } else { 0 }];
            }
        }
        let [balancers, externals] = [&service.load_balancer_ips, &service.external_ips]
            .map(|all| all.iter().filter(|&&ip| family.has(ip)).count());
        let is_filtered: bool = listed_ranges(service, family) > 0;
        for port in service.ports.iter() {
            let [all, local] = listed.get(&(&port.name, port.protocol)).copied().unwrap_or_default();
            let frontends = 1 + usize::from(port.node_port.is_some()) + balancers + externals;
            let picked = match shares_endpoints(frontends, all) {
                true => all + local + MAP * (1 + usize::from(local > 0)),
                false => frontends * (all + local),
            };
            // A port may need chains of its own for its turns, or for its affinity's timeout.
            let rules = match (scheduler, service.affinity_seconds) {
                (Scheduler::RoundRobin, None) => 3,
                (Scheduler::RoundRobin, Some(_)) => 8,
                (_, None | Some(DEFAULT_AFFINITY)) => 0,
                (_, Some(_)) => 8,
            };
            let pool = |count: usize| count + scheduler.slots(count) + rules * RULE * usize::from(count > 0);
            let scheduled = frontends + pool(all) + pool(local);
            let endpoints = if is_sticky || scheduler != Scheduler::Random && all > 1 { scheduled } else { picked };
            // The rule that checks the source leads on to the endpoints, and with affinity through many more rules.
            let filter = usize::from(is_filtered) * RULE * if is_sticky { 4 } else { 1 };
            total = total.saturating_add(frontends * FRONTEND + endpoints + filter);
        }
    }
    total
}

/// All ports and addresses of a family share one set of source ranges.
pub(super) fn source_ranges_cost(service: &Service) -> usize {
    let counts = service.cluster_ips.iter().map(|&ip| listed_ranges(service, Family::of(ip)));
    counts.filter(|&count| count > 0).map(|count| MAP + count * RANGE).sum()
}

/// The most ranges in that set, which may hold the load balancer's own addresses too.
fn listed_ranges(service: &Service, family: Family) -> usize {
    let balancers: usize = service.load_balancer_ips.iter().filter(|&&ip| family.has(ip)).count();
    let ranges: usize = service.source_ranges.iter().filter(|range| family.has(range.addr())).count();
    if balancers > 0 && ranges > 0 { balancers + ranges } else { 0 }
}

pub(super) fn check_endpoint_count(port: u16, count: usize) -> Result<(), String> {
    if count > MAX_ENDPOINTS {
        return Err(format!("port {port} has {count} endpoints, and the limit is {MAX_ENDPOINTS}"));
    }
    Ok(())
}

pub(super) struct Granted {
    pub scheduler: Scheduler,
    pub cost: usize,
    pub fallback: Option<String>,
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
        self.excess_over(&LIMITS, service, held, wanted)
    }

    fn excess_over(&self, limits: &Limits, service: &Name, held: usize, wanted: usize) -> Option<String> {
        if wanted > SERVICE_LIMIT {
            return Some(format!(
                "its ports, addresses and endpoints would cost {wanted} elements, and the limit is {SERVICE_LIMIT}"
            ));
        }
        let more = wanted.checked_sub(held).filter(|&more| more > 0)?;
        let namespace = self.namespaces.get(service.namespace()).unwrap_or(&0) + more;
        let node_limit = if namespace > MODEST { limits.node } else { limits.node_for_modest };
        let full =
            |holder, limit| format!("the Services of {holder} would cost more than the limit of {limit} elements");
        if namespace > limits.namespace {
            return Some(full("its namespace", limits.namespace));
        }
        (self.node + more > node_limit).then(|| full("the cluster", node_limit))
    }

    /// The scheduler that a Service gets, its cost with that, and why that is not the one that it asks for.
    pub fn scheduler(&self, name: &Name, held: usize, service: &Service, slices: &[&Slice]) -> Granted {
        let fallback = match service.scheduler {
            AskedScheduler::Unstated | AskedScheduler::Known(Scheduler::Random) => None,
            AskedScheduler::Known(scheduler) => {
                let cost = cost(service, slices, scheduler);
                match self.excess_over(&SCHEDULER_LIMITS, name, held, cost) {
                    None => return Granted { scheduler, cost, fallback: None },
                    Some(excess) => Some(format!("with the scheduler {scheduler}, {excess}")),
                }
            }
            AskedScheduler::Unknown(ref name) => {
                Some(format!("the scheduler {name:?} is none of {}", Scheduler::ALL.map(Scheduler::name).join(", ")))
            }
        };
        Granted { scheduler: Scheduler::Random, cost: cost(service, slices, Scheduler::Random), fallback }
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
