//! Holds the API objects, and replans only the Services that a change affects.

mod outcome;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ahash::{HashMap, HashSet, RandomState};
use indexmap::IndexMap;
use ipnet::IpNet;
use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::claims::Claims;
use super::interner::Interner;
use super::limits::{self, Budget, Granted};
use super::queue::Queue;
use super::reserved::Reserved;
use super::route::ServicePlan;
use super::{
    Conflict, FrontendKind, HealthCheck, LocalNode, Name, Policy, Service, ServicePort, ServiceRoute, Size, Slice,
};
use crate::{Family, Frontend, PerFamily, Refusal};

#[derive(Debug, Default)]
pub struct ServiceChanges {
    /// Each frontend at most once; `None` when it is gone.
    pub routes: Vec<(Frontend, Option<ServiceRoute>)>,
    pub health_checks: Vec<(Name, Vec<HealthCheck>)>,
    /// This field and those below hold only what is new in this plan.
    pub conflicts: Vec<Conflict>,
    pub refusals: Vec<Refusal>,
    /// The Services that are served at random, though they ask for another scheduler.
    pub fallbacks: Vec<Refusal>,
    /// The Services that are served without some of their external IPs.
    pub refused_ips: Vec<Refusal>,
}

#[derive(Debug, Default)]
struct Entry {
    service: Option<Service>,
    slices: SmallVec<[Name; 1]>,
    /// This field and those below describe the plan in force. For a refused Service, that is a kept one.
    frontends: SmallVec<[Frontend; 1]>,
    health_checks: ThinVec<HealthCheck>,
    no_local_endpoints: PerFamily<NoLocalEndpoints>,
    cost: usize,
}

#[derive(Debug)]
struct Refused {
    cause: String,
    /// The Service's cost, if it would fit once other Services free some of the budget.
    needs: Option<usize>,
}

/// Service ports whose `Local` policy finds no endpoint here, though there are some elsewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoLocalEndpoints {
    pub internal: u32,
    pub external: u32,
}

#[derive(Debug, Default)]
pub struct Planner {
    node: LocalNode,
    reserved: Reserved,
    /// Unlike a hash table, an `IndexMap` does not touch the memory of its spare room.
    entries: IndexMap<Name, Entry, RandomState>,
    slices: IndexMap<Name, Arc<Slice>, RandomState>,
    service_ports: Interner<ServicePort>,
    claims: Claims,
    conflicts: HashMap<Frontend, HashSet<Conflict>>,
    no_local_endpoints: PerFamily<NoLocalEndpoints>,
    budget: Budget,
    refused: BTreeMap<Name, Refused>,
    /// The last plan that was accepted, for each refused Service that still has some of its frontends.
    last_good: BTreeMap<Name, ServicePlan>,
    fallbacks: BTreeMap<Name, String>,
    refused_ips: BTreeMap<Name, String>,
    queue: Queue,
    /// What the last plan replaced, in case the kernel refuses it.
    replaced: HashMap<Name, ServicePlan>,
    /// The frontends whose claims have changed. `changes` collects everything else that the next plan must report.
    touched: BTreeSet<Frontend>,
    changes: ServiceChanges,
}

impl Planner {
    pub fn set_node(&mut self, node: LocalNode) {
        if node != self.node {
            self.node = node;
            for name in self.entries.keys() {
                self.queue.push(name);
            }
        }
    }

    /// Takes the ranges of pods and of ClusterIPs, and replans only the Services whose external IPs that concerns.
    pub fn set_reserved_ranges(&mut self, ranges: impl Iterator<Item = IpNet>) {
        let old: Reserved = std::mem::replace(&mut self.reserved, Reserved::new(ranges));
        for (name, entry) in &self.entries {
            let mut external_ips = entry.service.iter().flat_map(|service| &service.external_ips);
            if external_ips.any(|&ip| old.holds(ip) != self.reserved.holds(ip)) {
                self.queue.push(name);
            }
        }
    }

    /// Takes what an earlier agent [kept](Self::kept_sizes). Call it after the first lists, and before the first plan.
    pub fn recall(&mut self, name: Name, size: &Size) {
        let Some(entry) = self.entries.get_mut(&name).filter(|entry| entry.service.is_some()) else { return };
        let plan: ServicePlan = size.plan(&name);
        self.budget.change(&name, std::mem::replace(&mut entry.cost, plan.cost), plan.cost);
        self.last_good.insert(name, plan);
    }

    /// The last good size of each refused Service that still has rules.
    pub fn kept_sizes(&self) -> impl Iterator<Item = (&Name, Size)> {
        self.last_good.iter().map(|(name, plan)| (name, Size::of(plan)))
    }

    /// How many frontends each of those has. While a Service stays refused, its size changes only by losing some.
    pub fn kept_frontends(&self) -> Vec<(Name, usize)> {
        self.last_good.iter().map(|(name, plan)| (name.clone(), plan.routes.len())).collect()
    }

    pub fn set_service(&mut self, name: Name, mut service: Option<Service>) {
        if self.entries.get(&name).and_then(|entry| entry.service.as_ref()) != service.as_ref() {
            // A Service of that name may be back before the next plan, and must not inherit this one's rules.
            if service.is_none() {
                self.take_last_good(&name);
                self.put_in_force(&name, ServicePlan::default());
            }
            // If this version is refused too, it is reported again.
            self.refused.remove(&name);
            self.fallbacks.remove(&name);
            self.refused_ips.remove(&name);
            if let Some(service) = &mut service {
                self.service_ports.share(&mut service.ports);
            }
            self.touch(name).service = service;
        }
    }

    /// Says whether that changed anything.
    pub fn set_slice(&mut self, name: Name, slice: Option<impl Into<Arc<Slice>>>) -> bool {
        let slice: Option<Arc<Slice>> = slice.map(Into::into);
        if self.slices.get(&name) == slice.as_ref() {
            // The caller keeps this copy, so let the equal one go.
            if let Some(slice) = slice {
                self.slices.insert(name, slice);
            }
            return false;
        }
        if let Some(old) = self.slices.swap_remove(&name) {
            self.touch(old.service.clone()).slices.retain(|other| *other != name);
        }
        if let Some(slice) = slice {
            self.touch(slice.service.clone()).slices.push(name.clone());
            self.slices.insert(name, slice);
        }
        true
    }

    fn touch(&mut self, service: Name) -> &mut Entry {
        self.queue.push(&service);
        self.entries.entry(service).or_default()
    }

    pub fn node(&self) -> &LocalNode {
        &self.node
    }

    /// Plans every queued Service, and returns what may have changed since the last plan.
    pub fn plan(&mut self) -> ServiceChanges {
        let mut services = self.queue.take_all();
        // Oldest first, so that the older Services win if not all fit. One that was refused holds its share
        // already, and must not grow at the cost of a younger one that was served.
        let created = |name: &Name| Some(self.entries.get(name)?.service.as_ref()?.created);
        services.sort_by_cached_key(|name| (self.last_good.contains_key(name), created(name)));
        self.plan_these(services)
    }

    /// Plans as much as is quick to commit. Call it again while there [is more](Self::has_more).
    pub fn plan_a_turn(&mut self) -> ServiceChanges {
        let mut queue = std::mem::take(&mut self.queue);
        let services = queue.take_turn(|name| {
            let (held, wanted) = self.costs(name);
            match self.budget.excess(name, held, wanted) {
                Some(_) if held == 0 => 0,
                // A refused Service that has rules still follows its endpoints, however many they are.
                _ => held.max(wanted),
            }
        });
        self.queue = queue;
        self.plan_these(services)
    }

    pub fn has_more(&self) -> bool {
        !(self.queue.is_empty() && self.touched.is_empty() && self.changes.refusals.is_empty())
    }

    /// Call when the kernel rejects a Service's last plan. The next plan goes back to the size of the one before.
    pub fn revert_refused(&mut self, Refusal { object, cause }: Refusal) {
        self.take_last_good(&object);
        // There is none if the kernel has rejected a kept plan, and the Service then has no rules.
        let earlier: ServicePlan = self.replaced.remove(&object).unwrap_or_default();
        self.keep(&object, earlier);
        self.refuse(object, cause, None);
    }

    fn plan_these(&mut self, services: Vec<Name>) -> ServiceChanges {
        self.replaced = HashMap::default();
        for name in services {
            self.replan(name);
        }
        for (name, refused) in &self.refused {
            let held = || self.entries.get(name).map_or(0, |entry| entry.cost);
            if refused.needs.is_some_and(|wanted| self.budget.excess(name, held(), wanted).is_none()) {
                self.queue.push(name);
            }
        }

        let mut changes = std::mem::take(&mut self.changes);
        let mut touched = std::mem::take(&mut self.touched);
        let on_node = &self.node.node_port_addresses;
        let node_ports = touched.iter().filter(|frontend| frontend.ip().is_none());
        let on_addresses = node_ports.flat_map(|frontend| on_node.iter().map(|&ip| frontend.at(ip)));
        let contested: Vec<_> = on_addresses.filter(|&frontend| self.claims.has(frontend)).collect();
        touched.extend(contested);
        changes.routes.reserve_exact(touched.len());
        for frontend in touched {
            changes.routes.push((frontend, self.claims.winner(frontend, on_node).cloned()));
            let known = self.conflicts.remove(&frontend).unwrap_or_default();
            let conflicts = self.claims.conflicts(frontend, on_node);
            changes.conflicts.extend(conflicts.iter().filter(|conflict| !known.contains(conflict)).cloned());
            if !conflicts.is_empty() {
                self.conflicts.insert(frontend, conflicts.into_iter().collect());
            }
        }
        changes
    }

    fn objects(&self, name: &Name) -> Option<(&Service, Vec<&Slice>)> {
        let entry = self.entries.get(name)?;
        Some((
            entry.service.as_ref()?,
            entry.slices.iter().filter_map(|slice| self.slices.get(slice)).map(Arc::as_ref).collect(),
        ))
    }

    /// The cost of the plan in force, and the cost of the plan that the current objects ask for.
    fn costs(&self, name: &Name) -> (usize, usize) {
        let held = self.entries.get(name).map_or(0, |entry| entry.cost);
        let wanted = match self.objects(name) {
            Some((service, slices)) => self.budget.scheduler(name, held, service, &slices).cost,
            None => 0,
        };
        (held, wanted)
    }

    fn replan(&mut self, name: Name) {
        let Some((service, slices)) = self.objects(&name) else {
            if self.entries.get(&name).is_some_and(|entry| entry.slices.is_empty()) {
                self.entries.swap_remove(&name);
            }
            return;
        };
        let held = self.entries[&name].cost;
        let Granted { scheduler, cost: wanted, fallback } = self.budget.scheduler(&name, held, service, &slices);
        let (screened, refused_ip) = self.reserved.screen(service, &self.node);
        let plan = match self.budget.excess(&name, held, wanted) {
            Some(cause) => Err((cause, (wanted <= limits::SERVICE_LIMIT).then_some(wanted))),
            None => ServicePlan::new(&name, &screened, &slices, &self.node, (scheduler, wanted))
                .map_err(|cause| (cause, None)),
        };
        self.note_refused_ip(&name, refused_ip);
        let last_good: ServicePlan = self.take_last_good(&name);
        match plan {
            Ok(plan) => {
                self.put_in_force(&name, plan);
                self.refused.remove(&name);
                self.note_fallback(&name, fallback);
                if !last_good.routes.is_empty() {
                    self.replaced.insert(name, last_good);
                }
            }
            Err((cause, needs)) => {
                self.keep(&name, last_good);
                self.refuse(name, cause, needs);
            }
        }
    }

    /// Serves a refused Service within what is left of its last good plan.
    fn keep(&mut self, name: &Name, mut last_good: ServicePlan) {
        let Some((service, slices)) = self.objects(name) else { return };
        last_good.trim_to(&self.reserved.screen(service, &self.node).0, &self.node);
        if last_good.routes.is_empty() {
            return self.put_in_force(name, last_good);
        }
        let with_ranges: usize = last_good.cost + limits::source_ranges_cost(service);
        let has_room: bool = self.budget.excess(name, self.entries[name].cost, with_ranges).is_none();
        let plan: ServicePlan = last_good.refilled(service, &slices, &self.node, has_room.then_some(with_ranges));
        self.put_in_force(name, plan);
        self.last_good.insert(name.clone(), last_good);
    }

    fn note_fallback(&mut self, name: &Name, cause: Option<String>) {
        match cause {
            None => drop(self.fallbacks.remove(name)),
            Some(cause) if self.fallbacks.insert(name.clone(), cause.clone()).is_none() => {
                self.changes.fallbacks.push(Refusal { object: name.clone(), cause });
            }
            Some(_) => {}
        }
    }

    fn note_refused_ip(&mut self, name: &Name, ip: Option<IpAddr>) {
        let Some(ip) = ip else { return drop(self.refused_ips.remove(name)) };
        let cause: String = format!("the external IP {ip} is in a range of pods or of ClusterIPs");
        if self.refused_ips.insert(name.clone(), cause.clone()).is_none() {
            self.changes.refused_ips.push(Refusal { object: name.clone(), cause });
        }
    }

    fn refuse(&mut self, name: Name, cause: String, needs: Option<usize>) {
        if self.refused.insert(name.clone(), Refused { cause: cause.clone(), needs }).is_none() {
            self.changes.refusals.push(Refusal { object: name, cause });
        }
    }

    /// Withdraws the Service's routes, and returns its last good plan. Then [put](Self::put_in_force) the next in force.
    fn take_last_good(&mut self, name: &Name) -> ServicePlan {
        let Some(entry) = self.entries.get(name) else { return ServicePlan::default() };
        let routes = entry.frontends.iter().filter_map(|&at| Some((at, self.claims.withdraw(at, name)?))).collect();
        let in_force = ServicePlan { routes, health_checks: Vec::new(), cost: entry.cost };
        self.last_good.remove(name).unwrap_or(in_force)
    }

    fn put_in_force(&mut self, name: &Name, plan: ServicePlan) {
        let Some(entry) = self.entries.get_mut(name) else { return };
        self.touched.extend(&entry.frontends);
        entry.frontends = plan.routes.iter().map(|(frontend, _)| *frontend).collect();
        self.touched.extend(&entry.frontends);
        self.budget.change(name, std::mem::replace(&mut entry.cost, plan.cost), plan.cost);

        let old = entry.no_local_endpoints;
        let new = no_local_endpoints(&plan);
        entry.no_local_endpoints = new;
        for family in Family::ALL {
            let total = &mut self.no_local_endpoints[family];
            total.internal = total.internal + new[family].internal - old[family].internal;
            total.external = total.external + new[family].external - old[family].external;
        }
        for (frontend, route) in plan.routes {
            self.claims.add(frontend, route);
        }
        if *entry.health_checks != *plan.health_checks {
            entry.health_checks = plan.health_checks.clone().into();
            self.changes.health_checks.push((name.clone(), plan.health_checks));
        }
    }
}

fn no_local_endpoints(plan: &ServicePlan) -> PerFamily<NoLocalEndpoints> {
    let mut no_local_endpoints = PerFamily::<NoLocalEndpoints>::default();
    // Every port has exactly one ClusterIP route in each family.
    for (frontend, ServiceRoute { plan, .. }) in
        plan.routes.iter().filter(|(_, route)| route.kind == FrontendKind::ClusterIp)
    {
        if plan.endpoints(Policy::Local).is_empty() && !plan.endpoints(Policy::Cluster).is_empty() {
            no_local_endpoints[frontend.family()].internal += u32::from(plan.internal_policy == Policy::Local);
            no_local_endpoints[frontend.family()].external += u32::from(plan.external_policy == Policy::Local);
        }
    }
    no_local_endpoints
}
