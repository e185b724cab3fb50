//! Lets a packet skip most of a long tier.
//!
//! The clauses are nested in groups, and each group starts with guards. A guard leaves the group at once if the peer,
//! or the port, is in none of the group's clauses. So the first clause that matches stays the same, and a packet finds
//! it as in a search tree.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rangemap::RangeInclusiveSet;

use crate::policy::chain::unfold;
use crate::policy::limits::{Account, Bill};
use crate::policy::{Chain, Clause, Content, Direction, Peers, PodPeer, Ports, Set, Verdict};
use crate::{Family, Protocol};

/// So few clauses are as quick without guards.
pub(super) const SHORT: usize = 8;
const FAN_OUT: usize = 5;
/// With these levels and one more within a policy, a packet stays within the kernel's limit of 16 nested chains.
const DEPTH: usize = 4;

pub(super) struct Shortcuts<'a> {
    pub direction: Direction,
    pub family: Family,
    /// When this is used up, groups get no guards.
    pub account: &'a mut Account,
    /// Gets what has been paid from the account.
    pub bills: &'a mut Vec<Bill>,
    /// At most how many addresses of pods are in these sets together.
    pub size: &'a dyn Fn(&HashSet<&Arc<Set>>) -> usize,
}

/// A `Pass` returns from the tier's own chain, and no guard can stand for a rule with names.
pub(super) fn can_nest(clause: &Clause) -> bool {
    !matches!(clause.verdict, Verdict::Return) && !matches!(clause.peers, Peers::Learnt { .. })
}

impl Shortcuts<'_> {
    /// A long policy gets chains of its own, which all the tiers that have it share.
    pub fn of_policy(&mut self, clauses: &[Clause]) -> Vec<Clause> {
        long_runs(clauses, |run| vec![self.group(run, 1)])
    }

    pub fn of_tier(&mut self, clauses: &[Clause]) -> Vec<Clause> {
        self.nest(clauses, DEPTH)
    }

    fn nest(&mut self, clauses: &[Clause], depth: usize) -> Vec<Clause> {
        let Some(depth) = depth.checked_sub(1) else { return clauses.to_vec() };
        long_runs(clauses, |run| {
            let size = run.len().div_ceil(FAN_OUT).max(SHORT / 2);
            run.chunks(size).map(|group| self.group(group, depth)).collect()
        })
    }

    fn group(&mut self, clauses: &[Clause], depth: usize) -> Clause {
        if let [only] = clauses {
            return only.clone();
        }
        let rules: Vec<_> = unfold(clauses).filter(|clause| clause.rule.is_some()).collect();
        let guarded = [self.guards(&rules), self.nest(clauses, depth)].concat();
        Clause::always(Verdict::Jump(Chain::new(self.direction, guarded)))
    }

    fn guards(&mut self, clauses: &[&Clause]) -> Vec<Clause> {
        let leave = |peers, ports| Clause { peers, ports, ..Clause::always(Verdict::Return) };
        let mut guards = Vec::from_iter(self.other_peers(clauses).map(|peers| leave(peers, Ports::Any)));
        let (numbered, any_port): (Vec<_>, Vec<_>) = clauses.iter().partition(|it| numbers(&it.ports).is_some());
        if let Some(peers) = (!numbered.is_empty()).then(|| self.other_peers(&any_port)).flatten() {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let ranges = numbered.iter().filter_map(|it| numbers(&it.ports)).filter(|it| it.0 == protocol);
                let ranges: RangeInclusiveSet<_> = ranges.flat_map(|it| it.1).cloned().collect();
                let ports = match ranges.is_empty() {
                    true => Ports::Range(protocol, 0..=u16::MAX),
                    false => Ports::Outside(protocol, Set::new(Content::Ports(ranges.into_iter().collect()))),
                };
                guards.push(leave(peers.clone(), ports));
            }
        }
        let members = (self.size)(&clauses.iter().flat_map(|clause| clause.sets()).collect());
        let sets: HashSet<_> = guards.iter().flat_map(Clause::sets).collect();
        let bill = Bill::new(0, sets.into_iter(), |_| members);
        if self.account.excess(&bill).is_some() {
            return Vec::new();
        }
        self.account.pay(&bill);
        self.bills.push(bill);
        guards
    }

    /// The peers that none of the clauses has, or `None` if one of them has every peer.
    fn other_peers(&self, clauses: &[&Clause]) -> Option<Peers> {
        let (mut pods, mut ranges) = (BTreeSet::new(), Vec::new());
        for clause in clauses {
            let Peers::In(set) = &clause.peers else { return None };
            match &set.content {
                Content::Pods(peers) => pods.extend(peers),
                _ => ranges.extend(set.address_ranges()),
            }
        }
        if pods.contains(&PodPeer::EVERY_POD) {
            pods.retain(|peer| **peer == PodPeer::EVERY_POD);
        }
        let pods = (!pods.is_empty()).then(|| Set::new(Content::Pods(pods.into_iter().cloned().collect())));
        let blocks = (!ranges.is_empty()).then(|| Set::of_addresses(self.family, ranges.into_iter()));
        Some(Peers::Outside(pods.into_iter().chain(blocks).collect()))
    }
}

/// Replaces each long run of clauses that can be nested.
fn long_runs(clauses: &[Clause], mut replace: impl FnMut(&[Clause]) -> Vec<Clause>) -> Vec<Clause> {
    let runs = clauses.chunk_by(|one, next| can_nest(one) && can_nest(next));
    runs.flat_map(|run| if run.len() > SHORT { replace(run) } else { run.to_vec() }).collect()
}

/// `None` if the ports are not given by number.
fn numbers(ports: &Ports) -> Option<(Protocol, &[std::ops::RangeInclusive<u16>])> {
    match ports {
        Ports::Range(protocol, range) => Some((*protocol, std::slice::from_ref(range))),
        Ports::In(protocol, set) => {
            if let Content::Ports(ranges) = &set.content {
                Some((*protocol, ranges))
            } else {
                None
            }
        }
        Ports::Any | Ports::Outside(..) => None,
    }
}
