//! What policies may cost a node, and which of them fit.

use std::collections::{BTreeMap, HashSet};
use std::ops::Add;
use std::sync::Arc;

use super::{Content, Mode, Set};
use crate::Digest;
use crate::services::Name;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// nftables rules. A packet may traverse all the rules of its pod.
    pub rules: usize,
    /// Limited because the kernel looks up a set by a linear search.
    pub sets: usize,
    /// The keys and values in peers' selectors, and the names of ports and domains. Matching takes time for each.
    pub terms: usize,
    /// The addresses and ports in the sets, of both families. A range counts as two.
    pub elements: usize,
}

pub const POLICY_LIMIT: Cost = Cost { rules: 2000, sets: 500, terms: 5000, elements: 300_000 };
const NAMESPACE_LIMIT: Cost = Cost { rules: 5000, sets: 1000, terms: 10_000, elements: 300_000 };
const NODE_LIMIT: Cost = Cost { rules: 50_000, sets: 5000, terms: 50_000, elements: 1_000_000 };
/// The policies of a namespace that costs no more than this are written in a few milliseconds.
const SMALL: Cost = Cost { rules: 250, sets: 50, terms: usize::MAX, elements: 15_000 };

/// The limits of one kind of policy. Each kind has the node's limit to itself, so no tenant can crowd out a cluster
/// policy.
pub(super) struct Limits {
    policy: Cost,
    /// A group is a namespace's policies, or all cluster policies.
    group: (&'static str, Cost),
}

pub(super) const TENANT_LIMITS: Limits =
    Limits { policy: POLICY_LIMIT, group: ("its namespace's policies on this node", NAMESPACE_LIMIT) };
pub(super) const CLUSTER_LIMITS: Limits =
    Limits { policy: NODE_LIMIT, group: ("the cluster policies on this node", NODE_LIMIT) };

/// A policy that selects a pod of this node.
pub(super) struct PolicyDemand<'a> {
    pub name: &'a Name,
    pub mode: Mode,
    pub rules: usize,
    pub sets: &'a HashSet<Arc<Set>>,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        let Self { rules, sets, terms, elements } = more;
        Self {
            rules: self.rules + rules,
            sets: self.sets + sets,
            terms: self.terms + terms,
            elements: self.elements + elements,
        }
    }
}

impl Cost {
    fn of_set(set: &Set, members: usize) -> Self {
        let (terms, elements) = match &set.content {
            Content::Addresses(..) => (0, 2 * set.most_address_ranges()),
            Content::Ports(ranges) => (0, 2 * ranges.len()),
            Content::Pods(_) => (set.selectors().map(|selector| selector.terms()).sum(), members),
            Content::NamedPorts { names, .. } => (names.len(), members),
            Content::Names(patterns) => (patterns.len(), 0),
        };
        Self { rules: 0, sets: 1, terms, elements }
    }

    /// Each part with its name and its limit.
    fn against(self, limit: Self) -> [(&'static str, usize, usize); 4] {
        [
            ("rules", self.rules, limit.rules),
            ("sets", self.sets, limit.sets),
            ("selector terms", self.terms, limit.terms),
            ("set elements", self.elements, limit.elements),
        ]
    }
}

/// The cost so far of a policy, a namespace or the node. A shared set counts once.
struct Account {
    holder: &'static str,
    limit: Cost,
    spent: Cost,
    sets: HashSet<Digest>,
}

/// A policy's own rules, and the cost of each of its sets.
struct PolicyCost {
    rules: usize,
    sets: Vec<(Digest, Cost)>,
}

impl Account {
    fn new(holder: &'static str, limit: Cost) -> Self {
        Self { holder, limit, spent: Cost::default(), sets: HashSet::new() }
    }

    fn with(&self, PolicyCost { rules, sets }: &PolicyCost) -> Cost {
        let unpaid = sets.iter().filter(|(id, _)| !self.sets.contains(id)).map(|it| it.1);
        unpaid.fold(self.spent + Cost { rules: *rules, ..Cost::default() }, Cost::add)
    }

    fn excess(&self, cost_of_policy: &PolicyCost) -> Option<String> {
        let (part, _, limit) =
            self.with(cost_of_policy).against(self.limit).into_iter().find(|(_, cost, limit)| cost > limit)?;
        Some(format!("{} would need more than the limit of {limit} {part}", self.holder))
    }

    fn pay(&mut self, cost_of_policy: &PolicyCost) {
        self.spent = self.with(cost_of_policy);
        self.sets.extend(cost_of_policy.sets.iter().map(|it| it.0));
    }
}

#[derive(Debug, Default)]
pub(super) struct Admission {
    /// Each with the cause.
    pub refused: BTreeMap<Name, String>,
    /// The namespaces whose policies take long to write.
    pub large: HashSet<Box<str>>,
}

/// Decides which of the `eligible` policies fit within the limits. `members` counts a set's pods.
///
/// The cheapest groups are admitted first, so a full node refuses the largest. Within a group, policies go in the given
/// order. So the outcome does not depend on the order in which objects arrived. Audited policies get only what the
/// enforced ones have left.
pub(super) fn admit<'a>(
    groups: &[Vec<PolicyDemand<'a>>],
    limits: &Limits,
    eligible: impl Fn(&Name) -> bool,
    members: impl Fn(&Set) -> usize,
) -> Admission {
    let mut refused = BTreeMap::new();
    let mut large = HashSet::new();
    let mut fit = |policy_costs: &mut Vec<(&Name, PolicyCost)>, account: &mut Account| {
        policy_costs.retain(|(name, cost_of_policy)| {
            let excess =
                Account::new("it", limits.policy).excess(cost_of_policy).or_else(|| account.excess(cost_of_policy));
            match &excess {
                Some(cause) => _ = refused.insert((*name).clone(), cause.clone()),
                None => account.pay(cost_of_policy),
            }
            excess.is_none()
        });
    };
    let cost_of_policy = |&PolicyDemand { name, rules, sets, .. }: &PolicyDemand<'a>| {
        (name, PolicyCost { rules, sets: sets.iter().map(|set| (set.id, Cost::of_set(set, members(set)))).collect() })
    };
    let mut accounts: Vec<_> = groups.iter().map(|_| Account::new(limits.group.0, limits.group.1)).collect();
    let mut node = Account::new("the policies on this node", NODE_LIMIT);
    for mode in Mode::ALL {
        let mut shares = Vec::new();
        for (group, account) in groups.iter().zip(&mut accounts) {
            let mut policy_costs =
                group.iter().filter(|it| it.mode == mode && eligible(it.name)).map(cost_of_policy).collect();
            fit(&mut policy_costs, account);
            if account.spent.against(SMALL).iter().any(|(_, cost, limit)| cost > limit)
                && let Some(first) = group.first()
            {
                large.insert(first.name.namespace().into());
            }
            let share = account.spent.against(NODE_LIMIT).map(|(_, cost, limit)| 1_000_000 * cost / limit);
            shares.push((share.into_iter().max(), policy_costs));
        }
        shares.sort_by_key(|it| it.0);
        for (_, policy_costs) in &mut shares {
            fit(policy_costs, &mut node);
        }
    }
    Admission { refused, large }
}
