//! The Admin and Baseline tiers of the pods that one list of cluster policies selects.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::compile::Compiled;
use super::shortcuts::Shortcuts;
use crate::Family;
use crate::policy::chain::unfold;
use crate::policy::limits::{Account, Bill};
use crate::policy::{Chain, Clause, Gate, Mode, Peers, Ports, Set, Tier, Verdict};
use crate::services::Name;

#[derive(Debug, Default)]
pub(in crate::policy) struct GateTiers {
    pub admin: Option<Arc<Chain>>,
    pub baseline: Option<Arc<Chain>>,
    /// The audited Admin policies with a `Pass`. Only they can lead an allowed packet to an enforced denial.
    pub passers: Vec<Name>,
    /// An audited policy has a rule here.
    pub is_audited: bool,
    /// The kernel needs these tiers even for a pod that no NetworkPolicy isolates.
    pub has_effect: bool,
}

#[derive(Debug, Default)]
pub(in crate::policy) struct Tiers {
    pub gates: BTreeMap<Gate, GateTiers>,
    /// The sets of the rules with names.
    pub names: Vec<Arc<Set>>,
    /// An enforced policy has a rule with names.
    pub enforces_names: bool,
    pub(super) pod_sets: HashSet<Arc<Set>>,
    /// What its shortcuts cost.
    pub(super) bills: Vec<Bill>,
}

pub(super) struct Builder<'a> {
    pub family: Family,
    /// The addresses of this family that only pods can have.
    pub pod_ranges: Option<&'a Arc<Set>>,
    pub account: &'a mut Account,
    /// At most how many addresses of pods are in these sets together.
    pub size: &'a dyn Fn(&HashSet<&Arc<Set>>) -> usize,
}

impl Builder<'_> {
    /// `policies` are in the order in which they judge.
    pub fn build(&mut self, policies: &[&Compiled]) -> Tiers {
        let mut tiers = Tiers::default();
        for gate in Gate::all() {
            let judges = |it: &&Compiled| it.mode <= gate.mode && !it.clauses(gate.path).is_empty();
            let policies: Vec<_> = policies.iter().copied().filter(judges).collect();
            let audited = || policies.iter().filter(|it| it.mode == Mode::Audit);
            let passes = |it: &&&Compiled| it.clauses(gate.path).iter().any(|it| matches!(it.verdict, Verdict::Return));
            let passers: Vec<_> = audited().filter(passes).map(|it| it.name.clone()).collect();
            let [admin, baseline] = [Tier::Admin, Tier::Baseline].map(|tier| {
                let of_tier = policies.iter().filter(|it| it.tier == tier);
                let clauses: Vec<_> = of_tier.map(|it| self.clauses(it, gate, &passers)).collect();
                self.chain(gate, &clauses, &mut tiers.bills)
            });

            let mut has_effect = false;
            for clause in admin.iter().chain(&baseline).flat_map(|chain| unfold(chain.all_clauses())) {
                tiers.pod_sets.extend(clause.sets().filter(|set| set.follows_pods()).cloned());
                has_effect |= denies(clause);
                if let Peers::Learnt { names, .. } = &clause.peers {
                    (has_effect, tiers.enforces_names) = (true, tiers.enforces_names || gate.mode == Mode::Enforce);
                    tiers.names.push(names.clone());
                }
            }
            let is_audited = audited().next().is_some();
            tiers.gates.insert(gate, GateTiers { admin, baseline, passers, is_audited, has_effect });
        }
        tiers.names.sort_by_key(|set| set.id);
        tiers.names.dedup();
        tiers
    }

    fn clauses(&self, policy: &Compiled, gate: Gate, passers: &[Name]) -> Vec<Clause> {
        let mut clauses: Vec<_> =
            policy.clauses(gate.path).iter().filter(|it| it.concerns(self.family)).cloned().collect();
        if gate.mode == Mode::Audit {
            let blamed = if policy.mode == Mode::Audit { std::slice::from_ref(&policy.name) } else { passers };
            let report = Verdict::reporting(gate.path.direction(), blamed);
            for clause in &mut clauses {
                if matches!(clause.verdict, Verdict::Deny) {
                    clause.verdict = report.clone();
                }
                // What an audit notes on a connection must mean nothing to an enforcing gate.
                if let Peers::Learnt { mode, .. } = &mut clause.peers {
                    *mode = Mode::Audit;
                }
            }
        }
        clauses
    }

    fn chain(&mut self, gate: Gate, policies: &[Vec<Clause>], bills: &mut Vec<Bill>) -> Option<Arc<Chain>> {
        let (direction, all) = (gate.path.direction(), policies.concat());
        if all.is_empty() {
            return None;
        }
        let unknown = self.pod_ranges.map(|it| Peers::UnknownPod { known: Set::known_pods(), ranges: it.clone() });
        let first = unknown.and_then(|peers| match &for_unknown_pods(&all, &peers, gate.mode)[..] {
            [] => None,
            [only] => Some(only.clone()),
            denials => Some(Clause { peers, ..Clause::always(Verdict::Jump(Chain::new(direction, denials.into()))) }),
        });
        let mut shortcuts = Shortcuts { direction, family: self.family, account: self.account, bills, size: self.size };
        let clauses: Vec<_> = policies.iter().flat_map(|clauses| shortcuts.of_policy(clauses)).collect();
        Some(Chain::new(direction, first.into_iter().chain(shortcuts.of_tier(&clauses)).collect()))
    }
}

fn denies(clause: &Clause) -> bool {
    matches!(clause.verdict, Verdict::Deny | Verdict::Report(_))
}

/// A new pod on another node sends before we know its labels, so any selector might match it. These clauses deny it
/// what a `Deny` might deny, and what a `Pass` might keep from a later `Accept`.
fn for_unknown_pods(clauses: &[Clause], peers: &Peers, mode: Mode) -> Vec<Clause> {
    let last_accept = clauses.iter().rposition(|it| matches!(it.verdict, Verdict::Allow)).unwrap_or(0);
    let (mut denials, mut denied) = (Vec::new(), HashSet::new());
    for (position, clause) in clauses.iter().enumerate().filter(|(_, it)| it.sets().any(|set| set.follows_pods())) {
        let verdict = match clause.verdict {
            Verdict::Return if mode == Mode::Enforce && position < last_accept => Verdict::Deny,
            _ if denies(clause) => clause.verdict.clone(),
            _ => continue,
        };
        let ports = match &clause.ports {
            Ports::In(protocol, set) if set.follows_pods() => Ports::Range(*protocol, 0..=u16::MAX),
            ports => ports.clone(),
        };
        if !denied.contains(&Ports::Any) && denied.insert(ports.clone()) {
            denials.push(Clause { peers: peers.clone(), ports, verdict, rule: clause.rule.clone() });
        }
    }
    denials
}
