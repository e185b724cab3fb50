//! One family's table as the kernel holds it, and the least that brings it up to date.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::counted::Counted;
use super::{AffinityId, Kind, List, Masquerade, Policy, Route, Scope, Step};
use crate::Frontend;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Verdict { frontend: Frontend, step: Arc<Step> },
    Endpoint { frontend: Frontend, list: List, index: u32, endpoint: SocketAddr },
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
}

/// One transaction: add the chains, then remove, then add the elements.
#[derive(Debug, Default)]
pub struct Diff {
    pub chains: Vec<Arc<Step>>,
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
    /// Endpoints that are back, whose clients have moved on: their old records must go first.
    pub returned: HashSet<AffinityId>,
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.removed.is_empty() && self.added.is_empty()
    }
}

#[derive(Debug)]
struct Installed {
    route: Route,
    step: Arc<Step>,
    /// The endpoints by index, for each [`Policy`].
    slots: [Box<[SocketAddr]>; 2],
}

#[derive(Debug)]
pub struct Layout {
    masquerade: Masquerade,
    frontends: HashMap<Frontend, Installed>,
    steps: Counted<Arc<Step>>,
    cluster_ips: Counted<IpAddr>,
    hairpins: Counted<IpAddr>,
    affinity: Counted<AffinityId>,
    /// Chains that nothing uses. They wait for a sweep, since older kernels refuse to delete
    /// a chain right after the last element that pointed to it.
    idle_steps: HashSet<Arc<Step>>,
    idle_affinity: HashSet<AffinityId>,
}

impl Layout {
    pub fn new(masquerade: Masquerade) -> Self {
        Self {
            masquerade,
            frontends: HashMap::new(),
            steps: Counted::default(),
            cluster_ips: Counted::default(),
            hairpins: Counted::default(),
            affinity: Counted::default(),
            idle_steps: HashSet::new(),
            idle_affinity: HashSet::new(),
        }
    }

    /// Takes each frontend at most once.
    pub fn update<'a>(&mut self, routes: impl IntoIterator<Item = (Frontend, Option<&'a Route>)>) -> Diff {
        let mut diff = Diff::default();
        for (frontend, route) in routes {
            self.set(frontend, route, &mut diff);
        }
        let cluster_ips = self.cluster_ips.settle().map(|(ip, came)| (Element::ClusterIp(ip), came));
        let hairpins = self.hairpins.settle().map(|(ip, came)| (Element::Hairpin(ip), came));
        for (element, came) in cluster_ips.chain(hairpins) {
            if came { &mut diff.added } else { &mut diff.removed }.push(element);
        }
        diff.chains = wake(self.steps.settle(), &mut self.idle_steps).fresh;
        diff.returned = wake(self.affinity.settle(), &mut self.idle_affinity).returned;
        diff
    }

    fn set(&mut self, frontend: Frontend, route: Option<&Route>, diff: &mut Diff) {
        let old = self.frontends.remove(&frontend);
        let new = route.map(|route| self.install(frontend, route, old.as_ref()));
        if let Some(old) = &old {
            self.count(frontend, old, false);
        }

        let verdict = |installed: &Installed| Element::Verdict { frontend, step: installed.step.clone() };
        if old.as_ref().map(|old| &old.step) != new.as_ref().map(|new| &new.step) {
            diff.removed.extend(old.as_ref().map(verdict));
            diff.added.extend(new.as_ref().map(verdict));
        }
        for policy in [Policy::Cluster, Policy::Local] {
            let list = List { scope: Scope::of(frontend), policy };
            let (before, after) = (slots(old.as_ref(), policy), slots(new.as_ref(), policy));
            let only_in = |these: &[SocketAddr], those: &[SocketAddr], out: &mut Vec<Element>| {
                let differing =
                    (0..).zip(these).filter(|&(index, endpoint)| those.get(index as usize) != Some(endpoint));
                out.extend(differing.map(|(index, &endpoint)| Element::Endpoint { frontend, list, index, endpoint }));
            };
            only_in(before, after, &mut diff.removed);
            only_in(after, before, &mut diff.added);
        }
        if let Some(new) = new {
            self.frontends.insert(frontend, new);
        }
    }

    fn install(&mut self, frontend: Frontend, route: &Route, old: Option<&Installed>) -> Installed {
        let step = Arc::new(Step::new(frontend, route, self.masquerade));
        let step = self.steps.get(&step).cloned().unwrap_or(step);
        let mut lists: [Box<[SocketAddr]>; 2] = Default::default();
        for step in step.closure() {
            if let Step::Pick { list: List { policy, .. }, .. } = **step {
                lists[policy as usize] = refill(slots(old, policy), route.plan.endpoints(policy));
            }
        }
        let installed = Installed { route: route.clone(), step, slots: lists };
        self.count(frontend, &installed, true);
        installed
    }

    /// Holds or releases all that `installed` shares with other frontends.
    fn count(&mut self, frontend: Frontend, installed: &Installed, hold: bool) {
        fn adjust<T: Clone + Eq + std::hash::Hash>(set: &mut Counted<T>, member: &T, hold: bool) {
            if hold { set.hold(member) } else { set.release(member) }
        }
        for step in installed.step.closure() {
            adjust(&mut self.steps, step, hold);
            if let Step::Sticky { endpoints, .. } = &**step {
                endpoints.iter().for_each(|(id, _)| adjust(&mut self.affinity, id, hold));
            }
        }
        if let (Kind::ClusterIp, Some(ip)) = (installed.route.kind, frontend.ip()) {
            adjust(&mut self.cluster_ips, &ip, hold);
        }
        installed.route.plan.selection.hairpin.iter().for_each(|ip| adjust(&mut self.hairpins, ip, hold));
    }

    pub fn route(&self, frontend: Frontend) -> Option<&Route> {
        self.frontends.get(&frontend).map(|installed| &installed.route)
    }

    pub fn routes(&self) -> impl ExactSizeIterator<Item = (Frontend, &Route)> {
        self.frontends.iter().map(|(&frontend, installed)| (frontend, &installed.route))
    }

    /// The frontend's step, and the elements that are its alone.
    pub fn elements(&self, frontend: Frontend) -> Option<(&Arc<Step>, Vec<Element>)> {
        let installed = self.frontends.get(&frontend)?;
        let mut elements = vec![Element::Verdict { frontend, step: installed.step.clone() }];
        for policy in [Policy::Cluster, Policy::Local] {
            let (list, slots) = (List { scope: Scope::of(frontend), policy }, slots(Some(installed), policy));
            elements.extend((0..).zip(slots).map(|(index, &endpoint)| Element::Endpoint {
                frontend,
                list,
                index,
                endpoint,
            }));
        }
        Some((&installed.step, elements))
    }

    pub fn uses_affinity(&self, id: AffinityId) -> bool {
        self.affinity.get(&id).is_some()
    }

    /// Forgets the unused chains and returns them.
    pub fn take_idle_steps(&mut self) -> HashSet<Arc<Step>> {
        std::mem::take(&mut self.idle_steps)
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

/// Parks in `idle` what went, and sorts what came by whether it was parked there.
fn wake<T: Eq + std::hash::Hash>(moved: impl Iterator<Item = (T, bool)>, idle: &mut HashSet<T>) -> Woken<T> {
    let mut woken = Woken { fresh: Vec::new(), returned: HashSet::new() };
    for (member, came) in moved {
        if !came {
            idle.insert(member);
        } else if idle.remove(&member) {
            woken.returned.insert(member);
        } else {
            woken.fresh.push(member);
        }
    }
    woken
}

/// Orders the sorted `wanted` so that as many as possible keep their index in `old`.
fn refill(old: &[SocketAddr], wanted: &[SocketAddr]) -> Box<[SocketAddr]> {
    let stays = |endpoint: &&SocketAddr| wanted.binary_search(endpoint).is_ok();
    let placed: BTreeSet<_> = old.iter().take(wanted.len()).filter(stays).collect();
    let mut homeless = wanted.iter().filter(|endpoint| !placed.contains(endpoint));
    (0..wanted.len()).filter_map(|index| old.get(index).filter(stays).or_else(|| homeless.next())).copied().collect()
}
