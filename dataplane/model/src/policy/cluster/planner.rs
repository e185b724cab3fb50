//! Holds the cluster policies and the Nodes. Pods that the same policies select form a class, and share their tiers.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::compile::{Compiled, NodeContext};
use super::tiers::{Tiers, has_own_chain};
use super::{ClusterPeer, ClusterPolicy, Node};
use crate::directory::Labels;
use crate::policy::aliases::Aliases;
use crate::policy::label_index::LabelIndex;
use crate::policy::limits::{CLUSTER_LIMITS, PolicyDemand};
use crate::policy::owners::{Owner, Owners, Touched};
use crate::policy::set_tracker::{SetTracker, SetUpdate};
use crate::policy::{Direction, Mode, Path, Set};
use crate::services::Name;
use crate::{Digest, Family, PerFamily, Refusal};

#[derive(Debug)]
struct StoredPolicy {
    as_written: ClusterPolicy,
    /// `None` until it selects a local pod.
    compiled: Option<Arc<Compiled>>,
}

/// A policy that selects a pod here.
#[derive(Debug)]
struct Candidate {
    policy: Arc<Compiled>,
    addresses: Vec<IpAddr>,
    /// The number of classes that it is a part of.
    classes: usize,
}

impl Candidate {
    /// Each class has its own copy of the clauses that do not get a chain of the policy's own.
    fn demand(&self) -> PolicyDemand<'_> {
        let Compiled { name, mode, sets, .. } = &*self.policy;
        let rules = [Path::Ingress, Path::Egress].map(|path| match self.policy.clauses(path) {
            clauses if has_own_chain(clauses) => clauses.len() + self.classes,
            clauses => clauses.len() * self.classes,
        });
        PolicyDemand { name, mode: *mode, rules: rules.iter().sum(), sets }
    }
}

/// A family, and the ids of the policies in their order.
type Class = (Family, Vec<Digest>);

#[derive(Debug, Default)]
pub(in crate::policy) struct ClusterPlanner {
    policies: BTreeMap<Name, StoredPolicy>,
    nodes: BTreeMap<Box<str>, Node>,
    policies_changed: bool,
    nodes_changed: bool,
    /// This and the rest are as of the last plan.
    pod_ranges: PerFamily<Option<Arc<Set>>>,
    /// These count among the pod ranges, even beside another CNI, so that every `Deny` of pods covers them.
    contested: BTreeSet<IpAddr>,
    /// In the order of evaluation.
    candidates: Vec<Candidate>,
    set_tracker: SetTracker,
    classes: HashMap<Class, Arc<Tiers>>,
    tiers: HashMap<IpAddr, Arc<Tiers>>,
    /// The sets in `tiers` whose members come and go with pods.
    pub pod_sets: Arc<HashSet<Arc<Set>>>,
}

/// Inputs.
impl ClusterPlanner {
    pub fn set_policy(&mut self, name: Name, policy: Option<ClusterPolicy>) {
        if self.policies.get(&name).map(|held| &held.as_written) != policy.as_ref() {
            // If this version is refused too, it is reported again.
            self.set_tracker.admission.refused.remove(&name);
            self.policies.remove(&name);
            if let Some(as_written) = policy {
                self.policies.insert(name, StoredPolicy { as_written, compiled: None });
            }
            self.policies_changed = true;
        }
    }

    /// Returns whether that needs a new plan.
    pub fn set_node(&mut self, name: &str, node: Option<Node>) -> bool {
        let changed = self.nodes.remove(name) != node;
        if let Some(node) = node {
            self.nodes.insert(name.into(), node);
        }
        self.nodes_changed |= changed;
        changed && !self.policies.is_empty()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn as_written(&self) -> impl Iterator<Item = &ClusterPolicy> {
        self.policies.values().map(|held| &held.as_written)
    }

    /// Whether an enforced policy might select a pod of this namespace, whose labels may be unknown.
    pub fn may_select(&self, namespace: Option<&Labels>) -> bool {
        self.enforced().any(|policy| namespace.is_none_or(|labels| policy.namespaces.matches(labels)))
    }

    /// The enforced policies that have rules for the pod in this direction.
    pub fn judging(&self, direction: Direction, owner: &Owner) -> impl Iterator<Item = &Name> {
        let judges = move |policy: &ClusterPolicy| {
            policy.mode == Mode::Enforce
                && !policy.rules[direction as usize].is_empty()
                && policy.pods.matches(&owner.pod.labels)
                && owner.namespace_labels.as_ref().is_none_or(|labels| policy.namespaces.matches(labels))
        };
        self.policies.iter().filter(move |(_, held)| judges(&held.as_written)).map(|(name, _)| name)
    }

    pub fn may_judge_egress(&self) -> bool {
        self.enforced().any(|policy| !policy.rules[Direction::Egress as usize].is_empty())
    }

    fn enforced(&self) -> impl Iterator<Item = &ClusterPolicy> {
        self.as_written().filter(|policy| policy.mode == Mode::Enforce)
    }

    /// Call when a gateway may stand for another Node.
    pub fn aliases_changed(&mut self) {
        self.nodes_changed = true;
    }
}

/// Planning.
impl ClusterPlanner {
    /// `subjects` has the local addresses that have changed, and gets those whose tiers may have. Returns the refusals
    /// that are new.
    pub fn plan(
        &mut self,
        (owners, touched): (&Owners, &Touched),
        aliases: &PerFamily<Arc<Aliases>>,
        local: &BTreeSet<IpAddr>,
        subjects: &mut BTreeSet<IpAddr>,
    ) -> Vec<Refusal> {
        let mut rules_changed = std::mem::take(&mut self.policies_changed);
        if self.contested != owners.contested {
            self.contested.clone_from(&owners.contested);
            self.nodes_changed = true;
        }
        if !self.policies.is_empty() && std::mem::take(&mut self.nodes_changed) {
            self.follow_nodes();
            rules_changed = true;
        }
        let selection_changed = rules_changed || !subjects.is_empty();
        if selection_changed {
            self.select(owners, aliases, local);
        }
        let groups = (&CLUSTER_LIMITS, || vec![self.candidates.iter().map(Candidate::demand).collect()]);
        let SetUpdate { refusals, lifted, .. } = self.set_tracker.update(groups, selection_changed, owners, touched);
        if selection_changed || !refusals.is_empty() || !lifted.is_empty() {
            let old = self.build_tiers(aliases);
            let has_changed = |ip: &&IpAddr| {
                old.get(ip).map(Arc::as_ptr) != self.tiers.get(ip).map(Arc::as_ptr)
                    || rules_changed && owners.owner(**ip).is_none_or(|it| it.namespace_labels.is_none())
            };
            subjects.extend(local.iter().filter(has_changed));
        }
        refusals
    }

    fn follow_nodes(&mut self) {
        let pod_ranges = PerFamily::from_fn(|family| {
            let ranges = self.nodes.values().flat_map(|node| node.pod_addresses.iter().cloned());
            let ranges = ranges.chain(self.contested.iter().map(|&ip| ip..=ip));
            let mut ranges = ranges.filter(|range| family.has(*range.start())).peekable();
            ranges.peek().is_some().then(|| Set::of_addresses(family, ranges))
        });
        if std::mem::replace(&mut self.pod_ranges, pod_ranges) != self.pod_ranges {
            self.classes.clear();
        }
        for StoredPolicy { as_written, compiled } in self.policies.values_mut() {
            let mut peers = as_written.rules.iter().flatten().flat_map(|rule| &rule.peers).flatten();
            if compiled.is_some() && peers.any(|peer| matches!(peer, ClusterPeer::Network(_) | ClusterPeer::Nodes(_))) {
                *compiled = None;
            }
        }
    }

    fn select(&mut self, owners: &Owners, aliases: &PerFamily<Arc<Aliases>>, local: &BTreeSet<IpAddr>) {
        let owners: Vec<_> = local.iter().filter_map(|&ip| Some((ip, owners.owner(ip)?))).collect();
        let written = || self.policies.values().map(|held| &held.as_written);
        let by_pod = LabelIndex::new(written().map(|it| &it.pods), owners.iter().map(|it| Some(&it.1.pod.labels)));
        let namespaces = owners.iter().map(|it| it.1.namespace_labels.as_ref());
        let by_namespace = LabelIndex::new(written().map(|it| &it.namespaces), namespaces);
        let selections: Vec<_> =
            written().map(|it| by_pod.select(&it.pods) & by_namespace.select(&it.namespaces)).collect();

        let mut classes = vec![Vec::new(); owners.len()];
        for (policy, pods) in selections.iter().enumerate() {
            for pod in pods {
                classes[pod as usize].push(policy);
            }
        }
        let mut counts = vec![0; selections.len()];
        let distinct_classes: HashSet<&Vec<usize>> = classes.iter().collect();
        for &policy in distinct_classes.into_iter().flatten() {
            counts[policy] += 1;
        }

        let context = NodeContext { nodes: &self.nodes, aliases };
        let mut ranked = Vec::new();
        for (((name, held), pods), classes) in
            self.policies.iter_mut().zip(selections).zip(counts).filter(|it| it.1 > 0)
        {
            let policy = held.compiled.get_or_insert_with(|| Compiled::new(name, &held.as_written, context)).clone();
            let addresses = pods.iter().map(|position| owners[position as usize].0).collect();
            ranked.push(((held.as_written.tier, held.as_written.priority), Candidate { policy, addresses, classes }));
        }
        // The sort is stable, so ties go by name.
        ranked.sort_by_key(|(rank, _)| *rank);
        self.candidates = ranked.into_iter().map(|(_, candidate)| candidate).collect();
    }

    /// Returns the previous tiers of each address.
    fn build_tiers(&mut self, aliases: &PerFamily<Arc<Aliases>>) -> HashMap<IpAddr, Arc<Tiers>> {
        let context = NodeContext { nodes: &self.nodes, aliases };
        let in_force = |Candidate { policy, .. }: &Candidate| match self.set_tracker.admission.refused.get(&policy.name)
        {
            None => Some(policy.clone()),
            Some(_) if policy.mode == Mode::Audit => None,
            Some(_) => Some(Compiled::failing_closed(&policy.name, &self.policies[&policy.name].as_written, context)),
        };
        let policies: Vec<_> = self.candidates.iter().filter_map(|it| Some((in_force(it)?, &it.addresses))).collect();
        let mut lists = BTreeMap::<_, Vec<&Compiled>>::new();
        for (policy, addresses) in &policies {
            for &ip in *addresses {
                lists.entry(ip).or_default().push(policy);
            }
        }
        let class = |ip, list: &[&Compiled]| (Family::of(ip), list.iter().map(|policy| policy.id).collect());
        let wanted: HashSet<Class> = lists.iter().map(|(&ip, list)| class(ip, list)).collect();
        self.classes.retain(|class, _| wanted.contains(class));

        let mut tiers = HashMap::new();
        for (ip, list) in lists {
            let build = || Tiers::new(Family::of(ip), &list, self.pod_ranges[Family::of(ip)].as_ref()).into();
            tiers.insert(ip, self.classes.entry(class(ip, &list)).or_insert_with(build).clone());
        }
        self.pod_sets = Arc::new(self.classes.values().flat_map(|tiers| &tiers.pod_sets).cloned().collect());
        std::mem::replace(&mut self.tiers, tiers)
    }
}

/// What holds as of the last plan.
impl ClusterPlanner {
    pub fn tiers(&self, ip: IpAddr) -> Option<&Tiers> {
        self.tiers.get(&ip).map(Arc::as_ref)
    }

    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.set_tracker.refusals()
    }

    /// The policies that select local pods, in their order, each with those pods' addresses.
    pub fn selecting(&self) -> impl Iterator<Item = (&Name, &ClusterPolicy, &[IpAddr])> {
        self.candidates.iter().filter_map(|Candidate { policy, addresses, .. }| {
            Some((&policy.name, &self.policies.get(&policy.name)?.as_written, &addresses[..]))
        })
    }
}
