//! Keeps rulings for this node's pods, and the members of the groups that they name.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::directory::{Directory, Owner};
use super::{
    Action, Clause, ClusterDns, Connection, Direction, Group, Lease, Member, Namespace, Peer, Pod, Policy, Port,
    Reason, Ruling,
};
use crate::services::Name;
use crate::{Family, PerFamily, Protocol};

#[derive(Debug, Default)]
pub struct Changes {
    /// Whether any ruling changed, and with it perhaps the groups in use.
    pub rulings: bool,
    /// Members that came (`true`) or went, of groups that were in use before too.
    pub members: Vec<(Group, Member, bool)>,
}

#[derive(Debug)]
struct Held {
    policy: Policy,
    /// The API server no longer has it. It is in force until it is known that its namespace stays.
    deleted: bool,
}

#[derive(Debug, Default)]
pub struct Planner {
    pub cluster_dns: ClusterDns,
    directory: Directory,
    policies: HashMap<Box<str>, BTreeMap<Name, Held>>,
    inherited: HashSet<(Direction, IpAddr)>,
    local: BTreeSet<IpAddr>,
    rulings: BTreeMap<(Direction, IpAddr), Arc<Ruling>>,
    groups: HashMap<Group, BTreeSet<Member>>,
    barred_from_cache: BTreeSet<(IpAddr, Protocol)>,
    touched: HashSet<IpAddr>,
    /// The namespaces whose pods need their rulings again.
    stale: HashSet<Box<str>>,
}

impl Planner {
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        self.touched.extend(self.directory.set_pod(name, pod));
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        if self.directory.namespaces.get(name) == namespace.as_ref() {
            return;
        }
        // A list after a gap can show a namespace's successor, and not its end.
        if self.directory.namespaces.get(name).zip(namespace.as_ref()).is_some_and(|(old, new)| old.uid != new.uid) {
            self.drop_deleted(name, |_| true);
        }
        match namespace {
            Some(namespace) => drop(self.directory.namespaces.insert(name.into(), namespace)),
            None => drop(self.directory.namespaces.remove(name)),
        }
        // With no groups in use, as during the first list, no address can move.
        if !self.groups.is_empty() {
            let inside = |ip: &IpAddr| self.directory.owner(*ip).is_some_and(|owner| owner.name.namespace() == name);
            self.touched.extend(self.directory.addresses().into_iter().filter(inside));
        }
        self.stale.insert(name.into());
    }

    pub fn set_leases(&mut self, leases: HashMap<IpAddr, Lease>) {
        let old = std::mem::replace(&mut self.directory.leases, leases);
        let new = &self.directory.leases;
        self.touched.extend(old.keys().chain(new.keys()).filter(|ip| old.get(ip) != new.get(ip)));
    }

    pub fn set_policy(&mut self, name: Name, policy: Policy) {
        self.stale.insert(name.namespace().into());
        self.policies.entry(name.namespace().into()).or_default().insert(name, Held { policy, deleted: false });
    }

    /// A deleted namespace loses its policies before its pods, so this only marks the policy.
    /// Says whether it isolates a pod here. [`settle_policy`](Self::settle_policy) must follow.
    pub fn delete_policy(&mut self, name: &Name) -> bool {
        let Some(held) = self.policies.get_mut(name.namespace()).and_then(|all| all.get_mut(name)) else {
            return false;
        };
        held.deleted = true;
        let selects =
            |owner: Owner| owner.name.namespace() == name.namespace() && held.policy.pods.matches(&owner.pod.labels);
        self.local.iter().filter_map(|&ip| self.directory.owner(ip)).any(selects)
    }

    /// Drops a deleted policy, unless its namespace is `terminating`. Then it goes with the namespace.
    pub fn settle_policy(&mut self, name: &Name, terminating: bool) {
        let namespace = name.namespace();
        if terminating {
            self.directory.namespaces.get_mut(namespace).into_iter().for_each(|it| it.terminating = true);
        }
        if !self.directory.is_terminating(namespace) {
            self.drop_deleted(namespace, |other| other == name);
        }
    }

    /// Call when a namespace is gone, which it is only after its pods.
    pub fn forget_namespace(&mut self, name: &str) {
        self.set_namespace(name, None);
        self.drop_deleted(name, |_| true);
    }

    fn drop_deleted(&mut self, namespace: &str, which: impl Fn(&Name) -> bool) {
        let Some(all) = self.policies.get_mut(namespace) else { return };
        all.retain(|name, held| !(held.deleted && which(name)));
        if all.is_empty() {
            self.policies.remove(namespace);
        }
        self.stale.insert(namespace.into());
    }

    /// What an earlier run had isolated. Call before the first plan.
    pub fn inherit(&mut self, isolated: impl IntoIterator<Item = (Direction, IpAddr)>) {
        let doomed = |(_, ip): &(_, IpAddr)| {
            self.directory.owner(*ip).is_some_and(|it| self.directory.is_terminating(it.name.namespace()))
        };
        self.inherited = isolated.into_iter().filter(doomed).collect();
    }

    pub fn plan(&mut self) -> Changes {
        let (touched, stale) = (std::mem::take(&mut self.touched), std::mem::take(&mut self.stale));
        let mut changes = Changes::default();
        let mut subjects = BTreeSet::new();
        for &ip in &touched {
            let owner = self.directory.owner(ip);
            for (group, members) in &mut self.groups {
                let old: Vec<_> = members.range((ip, 0)..=(ip, u16::MAX)).map(|member| member.1).collect();
                let new: BTreeSet<_> = owner.into_iter().flat_map(|owner| owner.ports_in(group)).collect();
                for port in old.into_iter().filter(|port| !new.contains(port)) {
                    members.remove(&(ip, port));
                    changes.members.push((group.clone(), (ip, port), false));
                }
                changes.members.extend(
                    new.into_iter()
                        .filter(|&port| members.insert((ip, port)))
                        .map(|port| (group.clone(), (ip, port), true)),
                );
            }
            let is_local = self.directory.leases.contains_key(&ip) || owner.is_some_and(|owner| owner.pod.is_local);
            if self.local.remove(&ip) | is_local {
                subjects.insert(ip);
            }
            self.local.extend(is_local.then_some(ip));
        }
        let is_stale =
            |ip: &&IpAddr| self.directory.owner(**ip).is_some_and(|owner| stale.contains(owner.name.namespace()));
        subjects.extend(self.local.iter().filter(is_stale));

        for key in subjects.into_iter().flat_map(|ip| Direction::ALL.map(|direction| (direction, ip))) {
            let ruling = self.local.contains(&key.1).then(|| self.rule(key)).flatten();
            if ruling.as_ref() != self.rulings.get(&key).map(|it| &**it) {
                changes.rulings = true;
                self.rulings.remove(&key);
                self.rulings.extend(ruling.map(|ruling| (key, Arc::new(ruling))));
            }
        }
        if changes.rulings {
            self.regroup();
            changes.members.retain(|(group, ..)| self.groups.contains_key(group));
        }
        let moves_dns = changes.members.iter().any(|(_, (ip, _), _)| self.cluster_dns.has_server(*ip));
        if std::mem::take(&mut self.cluster_dns.changed) || changes.rulings || moves_dns {
            self.barred_from_cache = [Protocol::Udp, Protocol::Tcp].into_iter().flat_map(|it| self.bar(it)).collect();
        }
        changes
    }

    /// The pods that may ask no server of the cluster DNS. While it has none, those that may reach nothing at all.
    fn bar(&self, protocol: Protocol) -> impl Iterator<Item = (IpAddr, Protocol)> {
        let servers = PerFamily::from_fn(|family| self.cluster_dns.servers(family, protocol));
        let allows = |clause: &Clause| clause.action == Action::Allow;
        let may_ask = move |client, ruling: &Ruling| match &servers[Family::of(client)][..] {
            [] => ruling.0.iter().any(allows),
            servers => servers.iter().any(|&server| {
                self.judge(Direction::Egress, Connection { client, server, protocol }).is_none_or(allows)
            }),
        };
        let isolated = self.rulings.iter().filter(|((direction, _), _)| *direction == Direction::Egress);
        isolated.filter(move |((_, ip), ruling)| !may_ask(*ip, ruling)).map(move |((_, ip), _)| (*ip, protocol))
    }

    fn rule(&self, (direction, ip): (Direction, IpAddr)) -> Option<Ruling> {
        let Some(Owner { name, pod, .. }) = self.directory.owner(ip) else {
            return Some(Ruling(vec![Clause::deny_all(Reason::UnknownPod)]));
        };
        let policies = self
            .policies
            .get(name.namespace())
            .into_iter()
            .flatten()
            .filter(|(_, held)| held.policy.pods.matches(&pod.labels));
        let (mut clauses, mut isolating) = (Vec::new(), Vec::new());
        for (policy, rules) in
            policies.filter_map(|(name, held)| Some((name, held.policy.rules[direction as usize].as_ref()?)))
        {
            isolating.push(policy.clone());
            clauses.extend(rules.iter().zip(1..).map(|(rule, number)| Clause {
                peers: rule.peers.clone(),
                ports: rule.ports.clone(),
                action: Action::Allow,
                reason: Reason::Rule { policy: policy.clone(), number },
            }));
        }
        let inherited = self.inherited.contains(&(direction, ip)) && self.directory.is_terminating(name.namespace());
        let reason =
            if isolating.is_empty() { inherited.then_some(Reason::Terminating)? } else { Reason::NoRuleOf(isolating) };
        clauses.push(Clause::deny_all(reason));
        Some(Ruling(clauses))
    }

    fn regroup(&mut self) {
        let wanted: HashSet<_> = self.rulings.values().flat_map(|ruling| &ruling.0).flat_map(Clause::groups).collect();
        self.groups.retain(|group, _| wanted.contains(group));
        let new: Vec<_> = wanted.into_iter().filter(|group| !self.groups.contains_key(group)).collect();
        let addresses = if new.is_empty() { BTreeSet::new() } else { self.directory.addresses() };
        let owners: Vec<_> = addresses.into_iter().filter_map(|ip| Some((ip, self.directory.owner(ip)?))).collect();
        for group in new {
            let members =
                owners.iter().flat_map(|&(ip, owner)| owner.ports_in(&group).map(move |port| (ip, port))).collect();
            self.groups.insert(group, members);
        }
    }

    pub fn rulings(&self) -> &BTreeMap<(Direction, IpAddr), Arc<Ruling>> {
        &self.rulings
    }

    pub fn groups(&self) -> &HashMap<Group, BTreeSet<Member>> {
        &self.groups
    }

    /// The node's DNS cache must not answer what the cluster DNS could not, or a failover would change the outcome.
    pub fn barred_from_cache(&self) -> &BTreeSet<(IpAddr, Protocol)> {
        &self.barred_from_cache
    }

    pub fn owner(&self, ip: IpAddr) -> Option<&Name> {
        self.directory.owner(ip).map(|owner| owner.name)
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.local.contains(&ip)
    }

    /// The addresses of this node's pods that the API server has shown.
    pub fn local_pods(&self) -> impl Iterator<Item = IpAddr> {
        self.local.iter().copied().filter(|&ip| self.owner(ip).is_some())
    }

    pub fn addresses_of(&self, pod: &Name) -> Vec<IpAddr> {
        self.directory.addresses().into_iter().filter(|&ip| self.owner(ip) == Some(pod)).collect()
    }

    /// The clause that decides, as it does in the kernel, or `None` if nothing on this node isolates that end.
    pub fn judge(&self, direction: Direction, Connection { client, server, protocol }: Connection) -> Option<&Clause> {
        let (subject, peer) =
            if direction == Direction::Ingress { (server.ip(), client) } else { (client, server.ip()) };
        let holds = |group, member| self.groups.get(&group).is_some_and(|members| members.contains(&member));
        let is_peer = |it: &Peer| match it {
            Peer::Ranges(ranges) => ranges.iter().any(|range| range.contains(&peer)),
            pods => holds(Group::Peers(pods.clone()), (peer, 0)),
        };
        let is_port = |it: &Port| match *it {
            Port::Range { protocol: own, first, last } => own == protocol && (first..=last).contains(&server.port()),
            Port::Named { protocol: own, .. } => {
                own == protocol && holds(Group::Port(it.clone()), (server.ip(), server.port()))
            }
        };
        // A pod cannot shut itself out, even through a Service.
        self.rulings.get(&(direction, subject)).filter(|_| subject != peer)?.0.iter().find(|clause| {
            clause.peers.as_ref().is_none_or(|peers| peers.iter().any(is_peer))
                && clause.ports.as_ref().is_none_or(|ports| ports.iter().any(is_port))
        })
    }
}
