//! Compiled rules, in the shape that the kernel holds them.
//!
//! An isolated pod's chain jumps to the chain of each policy that selects the pod, and ends with a default verdict. We
//! call such a chain a tier. A further tier would be another such chain, which a clause jumps to.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Content, Direction, Set};
use crate::services::Name;
use crate::{Digest, Family, Protocol};

/// The rule of a NetworkPolicy that a clause comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleRef {
    /// A hash of the policy's name, the direction and the rule's content. So it is the same on every node and after a
    /// restart, and edits of other rules do not change it.
    pub id: Digest,
    pub policy: Name,
    /// Counted from one.
    pub number: usize,
}

/// The other end of the connection.
#[derive(Clone, Debug)]
pub enum Peers {
    Any,
    /// The pod itself, as in a hairpin connection through a Service.
    Itself,
    In(Arc<Set>),
}

#[derive(Clone, Debug)]
pub enum Ports {
    Any,
    Range(Protocol, RangeInclusive<u16>),
    In(Protocol, Arc<Set>),
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Allow,
    Deny,
    /// If no clause there matches, the next one here is tried.
    Jump(Arc<Chain>),
}

/// One rule in the kernel, with at most two lookups.
#[derive(Clone, Debug)]
pub struct Clause {
    pub peers: Peers,
    pub ports: Ports,
    pub verdict: Verdict,
    pub rule: Option<RuleRef>,
}

impl Clause {
    fn always(verdict: Verdict) -> Self {
        Self { peers: Peers::Any, ports: Ports::Any, verdict, rule: None }
    }

    pub fn sets(&self) -> impl Iterator<Item = &Arc<Set>> {
        let peers = if let Peers::In(set) = &self.peers { Some(set) } else { None };
        peers.into_iter().chain(if let Ports::In(_, set) = &self.ports { Some(set) } else { None })
    }
}

/// The first clause that matches decides. Equal chains have equal ids.
#[derive(Debug)]
pub struct Chain {
    pub id: Digest,
    pub direction: Direction,
    clauses: Vec<Clause>,
}

impl PartialEq for Chain {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Chain {}

impl Hash for Chain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Chain {
    /// Every clause comes from a rule, whose id stands for its content.
    pub(super) fn of_policy(direction: Direction, clauses: Vec<Clause>) -> Arc<Self> {
        let rules: Vec<_> = clauses.iter().flat_map(|clause| &clause.rule).map(|it| (it.id, it.number)).collect();
        Arc::new(Self { id: Digest::of(&("policy", direction, rules)), direction, clauses })
    }

    /// This chain of a policy, with some of its peers' sets replaced. The keys are the ids of the old sets.
    pub(super) fn replacing(self: &Arc<Self>, sets: &HashMap<Digest, Arc<Set>>) -> Arc<Self> {
        let is_replaced = |set: &Arc<Set>| sets.contains_key(&set.id);
        if !self.clauses.iter().flat_map(Clause::sets).any(is_replaced) {
            return self.clone();
        }
        let (mut clauses, mut new) = (self.clauses.clone(), Vec::new());
        for clause in &mut clauses {
            if let Peers::In(set) = &mut clause.peers
                && let Some(replacement) = sets.get(&set.id)
            {
                *set = replacement.clone();
                new.push(set.id);
            }
        }
        Arc::new(Self { id: Digest::of(&(self.id, new)), direction: self.direction, clauses })
    }

    /// The tier of NetworkPolicy: it allows what one of `policies` allows, and denies the rest.
    pub(super) fn isolating(direction: Direction, policies: Vec<Arc<Self>>) -> Arc<Self> {
        let id = Digest::of(&("pod", direction, policies.iter().map(|policy| policy.id).collect::<Vec<_>>()));
        let itself = Clause { peers: Peers::Itself, ..Clause::always(Verdict::Allow) };
        let jumps = policies.into_iter().map(Verdict::Jump).map(Clause::always);
        Arc::new(Self { id, direction, clauses: jumps.chain([itself, Clause::always(Verdict::Deny)]).collect() })
    }

    /// The clauses, except those that match only addresses of the other family.
    pub fn clauses(&self, family: Family) -> impl Iterator<Item = &Clause> {
        let is_foreign = move |set: &Arc<Set>| matches!(set.content, Content::Addresses(of, _) if of != family);
        self.clauses.iter().filter(move |clause| !clause.sets().any(is_foreign))
    }

    pub(super) fn all_clauses(&self) -> &[Clause] {
        &self.clauses
    }
}
