//! Puts a pod's three tiers together into one chain for each gate.

use std::net::IpAddr;

use super::{GateChain, Planner};
use crate::policy::cluster::GateTiers;
use crate::policy::owners::Owner;
use crate::policy::tenant::Isolation;
use crate::policy::{Clause, Direction, Gate, Mode, Path, PolicyChain, PolicyVerdict, Reason};
use crate::services::Name;

impl Planner {
    pub(super) fn set_gates(&mut self, ip: IpAddr) {
        for gate in Gate::all() {
            let is_unknown = self.lacks_labels(ip) || self.is_disputed(gate.path.direction(), ip);
            let gate_chain = if is_unknown { self.closed(gate) } else { self.compose(gate, ip) };
            self.gates.remove(&(gate, ip));
            if let Some(gate_chain) = gate_chain {
                self.gates.insert((gate, ip), gate_chain);
            }
        }
    }

    /// Whether we cannot tell which policies select the pod, since we have not seen it or its namespace.
    pub(super) fn lacks_labels(&self, ip: IpAddr) -> bool {
        match self.owners.owner(ip) {
            Some(owner) => self.is_local(ip) && owner.namespace_labels.is_none() && self.cluster.may_select(None),
            None => self
                .isolated
                .get(&(Mode::Enforce, Direction::Egress, ip))
                .is_some_and(|it| it.denial == Reason::UnknownPod),
        }
    }

    /// Whether several pods list the address, and different policies select them. Nothing tells whose rules apply.
    pub(super) fn is_disputed(&self, direction: Direction, ip: IpAddr) -> bool {
        let Some(owner) = self.owners.owner(ip).filter(|_| self.is_local(ip)) else { return false };
        owner.rivals.iter().any(|rival| self.judging(direction, rival).ne(self.judging(direction, owner)))
    }

    fn judging(&self, direction: Direction, owner: &Owner) -> impl Iterator<Item = &Name> {
        let of_namespace = self.policies.get(owner.name.namespace()).into_iter().flatten();
        let isolating = of_namespace.filter(move |(_, held)| {
            held.policy.mode == Mode::Enforce
                && held.policy.chains[direction as usize].is_some()
                && held.policy.pods.matches(&owner.pod.labels)
        });
        isolating.map(|(name, _)| name).chain(self.cluster.judging(direction, owner))
    }

    fn closed(&self, Gate { path, mode }: Gate) -> Option<GateChain> {
        (mode == Mode::Enforce && (path != Path::ToNode || self.cluster.may_judge_egress()))
            .then(|| GateChain { chain: PolicyChain::isolating(path.direction(), Vec::new()), has_effect: true })
    }

    /// The pod's NetworkPolicy tier, as a gate sees it.
    pub(super) fn isolation(&self, Gate { path, mode }: Gate, ip: IpAddr) -> Option<&Isolation> {
        [mode, Mode::Enforce].iter().find_map(|&mode| self.isolated.get(&(mode, path.direction(), ip)))
    }

    fn compose(&self, gate @ Gate { path, mode }: Gate, ip: IpAddr) -> Option<GateChain> {
        let none = GateTiers::default();
        let isolation = self.isolation(gate, ip);
        let tiers = self.cluster.tiers(ip).map_or(&none, |tiers| &tiers.gates[&gate]);
        // NetworkPolicy allows all traffic to the pod's own node, and that verdict is final too.
        let isolating = isolation.filter(|_| path != Path::ToNode);
        let middle = match (isolating, mode) {
            (_, Mode::Audit) if !tiers.is_audited && isolating.is_none_or(|it| it.audited.is_empty()) => return None,
            (None, _) => None,
            (Some(it), Mode::Enforce) => Some(it.chain.clone()),
            (Some(it), Mode::Audit) => {
                Some(it.chain.reporting(if it.audited.is_empty() { &tiers.passers } else { &it.audited }))
            }
        };
        let baseline = tiers.baseline.as_ref().filter(|_| isolation.is_none());
        let has_effect = tiers.has_effect || middle.is_some();
        if tiers.admin.is_none() && baseline.is_none() {
            return middle.map(|chain| GateChain { chain, has_effect });
        }
        let jumps = tiers.admin.iter().chain(&middle).chain(baseline).cloned().map(PolicyVerdict::Jump);
        let clauses = jumps.chain(middle.is_none().then_some(PolicyVerdict::Allow)).map(Clause::always);
        Some(GateChain { chain: PolicyChain::new(path.direction(), clauses.collect()), has_effect })
    }
}
