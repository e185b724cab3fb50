//! Holds the API objects, and replans only the namespaces and addresses that a change affects.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::aliases::AliasTracker;
use super::compile::Compiled;
use super::directory::{Directory, Owner};
use super::member_index::MemberIndex;
use super::set_tracker::SetTracker;
use super::tenant::{Isolation, Tenant, Tenants};
use super::{
    Chain, Clause, ClusterDns, Connection, Decision, Direction, LeaseHolder, Member, Namespace, NodeAliases, Pod,
    Policy, PolicyChanges, Reason, Set, Verdict,
};
use crate::services::Name;
use crate::{Family, Protocol, Refusal};

#[derive(Debug)]
struct Held {
    as_written: Arc<Compiled>,
    /// With the Nodes' aliases.
    policy: Arc<Compiled>,
    /// The policy was deleted. It stays in force until we know that its namespace is not terminating.
    deleted: bool,
}

#[derive(Debug, Default)]
pub struct Planner {
    pub cluster_dns: ClusterDns,
    directory: Directory,
    alias_tracker: AliasTracker,
    policies: HashMap<Box<str>, BTreeMap<Name, Held>>,
    /// The addresses in terminating namespaces that the previous agent had isolated.
    inherited: HashSet<(Direction, IpAddr)>,
    /// The addresses that we assume to be local until the leases can be read.
    presumed_local: HashSet<IpAddr>,
    /// The leased addresses that are not isolated, although the API server has not shown their pods.
    unseen: HashMap<IpAddr, LeaseHolder>,
    /// The namespaces whose local pods or policies have changed.
    stale: HashSet<Box<str>>,
    local: BTreeSet<IpAddr>,
    tenants: Tenants,
    set_tracker: SetTracker,
    isolated: BTreeMap<(Direction, IpAddr), Isolation>,
    barred_from_cache: BTreeSet<(IpAddr, Protocol)>,
}

/// The facts.
impl Planner {
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        self.directory.set_pod(name, pod);
    }

    /// Returns whether that needs a new plan.
    pub fn set_node(&mut self, name: &str, node: Option<NodeAliases>) -> bool {
        self.alias_tracker.set_node(name, node)
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        let old = self.directory.namespace(name);
        if old == namespace.as_ref() {
            return;
        }
        // After a relist, a new UID may be the only sign that the namespace was deleted and recreated.
        if old.zip(namespace.as_ref()).is_some_and(|(old, new)| old.uid != new.uid) {
            self.drop_deleted(name);
        }
        self.directory.set_namespace(name, namespace);
    }

    /// Call when a namespace is gone. Kubernetes removes a namespace only after its pods.
    pub fn forget_namespace(&mut self, name: &str) {
        self.set_namespace(name, None);
        self.drop_deleted(name);
    }

    pub fn set_leases(&mut self, leases: HashMap<IpAddr, LeaseHolder>) {
        self.directory.touch(self.presumed_local.drain());
        self.unseen.retain(|ip, holder| leases.get(ip) == Some(holder));
        self.directory.set_leases(leases);
    }

    /// Stops isolating a leased address whose pod the API server has not shown, if its namespace has no policy. The
    /// pod's labels are unknown, so any policy there might select it.
    pub fn allow_unseen_pod(&mut self, ip: IpAddr) {
        let Some(holder) = self.directory.lease(ip).filter(|_| self.directory.resolve(ip).is_none()) else { return };
        let has_policies = self.policies.get(holder.pod.namespace()).is_some_and(|all| !all.is_empty());
        if !has_policies && self.unseen.insert(ip, holder.clone()).is_none() {
            self.directory.touch([ip]);
        }
    }

    pub fn set_policy(&mut self, name: Name, policy: Policy) {
        let selectable = self.unseen.extract_if(|_, holder| holder.pod.namespace() == name.namespace());
        self.directory.touch(selectable.map(|(ip, _)| ip));
        let as_written = Arc::new(Compiled::new(name.clone(), policy));
        let policy = as_written.with_aliases(&self.alias_tracker.aliases);
        let all = self.policies.entry(name.namespace().into()).or_default();
        if all
            .insert(name.clone(), Held { as_written, policy: policy.clone(), deleted: false })
            .is_none_or(|it| it.policy != policy)
        {
            self.stale.insert(name.namespace().into());
            // If this version is refused too, it is reported again.
            self.set_tracker.admission.refused.remove(&name);
        }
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

    /// Drops a deleted policy. If its namespace is `terminating`, the policy stays until the namespace is gone.
    pub fn settle_policy(&mut self, name: &Name, terminating: bool) {
        let namespace = name.namespace();
        if terminating {
            let known = self.directory.namespace(namespace).cloned();
            self.set_namespace(namespace, known.map(|it| Namespace { terminating, ..it }));
        }
        if let Some(all) = self.policies.get_mut(namespace)
            && !self.directory.is_terminating(namespace)
            && all.get(name).is_some_and(|held| held.deleted)
        {
            all.remove(name);
            self.stale.insert(namespace.into());
        }
    }

    fn drop_deleted(&mut self, namespace: &str) {
        self.policies.get_mut(namespace).into_iter().for_each(|all| all.retain(|_, held| !held.deleted));
        self.stale.insert(namespace.into());
    }

    /// Takes the addresses that the previous agent had isolated. Call before the first plan.
    ///
    /// With `leases_unknown`, an address that no pod's status has stays isolated until the leases are set.
    pub fn inherit(&mut self, isolated: impl IntoIterator<Item = (Direction, IpAddr)>, leases_unknown: bool) {
        for (direction, ip) in isolated {
            match self.directory.resolve(ip) {
                Some(it) if self.directory.is_terminating(it.name.namespace()) => {
                    self.inherited.insert((direction, ip));
                }
                None if leases_unknown => {
                    self.presumed_local.insert(ip);
                    self.directory.touch([ip]);
                }
                _ => {}
            }
        }
    }
}

/// The plan.
impl Planner {
    pub fn plan(&mut self) -> PolicyChanges {
        let touched = self.directory.settle();
        let mut subjects = self.find_local_pods(&touched);
        self.follow_aliases(&touched);
        let mut stale = std::mem::take(&mut self.stale);
        stale.retain(|namespace| self.select(namespace));

        let changes = self.set_tracker.update(&self.tenants, !stale.is_empty(), &self.directory, &touched);
        let readmitted = changes.refusals.iter().map(|refusal| &refusal.object).chain(&changes.lifted);
        stale.extend(readmitted.map(|policy| policy.namespace().into()));
        subjects.extend(stale.iter().flat_map(|namespace| self.isolate(namespace)).collect::<Vec<_>>());
        let moves_dns = touched.iter().any(|(ip, _)| self.cluster_dns.has_server(*ip));
        if std::mem::take(&mut self.cluster_dns.changed) || moves_dns {
            subjects.extend(&self.local);
        }
        self.bar_from_cache(&subjects);
        changes
    }

    fn follow_aliases(&mut self, touched: &[(IpAddr, Option<Owner>)]) {
        if !self.alias_tracker.settle(touched.iter().map(|it| it.0), |ip| self.directory.owner(ip).is_some()) {
            return;
        }
        for (name, held) in self.policies.values_mut().flatten() {
            let policy = held.as_written.with_aliases(&self.alias_tracker.aliases);
            if policy != held.policy {
                held.policy = policy;
                self.stale.insert(name.namespace().into());
            }
        }
    }

    /// Returns the touched addresses that are or were local. Isolates those with an unknown pod, unless in `unseen`.
    fn find_local_pods(&mut self, touched: &[(IpAddr, Option<Owner>)]) -> BTreeSet<IpAddr> {
        let mut subjects = BTreeSet::new();
        for &(ip, ref old) in touched {
            let new = self.directory.owner(ip);
            let is_local = self.directory.lease(ip).is_some()
                || new.map_or_else(|| self.presumed_local.contains(&ip), |owner| owner.pod.is_local);
            if !(self.local.remove(&ip) | is_local) {
                continue;
            }
            self.local.extend(is_local.then_some(ip));
            subjects.insert(ip);
            if new.is_some() {
                self.unseen.remove(&ip);
            }
            self.stale.extend(old.iter().chain(new).map(|owner| owner.name.namespace().into()));
            for direction in Direction::ALL {
                self.isolated.remove(&(direction, ip));
                if is_local && new.is_none() && !self.unseen.contains_key(&ip) {
                    self.isolated.insert((direction, ip), Isolation::total(direction, Reason::UnknownPod));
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
        let owners = self.local.iter().filter_map(|&ip| Some((ip, self.directory.owner(ip)?)));
        let pods = owners.filter(|(_, it)| it.name.namespace() == namespace).map(|(ip, it)| (ip, &it.pod.labels));
        let policies = self.policies.get(namespace).into_iter().flatten().map(|(_, held)| &held.policy);
        let had_pods = self.tenants.remove(namespace).is_some();
        self.tenants.extend(Tenant::new(pods, policies).map(|tenant| (namespace.into(), tenant)));
        had_pods || self.tenants.contains_key(namespace)
    }

    /// Gives a namespace's pods their chains, and returns their addresses.
    fn isolate(&mut self, namespace: &str) -> Vec<IpAddr> {
        let (mut addresses, is_terminating) = (Vec::new(), self.directory.is_terminating(namespace));
        let Some(tenant) = self.tenants.get(namespace) else { return addresses };
        for direction in Direction::ALL {
            for (ip, isolation) in tenant.isolation(direction, &self.set_tracker.admission.refused) {
                let inherited = is_terminating && self.inherited.contains(&(direction, ip));
                let isolation =
                    isolation.or_else(|| inherited.then(|| Isolation::total(direction, Reason::Terminating)));
                self.isolated.remove(&(direction, ip));
                self.isolated.extend(isolation.map(|isolation| ((direction, ip), isolation)));
                addresses.push(ip);
            }
        }
        addresses
    }

    /// Bars a pod from the DNS cache if its egress rules allow no endpoint of the cluster DNS. While the cluster DNS
    /// has no endpoints, bars only the pods whose rules allow nothing at all.
    fn bar_from_cache(&mut self, subjects: &BTreeSet<IpAddr>) {
        self.barred_from_cache.retain(|(ip, _)| !subjects.contains(ip));
        for (family, protocol) in Family::ALL.into_iter().flat_map(|it| [(it, Protocol::Udp), (it, Protocol::Tcp)]) {
            let (servers, mut known) = (self.cluster_dns.servers(family, protocol), HashMap::new());
            let reaches_a_server = |clause: &Clause| {
                let to = |&server| Connection { client: family.unspecified(), server, protocol };
                servers.is_empty()
                    || servers.iter().any(|it| clause.matches(Direction::Egress, to(it), &self.directory))
            };
            for &ip in subjects.iter().filter(|&&ip| family.has(ip) && !servers.iter().any(|it| it.ip() == ip)) {
                let isolation = self.isolated.get(&(Direction::Egress, ip));
                if isolation.is_some_and(|it| !it.chain.allows_any(family, &reaches_a_server, &mut known)) {
                    self.barred_from_cache.insert((ip, protocol));
                }
            }
        }
    }
}

/// What holds as of the last plan.
impl Planner {
    /// The chain of each pod that is isolated in a direction.
    pub(super) fn chains(&self) -> impl Iterator<Item = ((Direction, IpAddr), &Arc<Chain>)> {
        self.isolated.iter().map(|(&subject, isolation)| (subject, &isolation.chain))
    }

    /// The pods of one family in each of `sets`.
    pub(super) fn members(&self, family: Family, sets: &[&Arc<Set>]) -> Vec<BTreeSet<Member>> {
        let index = MemberIndex::new(sets, &self.directory.candidates(sets, &[family]));
        sets.iter().map(|set| index.members(set)).collect()
    }

    /// The pods that may not use the DNS cache. They may not reach the cluster DNS, and a failover must not change
    /// that.
    pub(super) fn barred_from_cache(&self) -> &BTreeSet<(IpAddr, Protocol)> {
        &self.barred_from_cache
    }

    /// The refusals among the policies that select a local pod.
    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.set_tracker.refusals()
    }

    pub fn owner(&self, ip: IpAddr) -> Option<&Name> {
        self.directory.owner(ip).map(|owner| &owner.name)
    }

    pub fn has_large_policies(&self, ip: IpAddr) -> bool {
        let large = &self.set_tracker.admission.large;
        !large.is_empty() && self.owner(ip).is_some_and(|pod| large.contains(pod.namespace()))
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.local.contains(&ip)
    }

    /// Whether the address is this node's, and the plan has what its pod needs to start.
    pub fn has_planned(&self, ip: IpAddr) -> bool {
        self.is_local(ip) && (self.owner(ip).is_some() || self.unseen.contains_key(&ip))
    }

    pub fn addresses_of(&self, pod: &Name) -> Vec<IpAddr> {
        self.directory.owners_in(pod.namespace()).filter(|(_, owner)| owner.name == *pod).map(|it| it.0).collect()
    }

    /// `None` if nothing on this node isolates that end.
    pub fn judge(&self, direction: Direction, connection: Connection) -> Option<Decision> {
        let subject = if direction == Direction::Ingress { connection.server.ip() } else { connection.client };
        let Isolation { chain, denial } = self.isolated.get(&(direction, subject))?;
        Some(match chain.decide(connection, &self.directory)? {
            Clause { verdict: Verdict::Allow, rule, .. } => {
                Decision { allowed: true, reason: rule.clone().map_or(Reason::Itself, Reason::Rule) }
            }
            _ => Decision { allowed: false, reason: denial.clone() },
        })
    }
}
