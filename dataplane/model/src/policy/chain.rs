//! Compiled rules, in the shape that the kernel holds them.
//!
//! A pod's chain jumps to the Admin tier. If that does not decide, it jumps to the NetworkPolicy tier where that
//! isolates the pod, and else to the Baseline tier. The NetworkPolicy tier jumps to the chain of each policy that
//! selects the pod, and ends with a denial.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Content, Direction, Mode, Set};
use crate::services::Name;
use crate::{Digest, Family, Protocol};

/// In the order of evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "Admin",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::Baseline => "Baseline",
        }
    }

    /// The Kubernetes kind of its policies.
    pub fn kind(self) -> &'static str {
        if self == Self::NetworkPolicy { "NetworkPolicy" } else { "ClusterNetworkPolicy" }
    }
}

/// The rule that a clause comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleRef {
    /// A hash of the policy's name, the direction and the rule's content. So it is the same on every node and after a
    /// restart, and edits of other rules do not change it.
    pub id: Digest,
    pub tier: Tier,
    pub policy: Name,
    /// Counted from one.
    pub number: usize,
    pub name: Option<Arc<str>>,
}

/// The other end of the connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peers {
    Any,
    /// The pod itself, as in a hairpin connection through a Service.
    Itself,
    In(Arc<Set>),
    /// An address from the Nodes' pod `ranges` that no `known` pod has.
    UnknownPod {
        known: Arc<Set>,
        ranges: Arc<Set>,
    },
    /// An address that the pod has learnt for one of the `names`. After its expiry, only open connections match.
    Learnt {
        names: Arc<Set>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ports {
    Any,
    Range(Protocol, RangeInclusive<u16>),
    In(Protocol, Arc<Set>),
}

#[derive(Clone, Debug)]
pub enum PolicyVerdict {
    Allow,
    Deny,
    /// A denial at an auditing gate. The chain counts the packet, and allows it.
    Report(Arc<PolicyChain>),
    /// If that chain does not decide, the next clause here is tried.
    Jump(Arc<PolicyChain>),
    /// Leaves this chain undecided.
    Return,
    Count,
    /// Logs a connection that an audited policy would deny.
    Record,
}

impl PolicyVerdict {
    /// What stands for a denial at an auditing gate. Each of the `blamed` policies counts it.
    pub(super) fn reporting(direction: Direction, blamed: &[Name]) -> Self {
        if blamed.is_empty() {
            return Self::Allow;
        }
        let counts = blamed.iter().map(|policy| Self::Jump(PolicyChain::counter(direction, policy)));
        Self::Report(PolicyChain::new(
            direction,
            counts.chain([Self::Record, Self::Allow]).map(Clause::always).collect(),
        ))
    }

    pub fn chain(&self) -> Option<&Arc<PolicyChain>> {
        if let Self::Jump(chain) | Self::Report(chain) = self { Some(chain) } else { None }
    }
}

/// One rule in the kernel, or three for [`Peers::Learnt`].
#[derive(Clone, Debug)]
pub struct Clause {
    pub peers: Peers,
    pub ports: Ports,
    pub verdict: PolicyVerdict,
    pub rule: Option<RuleRef>,
}

impl Clause {
    pub(super) fn always(verdict: PolicyVerdict) -> Self {
        Self { peers: Peers::Any, ports: Ports::Any, verdict, rule: None }
    }

    pub fn sets(&self) -> impl Iterator<Item = &Arc<Set>> {
        let peers = match &self.peers {
            Peers::Any | Peers::Itself => [None, None],
            Peers::In(set) | Peers::Learnt { names: set, .. } => [Some(set), None],
            Peers::UnknownPod { known, ranges } => [Some(known), Some(ranges)],
        };
        peers.into_iter().flatten().chain(if let Ports::In(_, set) = &self.ports { Some(set) } else { None })
    }

    /// False if it matches only addresses of the other family.
    pub(super) fn concerns(&self, family: Family) -> bool {
        !self.sets().any(|set| matches!(set.content, Content::Addresses(of, _) if of != family))
    }

    /// Stands for the clause in its chain's id.
    fn summary(&self) -> impl std::fmt::Debug {
        use std::mem::discriminant;
        let ports = match &self.ports {
            Ports::Any => None,
            Ports::Range(protocol, range) => Some((*protocol, Some(range))),
            Ports::In(protocol, _) => Some((*protocol, None)),
        };
        let ids = self.sets().map(|set| set.id).chain(self.verdict.chain().map(|chain| chain.id));
        let kinds = (discriminant(&self.peers), discriminant(&self.ports), discriminant(&self.verdict));
        (kinds, ports, Vec::from_iter(ids), self.rule.as_ref().map(|it| (it.id, it.tier, it.number)))
    }
}

/// Lets packets skip a long tier. For a second, the kernel remembers what the tier has said of a client, a server and a
/// port. It forgets all that at any change, and never remembers a denial or a verdict that depends on a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memo {
    pub tier: Tier,
    pub mode: Mode,
    /// False in a policy's own chain, which the tier's chain jumps to.
    pub is_entry: bool,
    /// Whether to remember that the tier has left a connection undecided, as well as that it has allowed one.
    pub has_passes: bool,
}

/// The first clause that matches decides. Equal chains have equal ids.
#[derive(Debug)]
pub struct PolicyChain {
    pub id: Digest,
    pub direction: Direction,
    pub memo: Option<Memo>,
    clauses: Vec<Clause>,
}

impl PartialEq for PolicyChain {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for PolicyChain {}

impl Hash for PolicyChain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl PolicyChain {
    pub(super) fn new(direction: Direction, clauses: Vec<Clause>) -> Arc<Self> {
        Self::with_memo(direction, None, clauses)
    }

    pub(super) fn with_memo(direction: Direction, memo: Option<Memo>, clauses: Vec<Clause>) -> Arc<Self> {
        let id = Digest::of(&(direction, memo, Vec::from_iter(clauses.iter().map(Clause::summary))));
        Arc::new(Self { id, direction, memo, clauses })
    }

    /// `id` must stand for the clauses. That is quicker than hashing them.
    fn with_id(id: Digest, direction: Direction, clauses: Vec<Clause>) -> Arc<Self> {
        Arc::new(Self { id, direction, memo: None, clauses })
    }

    /// Counts what an audited policy would have dropped. No edit of the policy changes this chain.
    pub fn counter(direction: Direction, policy: &Name) -> Arc<Self> {
        let id = Digest::of(&("counter", direction, policy));
        Self::with_id(id, direction, vec![Clause::always(PolicyVerdict::Count)])
    }

    /// Every clause comes from a rule, whose id stands for its content.
    pub(super) fn of_policy(direction: Direction, clauses: Vec<Clause>) -> Arc<Self> {
        let rules: Vec<_> = clauses.iter().flat_map(|clause| &clause.rule).map(|it| (it.id, it.number)).collect();
        Self::with_id(Digest::of(&("policy", direction, rules)), direction, clauses)
    }

    /// This chain of a policy, with some of its peers' sets replaced. The keys are the ids of the old sets.
    pub(super) fn replacing(self: &Arc<Self>, sets: &HashMap<Digest, Arc<Set>>) -> Arc<Self> {
        let is_replaced = |set: &Arc<Set>| sets.contains_key(&set.id);
        if !self.clauses.iter().flat_map(Clause::sets).any(is_replaced) {
            return self.clone();
        }
        let mut clauses = self.clauses.clone();
        let mut new = Vec::new();
        for clause in &mut clauses {
            if let Peers::In(set) = &mut clause.peers
                && let Some(replacement) = sets.get(&set.id)
            {
                *set = replacement.clone();
                new.push(set.id);
            }
        }
        Self::with_id(Digest::of(&(self.id, new)), self.direction, clauses)
    }

    /// The tier of NetworkPolicy: it allows what one of `policies` allows, and denies the rest.
    pub(super) fn isolating(direction: Direction, policies: Vec<Arc<Self>>) -> Arc<Self> {
        let id = Digest::of(&("pod", direction, policies.iter().map(|policy| policy.id).collect::<Vec<_>>()));
        let itself = Clause { peers: Peers::Itself, ..Clause::always(PolicyVerdict::Allow) };
        let jumps = policies.into_iter().map(PolicyVerdict::Jump).map(Clause::always);
        Self::with_id(id, direction, jumps.chain([itself, Clause::always(PolicyVerdict::Deny)]).collect())
    }

    /// This [`isolating`](Self::isolating) chain for an auditing gate.
    pub(super) fn reporting(&self, blamed: &[Name]) -> Arc<Self> {
        let direction = self.direction;
        let mut clauses = self.clauses.clone();
        if let Some(denial) = clauses.last_mut() {
            denial.verdict = PolicyVerdict::reporting(direction, blamed);
        }
        Self::with_id(Digest::of(&(self.id, blamed)), direction, clauses)
    }

    /// The clauses, except those that match only addresses of the other family.
    pub fn clauses(&self, family: Family) -> impl Iterator<Item = &Clause> {
        self.clauses.iter().filter(move |clause| clause.concerns(family))
    }

    pub(super) fn all_clauses(&self) -> &[Clause] {
        &self.clauses
    }
}
