//! Tracks what one family's table holds in the kernel, and computes the smallest update to it.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use indexmap::IndexMap;

use super::diff::refill;
use super::numbers::Numbers;
use super::pool::Pools;
use super::{
    Class, Diff, Element, EndpointMap, FrontendKind, List, Masquerade, Policy, PortNumber, PortPlan, ServiceRoute,
    SharedList, SourceRanges, Step, Tag,
};
use crate::counted::{Counted, Reference};
use crate::{Digest, Frontend};

#[derive(Debug)]
struct Installed {
    route: ServiceRoute,
    step: Arc<Step>,
    class: Class,
    port: Option<PortNumber>,
    /// For each [`Policy`], whether its endpoints are in a common map.
    is_listed: [bool; 2],
    /// For each [`Policy`], the endpoints by index, if history has put them in another order than the plan's.
    shuffled: Option<Box<[Arc<[SocketAddr]>; 2]>>,
}

impl Installed {
    /// The endpoints that it has in a common map, by index.
    fn slots(&self, policy: Policy) -> &[SocketAddr] {
        match &self.shuffled {
            _ if !self.is_listed[policy as usize] => &[],
            Some(slots) => &slots[policy as usize],
            None => self.route.plan.endpoints(policy),
        }
    }

    fn keys(&self, frontend: Frontend) -> [Option<Element>; 2] {
        [Some(Element::Class { frontend, class: self.class }), self.port.map(|port| Element::Port { frontend, port })]
    }
}

#[derive(Debug)]
struct Shared {
    /// What the slots were last filled from.
    plan: Arc<PortPlan>,
    slots: Arc<[SocketAddr]>,
}

/// What nothing uses.
#[derive(Debug)]
pub struct Idle {
    pub verdicts: Vec<Element>,
    pub steps: HashSet<Arc<Step>>,
    pub maps: HashSet<EndpointMap>,
    pub source_ranges: HashSet<SourceRanges>,
}

#[derive(Debug, Default)]
pub struct Layout {
    masquerade: Masquerade,
    frontends: IndexMap<Frontend, Installed, ahash::RandomState>,
    /// The steps with which frontends begin.
    first_steps: Counted<Arc<Step>>,
    /// Includes the idle ones.
    classes: Numbers<Arc<Step>>,
    steps: Counted<Arc<Step>>,
    maps: Counted<EndpointMap>,
    source_ranges: Counted<SourceRanges>,
    /// Includes the idle maps.
    shared: HashMap<EndpointMap, Shared>,
    pools: Pools,
    cluster_ips: Counted<IpAddr>,
    hairpins: Counted<IpAddr>,
    /// What nothing uses waits for a sweep, so that a Service which soon needs it again adds no verdict and no chain.
    idle_first_steps: HashSet<Arc<Step>>,
    idle_steps: HashSet<Arc<Step>>,
    idle_maps: HashSet<EndpointMap>,
    idle_source_ranges: HashSet<SourceRanges>,
}

impl Layout {
    pub fn new(masquerade: Masquerade) -> Self {
        let mut this = Self { masquerade, ..Self::default() };
        // Most new Services have no endpoint yet, and should not have to wait for a verdict.
        for step in [Step::Drop, Step::Reject].map(Arc::new) {
            this.class(&step);
            this.first_steps.adjust(&step, Reference::Take);
        }
        this
    }

    fn class(&mut self, step: &Arc<Step>) -> Class {
        Class(self.classes.give(step, || Digest::of(step).short()))
    }

    /// Takes each frontend at most once.
    pub fn update<'a>(&mut self, routes: impl IntoIterator<Item = (Frontend, Option<&'a ServiceRoute>)>) -> Diff {
        let mut diff = Diff::default();
        let replaced: Vec<_> =
            routes.into_iter().filter_map(|(frontend, route)| self.set(frontend, route, &mut diff)).collect();
        // Only now, since a port may have moved from one frontend to another.
        for old in replaced.iter().filter(|old| old.port.is_some()) {
            self.pools.release(&old.route.plan, &mut diff);
        }
        let addresses: [(_, fn(_) -> _); 2] =
            [(&mut self.cluster_ips, Element::ClusterIp), (&mut self.hairpins, Element::Hairpin)];
        for (held, element) in addresses {
            let [added, removed] = held.settle();
            diff.added.extend(added.into_iter().map(element));
            diff.removed.extend(removed.into_iter().map(element));
        }
        diff.maps = wake(self.maps.settle(), &mut self.idle_maps);
        diff.source_ranges = wake(self.source_ranges.settle(), &mut self.idle_source_ranges);
        diff.chains = wake(self.steps.settle(), &mut self.idle_steps);
        let first_steps = wake(self.first_steps.settle(), &mut self.idle_first_steps).into_iter();
        diff.added.extend(first_steps.filter_map(|step| Some(verdict(self.classes.of(&step)?, step))));
        diff
    }

    /// Returns what the frontend had.
    fn set(&mut self, frontend: Frontend, route: Option<&ServiceRoute>, diff: &mut Diff) -> Option<Installed> {
        let old = self.frontends.swap_remove(&frontend);
        let new = route.map(|route| self.install(frontend, route, old.as_ref(), diff));
        if let Some(old) = &old {
            self.count(frontend, old, Reference::Drop);
        }

        let [before, after] = [&old, &new].map(|it| it.as_ref().map(|it| it.keys(frontend)).unwrap_or_default());
        for (before, after) in before.into_iter().zip(after) {
            diff.replace(before, after);
        }
        for policy in Policy::ALL {
            let before = slots(old.as_ref(), policy);
            let after = slots(new.as_ref(), policy);
            let element = |list| move |index, endpoint| Element::Endpoint { frontend, list, index, endpoint };
            let [from, to] = [before, after].map(|slots| List::of(frontend, policy, slots));
            if from == to {
                diff.compare(before, after, element(to));
            } else {
                diff.compare(before, &[], element(from));
                diff.compare(&[], after, element(to));
            }
        }
        if let Some(new) = new {
            self.frontends.insert(frontend, new);
        }
        old
    }

    fn install(
        &mut self,
        frontend: Frontend,
        route: &ServiceRoute,
        old: Option<&Installed>,
        diff: &mut Diff,
    ) -> Installed {
        let step = Arc::new(Step::new(frontend, route, self.masquerade));
        let step = self.steps.get(&step).cloned().unwrap_or(step);
        let mut lists: [Arc<[SocketAddr]>; 2] = Default::default();
        for step in step.closure() {
            match **step {
                Step::Pick(List { policy, .. }) => {
                    lists[policy as usize] = refill(slots(old, policy), &route.plan.choice(policy).endpoints);
                }
                Step::PickShared { list, .. } => self.share(list, &route.plan, diff),
                _ => {}
            }
        }
        let class = self.class(&step);
        let port = route.plan.is_scheduled().then(|| self.pools.hold(&route.plan, diff));
        let is_listed = lists.each_ref().map(|list| !list.is_empty());
        let shuffled = lists.iter().any(|list| !list.is_sorted()).then(|| lists.into());
        let installed = Installed { route: route.clone(), step, class, port, is_listed, shuffled };
        self.count(frontend, &installed, Reference::Take);
        installed
    }

    /// Updates a shared list once for each new plan, however many frontends use the list.
    fn share(&mut self, list: SharedList, plan: &Arc<PortPlan>, diff: &mut Diff) {
        let old = self.shared.get(&EndpointMap::Shared(list));
        if old.is_some_and(|old| Arc::ptr_eq(&old.plan, plan)) {
            return;
        }
        let before = old.map_or(&[][..], |old| &old.slots);
        let slots = refill(before, &plan.choice(list.policy).endpoints);
        diff.compare(before, &slots, |index, endpoint| Element::SharedEndpoint { list, index, endpoint });
        self.shared.insert(EndpointMap::Shared(list), Shared { plan: plan.clone(), slots });
    }

    /// Takes or drops a reference to everything that `installed` shares with other frontends.
    fn count(&mut self, frontend: Frontend, installed: &Installed, change: Reference) {
        self.first_steps.adjust(&installed.step, change);
        for step in installed.step.closure() {
            match &**step {
                _ if !self.steps.adjust(step, change) => {}
                Step::Pick(list) => _ = self.maps.adjust(&EndpointMap::Common(*list), change),
                Step::PickShared { list, .. } => _ = self.maps.adjust(&EndpointMap::Shared(*list), change),
                Step::Allow { ranges, .. } => _ = self.source_ranges.adjust(ranges, change),
                _ => {}
            }
        }
        // Count these on the ClusterIP route only, since each port has exactly one.
        if let (FrontendKind::ClusterIp, Some(ip)) = (installed.route.kind, frontend.ip()) {
            self.cluster_ips.adjust(&ip, change);
            for ip in &installed.route.plan.selection.hairpin {
                self.hairpins.adjust(ip, change);
            }
        }
    }

    pub fn route(&self, frontend: Frontend) -> Option<&ServiceRoute> {
        self.frontends.get(&frontend).map(|installed| &installed.route)
    }

    pub fn routes(&self) -> impl ExactSizeIterator<Item = (Frontend, &ServiceRoute)> {
        self.frontends.iter().map(|(&frontend, installed)| (frontend, &installed.route))
    }

    /// The frontend's step, and the elements that lead its packets to endpoints.
    pub fn elements(&self, frontend: Frontend) -> Option<(&Arc<Step>, Vec<Element>)> {
        let installed = self.frontends.get(&frontend)?;
        let mut all = Diff { added: self.pools.elements(&installed.route.plan), ..Diff::default() };
        all.added.extend(installed.keys(frontend).into_iter().flatten());
        all.added.push(verdict(installed.class.0, installed.step.clone()));
        for policy in Policy::ALL {
            let slots = installed.slots(policy);
            let list = List::of(frontend, policy, slots);
            all.compare(&[], slots, |index, endpoint| Element::Endpoint { frontend, list, index, endpoint });
        }
        for step in installed.step.closure() {
            if let Step::PickShared { list, .. } = **step {
                let slots = &self.shared.get(&EndpointMap::Shared(list))?.slots;
                all.compare(&[], slots, |index, endpoint| Element::SharedEndpoint { list, index, endpoint });
            }
        }
        Some((&installed.step, all.added))
    }

    /// Those in use.
    pub fn steps(&self) -> impl Iterator<Item = &Arc<Step>> {
        self.steps.iter()
    }

    pub fn port_number(&self, frontend: Frontend) -> Option<PortNumber> {
        self.frontends.get(&frontend)?.port
    }

    /// The endpoints of all ports that have affinity.
    pub fn sticky_members(&self) -> impl Iterator<Item = (&PortPlan, PortNumber, Tag, SocketAddr)> {
        self.pools.sticky_members()
    }

    /// About how many rules and elements are idle.
    pub fn idle_size(&self) -> usize {
        let ranges = self.idle_source_ranges.iter().map(|list| 1 + list.ranges().len());
        let elements = self.idle_maps.iter().filter_map(|map| self.shared.get(map)).map(|it| it.slots.len());
        self.idle_steps.len() + elements.chain(ranges).sum::<usize>()
    }

    /// Forgets what is idle, and returns it.
    pub fn take_idle(&mut self) -> Idle {
        for map in &self.idle_maps {
            self.shared.remove(map);
        }
        let first_steps = std::mem::take(&mut self.idle_first_steps).into_iter();
        Idle {
            verdicts: first_steps.filter_map(|step| Some(verdict(self.classes.take_back(&step)?, step))).collect(),
            steps: std::mem::take(&mut self.idle_steps),
            maps: std::mem::take(&mut self.idle_maps),
            source_ranges: std::mem::take(&mut self.idle_source_ranges),
        }
    }
}

fn verdict(class: u32, step: Arc<Step>) -> Element {
    Element::Verdict { class: Class(class), step }
}

fn slots(installed: Option<&Installed>, policy: Policy) -> &[SocketAddr] {
    installed.map_or(&[], |installed| installed.slots(policy))
}

/// Moves the removed members to `idle`, and returns the added ones that were not idle.
fn wake<T: Eq + std::hash::Hash>([mut added, removed]: [Vec<T>; 2], idle: &mut HashSet<T>) -> Vec<T> {
    added.retain(|member| !idle.remove(member));
    idle.extend(removed);
    added
}
