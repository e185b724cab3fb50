//! Tracks what one family's table holds in the kernel, and computes the smallest update to it.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::{Chain, Direction, Member, Planner, PolicyChanges, Set, Verdict};
use crate::counted::Counted;
use crate::{Family, Protocol};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// No commit touches this element while the pod stays isolated, so no commit can let a packet through.
    Isolated(Direction, IpAddr),
    Chain(Direction, IpAddr, Arc<Chain>),
    /// Lets a pod that is isolated in either direction reach itself.
    Itself(IpAddr),
    BarredFromCache(IpAddr, Protocol),
    Member(Arc<Set>, Member),
}

impl Element {
    fn address(&self) -> IpAddr {
        match *self {
            Self::Isolated(_, ip) | Self::Chain(_, ip, _) | Self::Itself(ip) => ip,
            Self::BarredFromCache(ip, _) | Self::Member(_, (ip, _)) => ip,
        }
    }
}

/// A kind of check that packets go through only while some pod needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Isolation(Direction),
    DnsCache,
}

/// Apply in three transactions: create the sets and chains, change the elements, and delete what is unused. A packet in
/// flight during a commit then finds both its old and its new chain complete.
#[derive(Debug, Default)]
pub struct Diff {
    /// Each set with its members, if its members are pods.
    pub sets: Vec<(Arc<Set>, BTreeSet<Member>)>,
    pub chains: Vec<Arc<Chain>>,
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
    pub unused_chains: Vec<Arc<Chain>>,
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

#[derive(Debug)]
pub struct Layout {
    family: Family,
    /// Every element except the members of policies' sets. Each local pod has a few.
    elements: HashSet<Element>,
    chains: Counted<Arc<Chain>>,
    sets: Counted<Arc<Set>>,
}

impl Layout {
    pub fn new(family: Family) -> Self {
        Self { family, elements: HashSet::new(), chains: Counted::default(), sets: Counted::default() }
    }

    /// Pass in the changes of every plan, once each and in order. A new layout needs no earlier changes.
    pub fn update(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Diff {
        let waits = |ip| scope == UpdateScope::Small && planner.has_large_policies(ip);
        let mut diff = self.change_to(planner, waits, |_, chain| chain.clone());
        let new: HashSet<_> = diff.sets.iter().map(|(set, _)| set.id).collect();
        for (set, member, came) in &changes.members {
            if self.family.has(member.0) && self.sets.get(set).is_some() && !new.contains(&set.id) {
                if *came { &mut diff.added } else { &mut diff.removed }.push(Element::Member(set.clone(), *member));
            }
        }
        diff
    }

    pub fn needs(&self, check: Check) -> bool {
        self.elements.iter().any(|element| match *element {
            Element::Isolated(direction, _) => check == Check::Isolation(direction),
            Element::BarredFromCache(..) => check == Check::DnsCache,
            _ => false,
        })
    }

    /// Isolates the same pods as the plan, and allows them nothing. That is quick to write at any size.
    pub fn close(&mut self, planner: &Planner) -> Diff {
        let closed = Direction::ALL.map(|direction| Chain::isolating(direction, Vec::new()));
        self.change_to(planner, |_| false, |direction, _| closed[direction as usize].clone())
    }

    fn change_to(
        &mut self,
        planner: &Planner,
        waits: impl Fn(IpAddr) -> bool,
        chain: impl Fn(Direction, &Arc<Chain>) -> Arc<Chain>,
    ) -> Diff {
        let family = self.family;
        let subjects = planner.chains().filter(|((_, ip), _)| family.has(*ip));
        let of_pod = |((direction, ip), planned)| {
            let chain = chain(direction, planned);
            [Element::Isolated(direction, ip), Element::Chain(direction, ip, chain), Element::Itself(ip)]
        };
        let barred = planner.barred_from_cache().iter().filter(|(ip, _)| family.has(*ip));
        let barred = barred.map(|&(ip, protocol)| Element::BarredFromCache(ip, protocol));
        let mut new: HashSet<_> = subjects.flat_map(of_pod).chain(barred).collect();
        new.retain(|element| !waits(element.address()));
        new.extend(self.elements.iter().filter(|element| waits(element.address())).cloned());
        let old = std::mem::replace(&mut self.elements, new);

        let mut diff = Diff {
            added: self.elements.difference(&old).cloned().collect(),
            removed: old.difference(&self.elements).cloned().collect(),
            ..Diff::default()
        };
        for (elements, hold) in [(&diff.added, true), (&diff.removed, false)] {
            for element in elements {
                if let Element::Chain(_, _, chain) = element {
                    self.count(chain, hold);
                }
            }
        }
        [diff.chains, diff.unused_chains] = self.chains.settle();
        let [new, unused] = self.sets.settle();
        let members = planner.members(family, &new.iter().collect::<Vec<_>>());
        Diff { sets: new.into_iter().zip(members).collect(), unused_sets: unused, ..diff }
    }

    /// Takes or drops a reference to a chain. The first and the last also take or drop the chains and sets it uses.
    fn count(&mut self, chain: &Arc<Chain>, hold: bool) {
        if !self.chains.adjust(chain, hold) {
            return;
        }
        for clause in chain.clauses(self.family) {
            clause.sets().for_each(|set| _ = self.sets.adjust(set, hold));
            if let Verdict::Jump(next) = &clause.verdict {
                self.count(next, hold);
            }
        }
    }
}
