//! Tracks what one family's table holds in the kernel, and computes the smallest update to it.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::{Direction, Expiries, Gate, Member, Mode, NameSets, Path, Planner, PolicyChain, PolicyChanges, Set};
use crate::counted::{Counted, Reference};
use crate::{Family, Protocol};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// No commit touches this element while the pod has a chain at the enforcing gate, so no commit can let a packet
    /// through.
    Subject(Path, IpAddr),
    Chain(Gate, IpAddr, Arc<PolicyChain>),
    /// Tells the next agent that a NetworkPolicy has isolated the pod.
    Isolated(Direction, IpAddr),
    /// Lets NetworkPolicy recognise a pod's traffic to itself.
    Itself(IpAddr),
    /// The pod's queries for the cluster DNS do not go to the cache.
    BarredFromCache(IpAddr, Protocol),
    /// Its queries for the cache's own address are dropped.
    DeniedCache(IpAddr, Protocol),
    Member(Arc<Set>, Member),
}

impl Element {
    fn address(&self) -> IpAddr {
        match *self {
            Self::Subject(_, ip) | Self::Isolated(_, ip) | Self::Chain(_, ip, _) | Self::Itself(ip) => ip,
            Self::BarredFromCache(ip, _) | Self::DeniedCache(ip, _) | Self::Member(_, (ip, _)) => ip,
        }
    }
}

/// A kind of check that packets go through only while some pod needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Gate(Gate),
    DnsCache,
}

/// Apply in three transactions: create the sets and chains, change the elements, and delete what is unused. A packet in
/// flight during a commit then finds both its old and its new chain complete.
#[derive(Debug, Default)]
pub struct Diff {
    /// Each set with its members, if its members are pods.
    pub sets: Vec<(Arc<Set>, BTreeSet<Member>)>,
    pub chains: Vec<Arc<PolicyChain>>,
    /// Remove these in the first transaction. Those that are also `added` need the packets in flight to leave first.
    pub withdrawn: Vec<Element>,
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
    pub expiries: Expiries,
    /// What the kernel [remembers](super::Memo) of the tiers may be wrong after these changes.
    pub outdates_memos: bool,
    pub unused_chains: Vec<Arc<PolicyChain>>,
    pub unused_sets: Vec<Arc<Set>>,
}

/// Which pods an update covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateScope {
    /// Only the pods whose namespaces have small policies, so that they do not wait for large ones to be written. An
    /// update with `All` must follow before the next plan.
    Small,
    All,
}

impl UpdateScope {
    fn leaves_out(self, planner: &Planner, pod: IpAddr) -> bool {
        self == Self::Small && planner.has_large_policies(pod)
    }
}

#[derive(Debug)]
pub struct Layout {
    family: Family,
    /// `None` if the table is for all of the node's pods.
    only_subject: Option<IpAddr>,
    /// Every element except the members of policies' sets. Each local pod has a few.
    elements: HashSet<Element>,
    chains: Counted<Arc<PolicyChain>>,
    sets: Counted<Arc<Set>>,
    /// Those of the audited policies. They keep their counts even while no rule leads to them.
    counters: HashSet<Arc<PolicyChain>>,
    names: NameSets,
    /// The last of the planner's revisions that `elements` has in full.
    revision: Option<u64>,
}

impl Layout {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            only_subject: None,
            elements: HashSet::new(),
            chains: Counted::default(),
            sets: Counted::default(),
            counters: HashSet::new(),
            names: NameSets { family, by_client: Default::default() },
            revision: None,
        }
    }

    pub fn of_subject(subject: IpAddr) -> Self {
        Self { only_subject: Some(subject), ..Self::new(Family::of(subject)) }
    }

    /// Pass in the changes of every plan, once each and in order. A new layout needs no earlier changes.
    pub fn update(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Diff {
        let diff = self.update_rules(planner, changes, scope);
        Diff { expiries: self.update_names(planner, changes, scope), ..diff }
    }

    /// The first half of [`update`](Self::update), which reads no learnt address.
    pub fn update_rules(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Diff {
        // A set that falls out of use gets these changes too, since packets in flight still read it.
        let elements = |members: &[(Arc<Set>, Member)]| -> Vec<Element> {
            let held = members.iter().filter(|(set, (ip, _))| self.family.has(*ip) && self.sets.get(set).is_some());
            held.map(|(set, member)| Element::Member(set.clone(), *member)).collect()
        };
        let added = elements(&changes.added);
        let removed = elements(&changes.removed);
        let withdrawn = elements(&changes.withdrawn);

        self.follow_audits(planner);
        let replanned = self.revision.and_then(|revision| planner.replanned_since(revision));
        let waits = |ip| replanned.is_some_and(|all| !all.contains(&ip)) || scope.leaves_out(planner, ip);
        let mut diff = match self.revision == Some(planner.revision()) {
            true => self.settle(planner, Diff::default()),
            false => self.change_to(planner, waits, |_, chain| Some(chain.clone())),
        };
        if scope == UpdateScope::All || replanned.is_some_and(|all| !all.iter().any(|&ip| waits(ip))) {
            self.revision = Some(planner.revision());
        }
        diff.added.extend(added);
        diff.removed.extend(removed);
        let has_changes = !diff.added.is_empty() || !diff.removed.is_empty() || !changes.withdrawn.is_empty();
        let outdates_memos = has_changes && self.chains.iter().any(|chain| chain.memo.is_some());
        Diff { withdrawn, outdates_memos, ..diff }
    }

    pub fn needs(&self, check: Check) -> bool {
        self.elements.iter().any(|element| match *element {
            Element::Chain(gate, ..) => check == Check::Gate(gate),
            Element::BarredFromCache(..) => check == Check::DnsCache,
            _ => false,
        })
    }

    /// As [`Planner::subjects`], but as the table has them.
    pub fn subjects(&self) -> impl Iterator<Item = (Path, IpAddr)> {
        self.elements.iter().filter_map(|element| match *element {
            Element::Subject(path, ip) => Some((path, ip)),
            Element::DeniedCache(ip, _) => Some((Path::ToNode, ip)),
            _ => None,
        })
    }

    /// Whether [`subjects`](Self::subjects) has this one.
    pub fn has_subject(&self, path: Path, ip: IpAddr) -> bool {
        let is_denied_cache = |&protocol: &Protocol| self.elements.contains(&Element::DeniedCache(ip, protocol));
        self.elements.contains(&Element::Subject(path, ip))
            || path == Path::ToNode && [Protocol::Udp, Protocol::Tcp].iter().any(is_denied_cache)
    }

    /// Judges the same pods as the plan, and allows them nothing. That is quick to write at any size.
    pub fn close(&mut self, planner: &Planner) -> Diff {
        let closed = Direction::ALL.map(|direction| PolicyChain::isolating(direction, Vec::new()));
        self.names.by_client.clear();
        self.revision = None;
        self.change_to(
            planner,
            |_| false,
            |Gate { path, mode }, _| (mode == Mode::Enforce).then(|| closed[path.direction() as usize].clone()),
        )
    }

    pub fn name_sets(&self) -> &NameSets {
        &self.names
    }

    fn follow_audits(&mut self, planner: &Planner) {
        let new =
            planner.audited().flat_map(|policy| Direction::ALL.map(|it| PolicyChain::counter(it, policy))).collect();
        let old = std::mem::replace(&mut self.counters, new);
        for counter in old.symmetric_difference(&self.counters) {
            let change = if self.counters.contains(counter) { Reference::Take } else { Reference::Drop };
            self.chains.adjust(counter, change);
        }
    }

    /// Call after [`update_rules`](Self::update_rules). Whether [`update_names`](Self::update_names) has any work.
    pub fn has_name_changes(&self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> bool {
        !changes.forgotten.is_empty() || self.planned_names(planner, scope) != self.names
    }

    /// The second half of [`update`](Self::update). A pod whose rules have other names takes its records to their sets.
    pub fn update_names(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Expiries {
        let new = self.planned_names(planner, scope);
        let old = std::mem::replace(&mut self.names, new);
        let learnt = planner.learnt.lock();
        let clients: HashSet<_> = old.by_client.keys().chain(self.names.by_client.keys()).collect();
        let changed = clients.into_iter().filter(|ip| old.by_client.get(ip) != self.names.by_client.get(ip));
        let kept: Vec<_> = changed.flat_map(|&ip| learnt.of(ip)).map(|(record, _)| record).collect();
        let mut expiries = Expiries::new();
        for record in kept.iter().chain(&changes.forgotten) {
            expiries.extend(self.names.of_record(&learnt, record, &self.held(old.of_client(record.client))));
        }
        expiries
    }

    fn planned_names(&self, planner: &Planner, scope: UpdateScope) -> NameSets {
        let planned = planner.names().iter().filter(|&(&ip, _)| self.family.has(ip) && !scope.leaves_out(planner, ip));
        let waiting = self.names.by_client.iter().filter(|&(&ip, _)| scope.leaves_out(planner, ip));
        // The table lacks the sets of a Baseline tier that NetworkPolicies hide.
        let by_client = planned.chain(waiting).map(|(&ip, sets)| (ip, self.held(sets))).collect();
        NameSets { family: self.family, by_client }
    }

    /// Those that the table has.
    fn held(&self, sets: &[Arc<Set>]) -> Vec<Arc<Set>> {
        sets.iter().filter(|set| self.sets.get(set).is_some()).cloned().collect()
    }

    fn change_to(
        &mut self,
        planner: &Planner,
        waits: impl Fn(IpAddr) -> bool,
        chain: impl Fn(Gate, &Arc<PolicyChain>) -> Option<Arc<PolicyChain>>,
    ) -> Diff {
        let family = self.family;
        let only_subject = self.only_subject;
        let of_pod = |((gate, ip), planned): ((Gate, _), _)| {
            let subject = (gate.mode == Mode::Enforce).then_some(Element::Subject(gate.path, ip));
            Some([Element::Chain(gate, ip, chain(gate, planned)?), Element::Itself(ip)].into_iter().chain(subject))
        };
        let isolated = planner.isolated().map(|(direction, ip)| Element::Isolated(direction, ip));
        let barred = planner.barred_from_cache().map(|(ip, protocol)| Element::BarredFromCache(ip, protocol));
        let denied = planner.denied_cache().map(|(ip, protocol)| Element::DeniedCache(ip, protocol));
        let is_due = |ip| family.has(ip) && only_subject.is_none_or(|only| only == ip) && !waits(ip);
        let chains = planner.chains().filter(|&((_, ip), _)| is_due(ip)).filter_map(of_pod).flatten();
        let others = isolated.chain(barred).chain(denied).filter(|element| is_due(element.address()));
        let new: HashSet<_> = chains.chain(others).collect();
        let removed = self.elements.extract_if(|element| is_due(element.address()) && !new.contains(element)).collect();
        let added = new.into_iter().filter(|element| self.elements.insert(element.clone())).collect();

        let diff = Diff { added, removed, ..Diff::default() };
        for (elements, change) in [(&diff.added, Reference::Take), (&diff.removed, Reference::Drop)] {
            for element in elements {
                if let Element::Chain(_, _, chain) = element {
                    self.count(chain, change);
                }
            }
        }
        self.settle(planner, diff)
    }

    /// Adds the chains and sets that have come into use, and those that have fallen out of it.
    fn settle(&mut self, planner: &Planner, mut diff: Diff) -> Diff {
        [diff.chains, diff.unused_chains] = self.chains.settle();
        let [new, unused] = self.sets.settle();
        let members = planner.members(self.family, &new.iter().collect::<Vec<_>>());
        Diff { sets: new.into_iter().zip(members).collect(), unused_sets: unused, ..diff }
    }

    /// Takes or drops a reference to a chain. The first and the last also take or drop the chains and sets it uses.
    fn count(&mut self, chain: &Arc<PolicyChain>, change: Reference) {
        if !self.chains.adjust(chain, change) {
            return;
        }
        for clause in chain.clauses(self.family) {
            for set in clause.sets() {
                self.sets.adjust(set, change);
            }
            if let Some(next) = clause.verdict.chain() {
                self.count(next, change);
            }
        }
    }
}
