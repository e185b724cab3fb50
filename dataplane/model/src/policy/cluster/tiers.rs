//! The Admin and Baseline tiers of the pods that one list of cluster policies selects.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::compile::Compiled;
use crate::Family;
use crate::policy::{Clause, Gate, Memo, Mode, Path, Peers, PolicyChain, PolicyVerdict, Ports, Set, Tier};
use crate::services::Name;

/// So few clauses are as quick to try as a [`Memo`] is, and as small to copy as to share.
const SHORT: usize = 5;

#[derive(Debug, Default)]
pub(in crate::policy) struct GateTiers {
    pub admin: Option<Arc<PolicyChain>>,
    pub baseline: Option<Arc<PolicyChain>>,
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
}

impl Tiers {
    /// `policies` are in the order of evaluation. Only pods can have the addresses in `pod_ranges`.
    pub(super) fn new(family: Family, policies: &[&Compiled], pod_ranges: Option<&Arc<Set>>) -> Self {
        let mut this = Self::default();
        for gate in Gate::all() {
            let judges = |it: &&Compiled| it.mode <= gate.mode && !it.clauses(gate.path).is_empty();
            let policies: Vec<_> = policies.iter().copied().filter(judges).collect();
            let audited = || policies.iter().filter(|it| it.mode == Mode::Audit);
            let passers = audited().filter(|it| it.clauses(gate.path).iter().any(passes)).map(|it| it.name.clone());
            let passers = Vec::from_iter(passers);
            let is_audited = audited().next().is_some();
            let mut has_effect = false;
            let [admin, baseline] = [Tier::Admin, Tier::Baseline].map(|tier| {
                let of_tier = policies.iter().filter(|it| it.tier == tier);
                let mut parts: Vec<_> = of_tier.map(|it| clauses(it, family, gate, &passers)).collect();
                if let Some(ranges) = pod_ranges {
                    parts.insert(0, for_unknown_pods(&parts.concat(), ranges, gate.mode));
                }
                for clause in parts.iter().flatten() {
                    this.pod_sets.extend(clause.sets().filter(|set| set.follows_pods()).cloned());
                    has_effect |= denies(clause) || gate.path == Path::Egress && has_names(clause);
                    this.names.extend(clause.sets().filter(|set| set.patterns().is_some()).cloned());
                    this.enforces_names |= gate.mode == Mode::Enforce && has_names(clause);
                }
                chain(tier, gate, parts)
            });
            this.gates.insert(gate, GateTiers { admin, baseline, passers, is_audited, has_effect });
        }
        this.names.sort_by_key(|set| set.id);
        this.names.dedup();
        this
    }
}

fn clauses(policy: &Compiled, family: Family, gate: Gate, passers: &[Name]) -> Vec<Clause> {
    let mut clauses: Vec<_> = policy.clauses(gate.path).iter().filter(|it| it.concerns(family)).cloned().collect();
    if gate.mode == Mode::Audit {
        let blamed = if policy.mode == Mode::Audit { std::slice::from_ref(&policy.name) } else { passers };
        let report = PolicyVerdict::reporting(gate.path.direction(), blamed);
        for clause in &mut clauses {
            if matches!(clause.verdict, PolicyVerdict::Deny) {
                clause.verdict = report.clone();
            }
        }
    }
    clauses
}

/// `parts` has the clauses of each policy.
fn chain(tier: Tier, Gate { path, mode }: Gate, parts: Vec<Vec<Clause>>) -> Option<Arc<PolicyChain>> {
    let direction = path.direction();
    let length = parts.iter().map(Vec::len).sum::<usize>();
    let of_policy = (length > SHORT).then_some(Memo { tier, mode, is_entry: false, has_passes: false });
    // A connection that no name lets in now may be let in a moment later.
    let has_passes = !parts.iter().flatten().any(has_names);
    let entry = of_policy.map(|memo| Memo { is_entry: true, has_passes, ..memo });
    let place = |clauses: Vec<Clause>| {
        if has_own_chain(&clauses) {
            vec![Clause::always(PolicyVerdict::Jump(PolicyChain::with_memo(direction, of_policy, clauses)))]
        } else {
            clauses
        }
    };
    (length > 0).then(|| PolicyChain::with_memo(direction, entry, parts.into_iter().flat_map(place).collect()))
}

/// Whether a policy gets a chain that all the tiers with that policy share. A `Pass` must return from the tier itself.
pub(super) fn has_own_chain(clauses: &[Clause]) -> bool {
    clauses.len() > SHORT && !clauses.iter().any(|clause| passes(clause) || has_names(clause))
}

fn passes(clause: &Clause) -> bool {
    matches!(clause.verdict, PolicyVerdict::Return)
}

fn has_names(clause: &Clause) -> bool {
    matches!(clause.peers, Peers::Learnt { .. })
}

fn denies(clause: &Clause) -> bool {
    matches!(clause.verdict, PolicyVerdict::Deny | PolicyVerdict::Report(_))
}

/// A new pod on another node sends before we know its labels, so any selector might match it. These clauses deny it
/// what a `Deny` might deny, and what a `Pass` might keep from a later `Accept`.
fn for_unknown_pods(clauses: &[Clause], pod_ranges: &Arc<Set>, mode: Mode) -> Vec<Clause> {
    let peers = Peers::UnknownPod { known: Set::known_pods(), ranges: pod_ranges.clone() };
    let last_accept = clauses.iter().rposition(|it| matches!(it.verdict, PolicyVerdict::Allow)).unwrap_or(0);
    let mut denials = Vec::new();
    let mut denied = HashSet::new();
    for (position, clause) in clauses.iter().enumerate().filter(|(_, it)| it.sets().any(|set| set.follows_pods())) {
        let verdict = match clause.verdict {
            PolicyVerdict::Return if mode == Mode::Enforce && position < last_accept => PolicyVerdict::Deny,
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
