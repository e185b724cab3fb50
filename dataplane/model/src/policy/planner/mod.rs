//! Holds the API objects, and replans only the namespaces and addresses that a change affects.

mod alternatives;
mod dns;
mod gates;
mod needs;
mod outcome;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

pub use self::dns::DnsClient;
pub(super) use self::needs::Needs;
pub use self::outcome::PolicySummary;
use super::aliases::AliasTracker;
use super::cluster::ClusterPlanner;
use super::compile::Compiled;
use super::limits::TENANT_LIMITS;
use super::owners::{Owners, Touched};
use super::prospect::Reach;
use super::set_tracker::{SetTracker, SetUpdate};
use super::tenant::{Isolation, Tenant, Tenants};
use super::{
    ClusterDns, ClusterPolicy, Direction, Gate, Mode, Node, NodeAliases, Policy, PolicyChain, PolicyChanges, Reason,
    Set, SharedLearnt,
};
use crate::Protocol;
use crate::directory::{Identity, LeaseHolder, Namespace, Pod};
use crate::services::Name;

#[derive(Debug)]
struct StoredPolicy {
    as_written: Arc<Compiled>,
    /// With the Nodes' aliases.
    policy: Arc<Compiled>,
    reach: Reach,
    /// The policy was deleted. It stays in force until we know that its namespace is not terminating.
    deleted: bool,
}

#[derive(Debug)]
struct GateChain {
    chain: Arc<PolicyChain>,
    /// False if the chain allows everything. It then serves only to name the rule that does.
    has_effect: bool,
}

#[derive(Debug, Default)]
pub struct Planner {
    pub cluster_dns: ClusterDns,
    pub learnt: SharedLearnt,
    cluster: ClusterPlanner,
    owners: Owners,
    alias_tracker: AliasTracker,
    policies: HashMap<Box<str>, BTreeMap<Name, StoredPolicy>>,
    /// The addresses in terminating namespaces that the previous agent had isolated.
    inherited: HashSet<(Direction, IpAddr)>,
    /// The namespaces that are gone from the API server, while a pod of theirs still holds a lease here.
    outlived: HashSet<Box<str>>,
    /// The addresses that we assume to be local until the leases can be read.
    presumed_local: HashSet<IpAddr>,
    /// The leased addresses that are not isolated, although the API server has not shown their pods.
    unseen: HashMap<IpAddr, LeaseHolder>,
    /// The namespaces whose local pods or policies have changed.
    stale: HashSet<Box<str>>,
    local: BTreeSet<IpAddr>,
    tenants: Tenants,
    set_tracker: SetTracker,
    /// The NetworkPolicy tier of each pod that it isolates.
    isolated: BTreeMap<(Mode, Direction, IpAddr), Isolation>,
    gates: BTreeMap<(Gate, IpAddr), GateChain>,
    /// The pods that a gate of this mode keeps from the cluster DNS.
    barred_from_dns: BTreeSet<(IpAddr, Protocol, Mode)>,
    /// The pods that may reach neither the cluster DNS nor the cache's own address.
    denied_cache: BTreeSet<(IpAddr, Protocol)>,
    /// The sets of each pod's rules with names.
    names: HashMap<IpAddr, Vec<Arc<Set>>>,
    /// Counts the plans that have looked at a local pod.
    revision: u64,
    /// The addresses that the last of those has looked at.
    replanned: BTreeSet<IpAddr>,
}

/// Inputs.
impl Planner {
    /// `old` is what the last call for this pod has given as `new`.
    pub fn change_pod(&mut self, name: Name, old: Option<Arc<Pod>>, new: Option<Arc<Pod>>) {
        self.owners.change_pod(name, old, new);
    }

    /// For a test that keeps no directory of pods.
    #[cfg(feature = "arbitrary")]
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        let old = self.owners.pod(&name);
        if old.as_deref() != pod.as_ref() {
            self.change_pod(name, old, pod.map(Arc::new));
        }
    }

    /// Returns whether that needs a new plan.
    pub fn set_aliases(&mut self, node: &str, aliases: Option<NodeAliases>) -> bool {
        self.alias_tracker.set_node(node, aliases)
    }

    /// Returns whether that needs a new plan.
    pub fn set_node(&mut self, name: &str, node: Option<Node>) -> bool {
        let moves_ranges = self.owners.node_ranges.change(name, self.cluster.node(name), node.as_ref());
        self.cluster.set_node(name, node) || moves_ranges
    }

    pub fn set_cluster_policy(&mut self, name: Name, policy: Option<ClusterPolicy>) {
        self.cluster.set_policy(name, policy);
        self.isolate_selectable_unseen_pods();
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        if namespace.as_ref().is_none_or(|it| !it.terminating) {
            self.outlived.remove(name);
        }
        let old = self.owners.namespace(name);
        if old == namespace.as_ref() {
            return;
        }
        // After a relist, a new UID may be the only sign that the namespace was deleted and recreated.
        if old.zip(namespace.as_ref()).is_some_and(|(old, new)| old.uid != new.uid) {
            self.drop_deleted(name);
        }
        self.owners.set_namespace(name, namespace);
        self.isolate_selectable_unseen_pods();
    }

    /// Call when a namespace is gone. A pod that was deleted by force may still run, and keeps its policies until DEL.
    pub fn forget_namespace(&mut self, name: &str) {
        if self.owners.has_leases_in(name) {
            self.note_terminating(name);
            self.outlived.insert(name.into());
        } else {
            self.set_namespace(name, None);
            self.drop_deleted(name);
        }
    }

    /// For a namespace that is known to be terminating before its watch says so.
    pub fn note_terminating(&mut self, namespace: &str) {
        let known = self.owners.namespace(namespace).cloned();
        self.set_namespace(namespace, known.map(|it| Namespace { terminating: true, ..it }));
    }

    /// Takes what an earlier agent knew of the pods that hold leases. Call before the leases are set.
    pub fn remember(&mut self, identities: impl IntoIterator<Item = (IpAddr, Identity)>) {
        self.owners.remember(identities);
    }

    /// Returns the namespaces of the pods that had outlived their objects, and are now gone.
    pub fn set_leases(&mut self, leases: HashMap<IpAddr, LeaseHolder>) -> Vec<Box<str>> {
        self.owners.touch(self.presumed_local.drain());
        self.unseen.retain(|ip, holder| leases.get(ip) == Some(holder));
        let departed = self.owners.set_leases(leases);
        for namespace in &std::mem::take(&mut self.outlived) {
            self.forget_namespace(namespace);
        }
        departed
    }

    /// Stops isolating a leased address whose pod the API server has not shown, if no enforced policy is for its
    /// namespace. The pod's labels are unknown, so any such policy might select it.
    pub fn allow_unseen_pod(&mut self, ip: IpAddr) {
        let Some(holder) = self.owners.lease(ip).filter(|_| self.owners.resolve(ip).is_none()) else { return };
        if !self.may_select(holder.pod.namespace()) && self.unseen.insert(ip, holder.clone()).is_none() {
            self.owners.touch([ip]);
        }
    }

    fn may_select(&self, namespace: &str) -> bool {
        self.policies.get(namespace).into_iter().flatten().any(|(_, held)| held.policy.mode == Mode::Enforce)
            || self.cluster.may_select(self.owners.namespace(namespace).map(|it| &it.labels))
    }

    fn isolate_selectable_unseen_pods(&mut self) {
        let mut unseen = std::mem::take(&mut self.unseen);
        let selectable: Vec<_> = unseen.extract_if(|_, holder| self.may_select(holder.pod.namespace())).collect();
        self.owners.touch(selectable.into_iter().map(|(ip, _)| ip));
        self.unseen = unseen;
    }

    pub fn set_policy(&mut self, name: Name, policy: Policy) {
        let reach = Reach::of(&name, &policy);
        let as_written = Arc::new(Compiled::new(name.clone(), policy));
        let policy = as_written.with_aliases(&self.alias_tracker.aliases);
        let all = self.policies.entry(name.namespace().into()).or_default();
        if all
            .insert(name.clone(), StoredPolicy { as_written, policy: policy.clone(), reach, deleted: false })
            .is_none_or(|it| it.policy != policy)
        {
            self.stale.insert(name.namespace().into());
            // If this version is refused too, it is reported again.
            self.set_tracker.admission.refused.remove(&name);
        }
        self.isolate_selectable_unseen_pods();
    }

    /// Only marks the policy as deleted, since a terminating namespace loses its policies before its pods. Returns
    /// whether it selects a local pod. [`settle_policy`](Self::settle_policy) must follow.
    pub fn delete_policy(&mut self, name: &Name) -> bool {
        let Some(held) = self.policies.get_mut(name.namespace()).and_then(|all| all.get_mut(name)) else {
            return false;
        };
        held.deleted = true;
        let mut candidates = self.tenants.get(name.namespace()).into_iter().flat_map(|tenant| &tenant.candidates);
        candidates.any(|candidate| candidate.policy.name == *name)
    }

    /// Drops a deleted policy. If its namespace is [terminating](Self::note_terminating), the policy stays until the
    /// namespace is gone.
    pub fn settle_policy(&mut self, name: &Name) {
        let namespace = name.namespace();
        if let Some(all) = self.policies.get_mut(namespace)
            && !self.owners.is_terminating(namespace)
            && all.get(name).is_some_and(|held| held.deleted)
        {
            all.remove(name);
            self.stale.insert(namespace.into());
        }
    }

    fn drop_deleted(&mut self, namespace: &str) {
        if let Some(policies) = self.policies.get_mut(namespace) {
            policies.retain(|_, held| !held.deleted);
        }
        self.stale.insert(namespace.into());
    }

    /// Takes the addresses that the previous agent's NetworkPolicies had isolated. Call before the first plan.
    pub fn inherit(&mut self, isolated: impl IntoIterator<Item = (Direction, IpAddr)>) {
        let is_terminating =
            |ip| self.owners.resolve(ip).is_some_and(|it| self.owners.is_terminating_or_gone(it.name.namespace()));
        self.inherited.extend(isolated.into_iter().filter(|&(_, ip)| is_terminating(ip)));
    }

    /// Call while the leases are unknown, with the addresses that the previous agent had judged. Those that no pod's
    /// status has stay isolated until the leases are set.
    pub fn presume_local(&mut self, judged: impl IntoIterator<Item = IpAddr>) {
        self.presumed_local.extend(judged.into_iter().filter(|&ip| self.owners.resolve(ip).is_none()));
        self.owners.touch(self.presumed_local.iter().copied());
    }
}

/// Planning.
impl Planner {
    pub fn plan(&mut self) -> PolicyChanges {
        let touched = self.owners.settle();
        let mut subjects = self.find_local_pods(&touched);
        self.follow_aliases(&touched);
        let mut stale = std::mem::take(&mut self.stale);
        stale.retain(|namespace| self.select(namespace));

        let groups = (&TENANT_LIMITS, || self.tenants.values().map(Tenant::demands).collect());
        let SetUpdate { affected, mut refusals, lifted } =
            self.set_tracker.update(groups, !stale.is_empty(), &self.owners, &touched);
        let readmitted = refusals.iter().map(|refusal| &refusal.object).chain(&lifted);
        stale.extend(readmitted.map(|policy| policy.namespace().into()));
        let aliases = &self.alias_tracker.aliases;
        let of_tiers = self.cluster.pod_sets.clone();
        let cluster_refusals = self.cluster.plan((&self.owners, &touched), aliases, &self.local, &mut subjects);

        // Old tiers serve until the commit, so their sets must follow too, unless one of them has just grown too large.
        let is_followed = |set: &&Arc<Set>| {
            self.set_tracker.in_force.contains(*set)
                || self.cluster.pod_sets.contains(*set)
                || of_tiers.contains(*set) && cluster_refusals.is_empty()
        };
        let sets = affected.iter().filter(|set| !of_tiers.contains(*set)).chain(&*of_tiers).filter(is_followed);
        let sets: Vec<_> = sets.filter(|_| !touched.is_empty()).collect();
        let changes = PolicyChanges::of_members(&sets, &of_tiers, &self.owners, &touched);
        refusals.extend(cluster_refusals);

        subjects.extend(stale.iter().flat_map(|namespace| self.isolate(namespace)).collect::<Vec<_>>());
        subjects.extend(self.owners.contested.intersection(&self.local));
        for &ip in &subjects {
            self.set_gates(ip);
        }
        let forgotten = self.follow_names(&subjects, &touched);
        let moves_dns = touched.iter().any(|(ip, _)| self.cluster_dns.has_server(*ip));
        if std::mem::take(&mut self.cluster_dns.changed) || moves_dns {
            subjects.extend(&self.local);
        }
        self.bar_from_dns(&subjects);
        if !subjects.is_empty() {
            self.revision += 1;
            self.replanned = subjects;
        }
        PolicyChanges { forgotten, refusals, ..changes }
    }

    fn follow_aliases(&mut self, touched: &Touched) {
        if !self.alias_tracker.settle(touched.iter().map(|it| it.0), |ip| self.owners.owner(ip).is_some()) {
            return;
        }
        self.cluster.aliases_changed();
        for (name, held) in self.policies.values_mut().flatten() {
            let policy = held.as_written.with_aliases(&self.alias_tracker.aliases);
            if policy != held.policy {
                held.policy = policy;
                self.stale.insert(name.namespace().into());
            }
        }
    }

    /// Returns the touched addresses that are or were local. Isolates those with an unknown pod, unless in `unseen`.
    fn find_local_pods(&mut self, touched: &Touched) -> BTreeSet<IpAddr> {
        let mut subjects = BTreeSet::new();
        for &(ip, ref old) in touched {
            let new = self.owners.owner(ip);
            let is_local = self.owners.lease(ip).is_some()
                || new.map_or_else(|| self.presumed_local.contains(&ip), |owner| owner.pod.is_local);
            let was_local = self.local.remove(&ip);
            if !was_local && !is_local {
                continue;
            }
            if is_local {
                self.local.insert(ip);
            }
            subjects.insert(ip);
            if new.is_some() {
                self.unseen.remove(&ip);
            }
            self.stale.extend(old.iter().chain(new).map(|owner| owner.name.namespace().into()));
            for direction in Direction::ALL {
                for mode in Mode::ALL {
                    self.isolated.remove(&(mode, direction, ip));
                }
                if is_local && new.is_none() && !self.unseen.contains_key(&ip) {
                    self.isolated
                        .insert((Mode::Enforce, direction, ip), Isolation::total(direction, Reason::UnknownPod));
                }
            }
        }
        subjects
    }

    /// Matches a namespace's policies against its local pods. Returns whether it has, or had, any local pod.
    fn select(&mut self, namespace: &str) -> bool {
        if self.policies.get(namespace).is_some_and(BTreeMap::is_empty) {
            self.policies.remove(namespace);
        }
        let local = self.local.iter().filter_map(|&ip| Some((ip, self.owners.owner(ip)?)));
        let pods = local.filter(|(_, it)| it.name.namespace() == namespace).map(|(ip, it)| (ip, &it.pod.labels));
        let policies = self.policies.get(namespace).into_iter().flatten().map(|(_, held)| &held.policy);
        let had_pods = self.tenants.remove(namespace).is_some();
        if let Some(tenant) = Tenant::new(pods, policies) {
            self.tenants.insert(namespace.into(), tenant);
        }
        had_pods || self.tenants.contains_key(namespace)
    }

    /// Gives a namespace's pods their NetworkPolicy tier, and returns the addresses whose tier has changed.
    fn isolate(&mut self, namespace: &str) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        let is_terminating = self.owners.is_terminating_or_gone(namespace);
        let Some(tenant) = self.tenants.get(namespace) else { return addresses };
        for (mode, direction) in Mode::ALL.into_iter().flat_map(|mode| Direction::ALL.map(|it| (mode, it))) {
            for (ip, isolation) in tenant.isolation(direction, mode, &self.set_tracker.admission.refused) {
                let inherited = mode == Mode::Enforce && is_terminating && self.inherited.contains(&(direction, ip));
                let isolation =
                    isolation.or_else(|| inherited.then(|| Isolation::total(direction, Reason::Terminating)));
                if self.isolated.get(&(mode, direction, ip)) == isolation.as_ref() {
                    continue;
                }
                self.isolated.remove(&(mode, direction, ip));
                if let Some(isolation) = isolation {
                    self.isolated.insert((mode, direction, ip), isolation);
                }
                addresses.push(ip);
            }
        }
        addresses
    }
}
