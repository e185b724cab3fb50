//! Keeps the API's facts and plans again only the Services that they touch.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::claims::Claims;
use super::route::ServicePlan;
use super::selection::candidates;
use super::{Conflict, HealthCheck, Kind, LocalNode, Name, Policy, Route, Service, Slice, Standing};
use crate::{Family, Frontend, PerFamily};

#[derive(Debug, Default)]
pub struct Changes {
    /// Each frontend at most once; `None` when it is gone.
    pub routes: Vec<(Frontend, Option<Route>)>,
    pub health_checks: Vec<(Name, Vec<HealthCheck>)>,
    /// Only those that are new.
    pub conflicts: Vec<Conflict>,
}

#[derive(Debug, Default)]
struct Entry {
    /// Boxed, since a hash table's spare room grows with its entries.
    service: Option<Box<Service>>,
    slices: Vec<Name>,
    frontends: Box<[Frontend]>,
    health_checks: Box<[HealthCheck]>,
    starved: PerFamily<Starved>,
}

/// Service ports whose `Local` policy finds no endpoint here, though there are some elsewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Starved {
    pub internal: u32,
    pub external: u32,
}

#[derive(Debug, Default)]
pub struct Planner {
    node: LocalNode,
    entries: HashMap<Name, Entry>,
    slices: HashMap<Name, Slice>,
    claims: Claims,
    conflicts: HashMap<Frontend, Vec<Conflict>>,
    starved: PerFamily<Starved>,
    dirty: HashSet<Name>,
}

impl Planner {
    pub fn set_node(&mut self, node: LocalNode) {
        if node != self.node {
            self.node = node;
            self.dirty.extend(self.entries.keys().cloned());
        }
    }

    pub fn set_service(&mut self, name: Name, service: Option<Service>) {
        if self.entries.get(&name).and_then(|entry| entry.service.as_deref()) != service.as_ref() {
            self.touch(name).service = service.map(Box::new);
        }
    }

    /// Says whether that changed anything.
    pub fn set_slice(&mut self, name: Name, slice: Option<Slice>) -> bool {
        if self.slices.get(&name) == slice.as_ref() {
            return false;
        }
        if let Some(old) = self.slices.remove(&name) {
            self.touch(old.service).slices.retain(|other| *other != name);
        }
        if let Some(slice) = slice {
            let names = &mut self.touch(slice.service.clone()).slices;
            names.reserve_exact(1);
            names.push(name.clone());
            self.slices.insert(name, slice);
        }
        true
    }

    fn touch(&mut self, service: Name) -> &mut Entry {
        self.dirty.insert(service.clone());
        self.entries.entry(service).or_default()
    }

    pub fn node(&self) -> &LocalNode {
        &self.node
    }

    /// What may have changed since the last call.
    pub fn plan(&mut self) -> Changes {
        let mut changes = Changes::default();
        let mut touched = BTreeSet::new();
        for name in std::mem::take(&mut self.dirty) {
            self.replan(name, &mut touched, &mut changes);
        }
        let on_node = &self.node.node_port_addresses;
        let node_ports = touched.iter().filter(|frontend| frontend.ip().is_none());
        let rivals = node_ports.flat_map(|frontend| on_node.iter().map(|&ip| frontend.at(ip)));
        let rivals: Vec<_> = rivals.filter(|&rival| self.claims.has(rival)).collect();
        touched.extend(rivals);
        for frontend in touched {
            changes.routes.push((frontend, self.claims.winner(frontend, on_node).cloned()));
            let known = self.conflicts.remove(&frontend).unwrap_or_default();
            let conflicts = self.claims.conflicts(frontend, on_node);
            changes.conflicts.extend(conflicts.iter().filter(|conflict| !known.contains(conflict)).cloned());
            if !conflicts.is_empty() {
                self.conflicts.insert(frontend, conflicts);
            }
        }
        changes
    }

    fn replan(&mut self, name: Name, touched: &mut BTreeSet<Frontend>, changes: &mut Changes) {
        let Some(entry) = self.entries.get_mut(&name) else { return };
        let slices: Vec<_> = entry.slices.iter().filter_map(|slice| self.slices.get(slice)).collect();
        let plan = entry.service.as_ref().map(|service| ServicePlan::new(&name, service, &slices, &self.node));
        let plan = plan.unwrap_or_default();

        for &frontend in &entry.frontends {
            self.claims.withdraw(frontend, &name);
            touched.insert(frontend);
        }
        entry.frontends = plan.routes.iter().map(|(frontend, _)| *frontend).collect();
        touched.extend(&entry.frontends);

        let (old, new) = (entry.starved, starved(&plan));
        entry.starved = new;
        for family in Family::ALL {
            let total = &mut self.starved[family];
            total.internal = total.internal + new[family].internal - old[family].internal;
            total.external = total.external + new[family].external - old[family].external;
        }
        for (frontend, route) in plan.routes {
            self.claims.add(frontend, route);
        }
        if *entry.health_checks != *plan.health_checks {
            entry.health_checks = plan.health_checks.clone().into();
            changes.health_checks.push((name.clone(), plan.health_checks));
        }
        if entry.service.is_none() && entry.slices.is_empty() {
            self.entries.remove(&name);
        }
    }

    /// Every route, as of the last [`plan`](Self::plan).
    pub fn routes(&self) -> impl Iterator<Item = (Frontend, &Route)> {
        self.claims.frontends().filter_map(|frontend| Some((frontend, self.route(frontend)?)))
    }

    pub fn route(&self, frontend: Frontend) -> Option<&Route> {
        self.claims.winner(frontend, &self.node.node_port_addresses)
    }

    /// Those that the Service asks for, whether or not it has won them.
    pub fn frontends_of(&self, service: &Name) -> Option<&[Frontend]> {
        self.entries.get(service).filter(|entry| entry.service.is_some()).map(|entry| &*entry.frontends)
    }

    /// Every endpoint of the route's port, chosen under `policy` or passed over.
    pub fn standings(&self, frontend: Frontend, Route { plan, .. }: &Route, policy: Policy) -> Vec<Standing> {
        let Some(Entry { service: Some(service), slices, .. }) = self.entries.get(&plan.service) else {
            return Vec::new();
        };
        let Some(port) = service.ports.iter().find(|it| (it.protocol, it.port) == (plan.protocol, plan.port)) else {
            return Vec::new();
        };
        let slices =
            slices.iter().filter_map(|name| self.slices.get(name)).filter(|slice| slice.family == frontend.family());
        let choice = if policy == Policy::Local { &plan.selection.local } else { &plan.selection.cluster };
        candidates(port, slices)
            .into_iter()
            .map(|(address, endpoint)| choice.standing(policy, address, endpoint))
            .collect()
    }

    pub fn starved(&self, family: Family) -> Starved {
        self.starved[family]
    }
}

fn starved(plan: &ServicePlan) -> PerFamily<Starved> {
    let mut starved = PerFamily::<Starved>::default();
    // Every port has exactly one ClusterIP route in each family.
    for (frontend, Route { plan, .. }) in plan.routes.iter().filter(|(_, route)| route.kind == Kind::ClusterIp) {
        if plan.endpoints(Policy::Local).is_empty() && !plan.endpoints(Policy::Cluster).is_empty() {
            starved[frontend.family()].internal += u32::from(plan.internal_policy == Policy::Local);
            starved[frontend.family()].external += u32::from(plan.external_policy == Policy::Local);
        }
    }
    starved
}
