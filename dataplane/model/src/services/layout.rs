//! Tracks what one family's table holds in the kernel, and computes the smallest update to it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{AffinityId, EndpointMap, Kind, List, Masquerade, Policy, PortPlan, ServiceRoute, SharedList, Step};
use crate::Frontend;
use crate::counted::Counted;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Verdict { frontend: Frontend, step: Arc<Step> },
    Endpoint { frontend: Frontend, list: List, index: u32, endpoint: SocketAddr },
    SharedEndpoint { list: SharedList, index: u32, endpoint: SocketAddr },
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
}

/// Apply in one transaction: add the maps and chains, delete the `removed` elements, then add the `added` ones.
#[derive(Debug, Default)]
pub struct Diff {
    pub maps: Vec<EndpointMap>,
    pub chains: Vec<Arc<Step>>,
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
    /// Endpoints that left and came back. Delete their old affinity records first, since those clients have moved.
    pub returned: HashSet<AffinityId>,
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.removed.is_empty() && self.added.is_empty()
    }

    fn compare(&mut self, before: &[SocketAddr], after: &[SocketAddr], element: impl Fn(u32, SocketAddr) -> Element) {
        for (these, those, out) in [(before, after, &mut self.removed), (after, before, &mut self.added)] {
            let differing = (0..).zip(these).filter(|&(index, endpoint)| those.get(index as usize) != Some(endpoint));
            out.extend(differing.map(|(index, &endpoint)| element(index, endpoint)));
        }
    }
}

#[derive(Debug)]
struct Installed {
    route: ServiceRoute,
    step: Arc<Step>,
    /// The endpoints by index, for each [`Policy`].
    slots: [Box<[SocketAddr]>; 2],
}

#[derive(Debug)]
struct Shared {
    /// What the slots were last filled from.
    plan: Arc<PortPlan>,
    slots: Box<[SocketAddr]>,
}

/// Chains and maps that nothing uses.
#[derive(Debug)]
pub struct Idle {
    pub steps: HashSet<Arc<Step>>,
    pub maps: HashSet<EndpointMap>,
}

#[derive(Debug)]
pub struct Layout {
    masquerade: Masquerade,
    frontends: HashMap<Frontend, Installed>,
    steps: Counted<Arc<Step>>,
    maps: Counted<EndpointMap>,
    /// Includes the idle maps.
    shared: HashMap<EndpointMap, Shared>,
    cluster_ips: Counted<IpAddr>,
    hairpins: Counted<IpAddr>,
    affinity: Counted<AffinityId>,
    /// Chains that nothing uses. They wait for a sweep, since older kernels refuse to delete
    /// a chain right after the last element that pointed to it.
    idle_steps: HashSet<Arc<Step>>,
    idle_maps: HashSet<EndpointMap>,
    idle_affinity: HashSet<AffinityId>,
}

impl Layout {
    pub fn new(masquerade: Masquerade) -> Self {
        Self {
            masquerade,
            frontends: HashMap::new(),
            steps: Counted::default(),
            maps: Counted::default(),
            shared: HashMap::new(),
            cluster_ips: Counted::default(),
            hairpins: Counted::default(),
            affinity: Counted::default(),
            idle_steps: HashSet::new(),
            idle_maps: HashSet::new(),
            idle_affinity: HashSet::new(),
        }
    }

    /// Takes each frontend at most once.
    pub fn update<'a>(&mut self, routes: impl IntoIterator<Item = (Frontend, Option<&'a ServiceRoute>)>) -> Diff {
        let mut diff = Diff::default();
        for (frontend, route) in routes {
            self.set(frontend, route, &mut diff);
        }
        let addresses: [(_, fn(_) -> _); 2] =
            [(&mut self.cluster_ips, Element::ClusterIp), (&mut self.hairpins, Element::Hairpin)];
        for (held, element) in addresses {
            let [came, went] = held.settle();
            diff.added.extend(came.into_iter().map(element));
            diff.removed.extend(went.into_iter().map(element));
        }
        diff.maps = wake(self.maps.settle(), &mut self.idle_maps).fresh;
        diff.chains = wake(self.steps.settle(), &mut self.idle_steps).fresh;
        diff.returned = wake(self.affinity.settle(), &mut self.idle_affinity).returned;
        diff
    }

    fn set(&mut self, frontend: Frontend, route: Option<&ServiceRoute>, diff: &mut Diff) {
        let old = self.frontends.remove(&frontend);
        let new = route.map(|route| self.install(frontend, route, old.as_ref(), diff));
        if let Some(old) = &old {
            self.count(frontend, old, false);
        }

        let verdict = |installed: &Installed| Element::Verdict { frontend, step: installed.step.clone() };
        if old.as_ref().map(|old| &old.step) != new.as_ref().map(|new| &new.step) {
            diff.removed.extend(old.as_ref().map(verdict));
            diff.added.extend(new.as_ref().map(verdict));
        }
        for policy in [Policy::Cluster, Policy::Local] {
            let (before, after) = (slots(old.as_ref(), policy), slots(new.as_ref(), policy));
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
        let mut lists: [Box<[SocketAddr]>; 2] = Default::default();
        for step in step.closure() {
            match **step {
                Step::Pick(List { policy, .. }) => {
                    lists[policy as usize] = refill(slots(old, policy), route.plan.endpoints(policy));
                }
                Step::PickShared { list, .. } => self.share(list, &route.plan, diff),
                _ => {}
            }
        }
        let installed = Installed { route: route.clone(), step, slots: lists };
        self.count(frontend, &installed, true);
        installed
    }

    /// Updates a shared list once for each new plan, however many frontends use the list.
    fn share(&mut self, list: SharedList, plan: &Arc<PortPlan>, diff: &mut Diff) {
        let old = self.shared.get(&EndpointMap::Shared(list));
        if old.is_some_and(|old| Arc::ptr_eq(&old.plan, plan)) {
            return;
        }
        let before = old.map_or(&[][..], |old| &old.slots);
        let slots = refill(before, plan.endpoints(list.policy));
        diff.compare(before, &slots, |index, endpoint| Element::SharedEndpoint { list, index, endpoint });
        self.shared.insert(EndpointMap::Shared(list), Shared { plan: plan.clone(), slots });
    }

    /// Takes or drops a reference to everything that `installed` shares with other frontends.
    fn count(&mut self, frontend: Frontend, installed: &Installed, hold: bool) {
        for step in installed.step.closure() {
            match &**step {
                _ if !self.steps.adjust(step, hold) => {}
                Step::Sticky { endpoints, .. } => {
                    endpoints.iter().for_each(|(id, _)| _ = self.affinity.adjust(id, hold))
                }
                Step::Pick(list) => _ = self.maps.adjust(&EndpointMap::Common(*list), hold),
                Step::PickShared { list, .. } => _ = self.maps.adjust(&EndpointMap::Shared(*list), hold),
                _ => {}
            }
        }
        // Count these on the ClusterIP route only, since each port has exactly one.
        if let (Kind::ClusterIp, Some(ip)) = (installed.route.kind, frontend.ip()) {
            self.cluster_ips.adjust(&ip, hold);
            installed.route.plan.selection.hairpin.iter().for_each(|ip| _ = self.hairpins.adjust(ip, hold));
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
        let mut elements = vec![Element::Verdict { frontend, step: installed.step.clone() }];
        for policy in [Policy::Cluster, Policy::Local] {
            let slots = slots(Some(installed), policy);
            let list = List::of(frontend, policy, slots);
            elements.extend((0..).zip(slots).map(|(index, &endpoint)| Element::Endpoint {
                frontend,
                list,
                index,
                endpoint,
            }));
        }
        for step in installed.step.closure() {
            if let Step::PickShared { list, .. } = **step {
                let slots = (0..).zip(&self.shared.get(&EndpointMap::Shared(list))?.slots);
                elements.extend(slots.map(|(index, &endpoint)| Element::SharedEndpoint { list, index, endpoint }));
            }
        }
        Some((&installed.step, elements))
    }

    pub fn uses_affinity(&self, id: AffinityId) -> bool {
        self.affinity.get(&id).is_some()
    }

    /// About how many rules and elements are idle.
    pub fn idle_size(&self) -> usize {
        let rules = |step: &Arc<Step>| match &**step {
            Step::Sticky { endpoints, .. } => 2 * endpoints.len(),
            Step::Allow { ranges, .. } => ranges.len(),
            _ => 1,
        };
        let elements = self.idle_maps.iter().filter_map(|map| self.shared.get(map)).map(|it| it.slots.len());
        self.idle_steps.iter().map(rules).chain(elements).sum()
    }

    /// Forgets what is idle, and returns it.
    pub fn take_idle(&mut self) -> Idle {
        self.idle_maps.iter().for_each(|map| drop(self.shared.remove(map)));
        Idle { steps: std::mem::take(&mut self.idle_steps), maps: std::mem::take(&mut self.idle_maps) }
    }

    /// Forgets the unused affinity ids, and says whether there were any.
    pub fn take_idle_affinity(&mut self) -> bool {
        !std::mem::take(&mut self.idle_affinity).is_empty()
    }
}

fn slots(installed: Option<&Installed>, policy: Policy) -> &[SocketAddr] {
    installed.map_or(&[], |installed| &installed.slots[policy as usize])
}

struct Woken<T> {
    fresh: Vec<T>,
    returned: HashSet<T>,
}

/// Adds the removed members to `idle`, and splits the added ones into new ones and those that were idle.
fn wake<T: Eq + std::hash::Hash>([came, went]: [Vec<T>; 2], idle: &mut HashSet<T>) -> Woken<T> {
    let (returned, fresh): (Vec<_>, _) = came.into_iter().partition(|member| idle.remove(member));
    idle.extend(went);
    Woken { fresh, returned: returned.into_iter().collect() }
}

/// Orders the sorted `wanted` so that as many as possible keep their index in `old`.
fn refill(old: &[SocketAddr], wanted: &[SocketAddr]) -> Box<[SocketAddr]> {
    if old == wanted {
        return old.into();
    }
    let stays = |endpoint: &&SocketAddr| wanted.binary_search(endpoint).is_ok();
    let placed: BTreeSet<_> = old.iter().take(wanted.len()).filter(stays).collect();
    let mut homeless = wanted.iter().filter(|endpoint| !placed.contains(endpoint));
    (0..wanted.len()).filter_map(|index| old.get(index).filter(stays).or_else(|| homeless.next())).copied().collect()
}
