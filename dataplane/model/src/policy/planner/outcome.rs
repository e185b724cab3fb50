//! What holds as of the last plan.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::Planner;
use crate::directory::{Identity, LeaseHolder};
use crate::policy::member_index::MemberIndex;
use crate::policy::{
    Action, Clause, ClusterPeer, Connection, Decision, Direction, Gate, Member, Mode, Path, Peers, PolicyChain,
    PolicyVerdict, Ports, Reason, Set, Tier,
};
use crate::services::Name;
use crate::{Family, Protocol, Refusal};

/// A cluster policy or an audited NetworkPolicy that selects pods of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicySummary {
    pub name: Name,
    pub tier: Tier,
    pub priority: Option<i64>,
    pub mode: Mode,
    pub pods: usize,
}

impl Planner {
    /// The chain of each pod at each gate where it has one.
    pub(in crate::policy) fn chains(&self) -> impl Iterator<Item = ((Gate, IpAddr), &Arc<PolicyChain>)> {
        self.gates.iter().filter(|(_, it)| it.has_effect).map(|(&subject, it)| (subject, &it.chain))
    }

    /// It changes whenever a local pod's chains or its rights to DNS may have.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The addresses that may have changed since `revision`, or `None` if any may have.
    pub fn replanned_since(&self, revision: u64) -> Option<&BTreeSet<IpAddr>> {
        static NONE: BTreeSet<IpAddr> = BTreeSet::new();
        match self.revision.checked_sub(revision)? {
            0 => Some(&NONE),
            1 => Some(&self.replanned),
            _ => None,
        }
    }

    /// Each pod with each path on which the table can deny it something.
    pub fn subjects(&self) -> impl Iterator<Item = (Path, IpAddr)> {
        let gate_chain = self.chains().filter(|((gate, _), _)| gate.mode == Mode::Enforce);
        gate_chain.map(|((gate, ip), _)| (gate.path, ip)).chain(self.denied_cache().map(|(ip, _)| (Path::ToNode, ip)))
    }

    /// Whether [`subjects`](Self::subjects) has this one.
    pub fn has_subject(&self, path: Path, ip: IpAddr) -> bool {
        let is_denied_cache = |&protocol: &Protocol| self.denied_cache.contains(&(ip, protocol));
        self.gates.get(&(Gate { path, mode: Mode::Enforce }, ip)).is_some_and(|it| it.has_effect)
            || path == Path::ToNode && [Protocol::Udp, Protocol::Tcp].iter().any(is_denied_cache)
    }

    /// The pod that this agent or an earlier one has last known to hold the address.
    pub fn last_holder(&self, ip: IpAddr) -> Option<LeaseHolder> {
        self.owners.last_holder(ip)
    }

    /// The pods that hold leases.
    pub fn identities(&self) -> BTreeMap<IpAddr, Identity> {
        self.owners.identities()
    }

    /// The pods that an enforced NetworkPolicy isolates.
    pub fn isolated(&self) -> impl Iterator<Item = (Direction, IpAddr)> {
        self.isolated.keys().filter(|it| it.0 == Mode::Enforce).map(|&(_, direction, ip)| (direction, ip))
    }

    /// The pods of one family in each of `sets`.
    pub(in crate::policy) fn members(&self, family: Family, sets: &[&Arc<Set>]) -> Vec<BTreeSet<Member>> {
        let index = MemberIndex::new(sets, &self.owners.candidates(sets, &[family]));
        sets.iter().map(|set| index.members(set)).collect()
    }

    /// The refusals among the NetworkPolicies that select a local pod.
    pub fn refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.set_tracker.refusals()
    }

    pub fn cluster_refusals(&self) -> impl ExactSizeIterator<Item = Refusal> {
        self.cluster.refusals()
    }

    /// The audited policies of both kinds that select a local pod.
    pub(in crate::policy) fn audited(&self) -> impl Iterator<Item = &Name> {
        let of_tenants =
            self.tenants.values().flat_map(|it| &it.candidates).map(|it| (&it.policy.name, it.policy.mode));
        let all = self.cluster.selecting().map(|(name, policy, _)| (name, policy.mode)).chain(of_tenants);
        all.filter_map(|(name, mode)| (mode == Mode::Audit).then_some(name))
    }

    /// In the order of evaluation.
    pub fn summaries(&self) -> Vec<PolicySummary> {
        let cluster = self.cluster.selecting().map(|(name, it, addresses)| PolicySummary {
            name: name.clone(),
            tier: it.tier,
            priority: Some(it.priority),
            mode: it.mode,
            pods: count_pods(addresses.iter().copied()),
        });
        let tenants = self.tenants.values().flat_map(|tenant| tenant.candidates.iter().map(move |it| (tenant, it)));
        let audited = tenants.filter(|(_, it)| it.policy.mode == Mode::Audit).map(|(tenant, it)| PolicySummary {
            name: it.policy.name.clone(),
            tier: Tier::NetworkPolicy,
            priority: None,
            mode: Mode::Audit,
            pods: count_pods(tenant.selected(it)),
        });
        let mut all: Vec<_> = cluster.chain(audited).collect();
        all.sort_by_key(|it| it.tier);
        all
    }

    /// Each local pod with each direction in which an enforced cluster policy can deny it something.
    pub fn under_cluster_denials(&self) -> BTreeSet<(Name, Direction)> {
        let mut all = BTreeSet::new();
        for (_, policy, addresses) in self.cluster.selecting().filter(|(_, policy, _)| policy.mode == Mode::Enforce) {
            for direction in Direction::ALL {
                if policy.rules[direction as usize].iter().any(|rule| rule.action == Action::Deny) {
                    all.extend(addresses.iter().filter_map(|&ip| Some((self.owner(ip)?.clone(), direction))));
                }
            }
        }
        all
    }

    pub fn owner(&self, ip: IpAddr) -> Option<&Name> {
        self.owners.owner(ip).map(|owner| &owner.name)
    }

    /// Whether a cluster policy has Nodes among its peers.
    pub fn names_nodes(&self) -> bool {
        let rules = self.cluster.as_written().flat_map(|policy| policy.rules.iter().flatten());
        rules.flat_map(|rule| &rule.peers).flatten().any(|peer| matches!(peer, ClusterPeer::Nodes(_)))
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
        self.is_local(ip) && !self.lacks_labels(ip)
    }

    /// What becomes of a connection that opens at `now`, or `None` if no policy has a say at this gate.
    pub fn judge(&self, gate: Gate, connection: Connection, now: Instant) -> Option<Decision> {
        let is_denied = gate == Gate { path: Path::ToNode, mode: Mode::Enforce } && self.is_denied_cache(connection);
        self.decide(if is_denied { Direction::Egress.into() } else { gate }, connection, now, |_| true)
    }

    /// As [`judge`](Self::judge), for a protocol without ports, such as ICMP.
    pub fn judge_portless(&self, gate: Gate, client: IpAddr, server: IpAddr, now: Instant) -> Option<Decision> {
        let connection = Connection { client, server: (server, 0).into(), protocol: Protocol::Tcp };
        self.decide(gate, connection, now, |clause| clause.ports == Ports::Any)
    }

    fn decide(
        &self,
        gate: Gate,
        connection: Connection,
        now: Instant,
        applies: fn(&Clause) -> bool,
    ) -> Option<Decision> {
        let direction = gate.path.direction();
        let Connection { client, server, .. } = connection;
        let subject = if direction == Direction::Ingress { server.ip() } else { client };
        let learnt = |clause: &Clause| {
            let Peers::Learnt { names, .. } = &clause.peers else { return None };
            let learnt = self.learnt.lock();
            let (name, expires) = learnt.latest(client, server.ip(), names.patterns()?)?;
            (expires > now).then(|| (name.clone(), expires))
        };
        let matches = |clause: &Clause| {
            applies(clause)
                && clause.matches(direction, connection, &self.owners)
                && (!matches!(clause.peers, Peers::Learnt { .. }) || learnt(clause).is_some())
        };
        let walk = self.gates.get(&(gate, subject))?.chain.walk(Family::of(subject), &matches, &mut HashMap::new());
        let clause = walk.decided?;
        let reason = match (clause.rule.clone(), &clause.peers, learnt(clause)) {
            (Some(rule), _, Some((name, expires))) => Reason::Learnt { rule, name, expires },
            (Some(rule), Peers::UnknownPod { .. }, _) => Reason::UnknownPeer(rule),
            (Some(rule), ..) => Reason::Rule(rule),
            (None, Peers::Itself, _) => Reason::Itself,
            (None, ..) if matches!(clause.verdict, PolicyVerdict::Allow) => Reason::NoDenial,
            (None, ..) if self.is_disputed(direction, subject) => Reason::Disputed,
            (None, ..) => self
                .isolation(gate, subject)
                .filter(|_| !self.lacks_labels(subject))
                .map_or(Reason::UnknownPod, |it| it.denial.clone()),
        };
        Some(Decision { allowed: walk.allows(), reason, passed_by: walk.passed_by.cloned() })
    }
}

/// A pod has at most one address of each family.
fn count_pods(addresses: impl Iterator<Item = IpAddr>) -> usize {
    let mut counts = [0; 2];
    for ip in addresses {
        counts[Family::of(ip) as usize] += 1;
    }
    counts[0].max(counts[1])
}
