//! One namespace's pods on this node, and the policies that select them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::compile::Compiled;
use super::label_index::LabelIndex;
use super::limits::PolicyDemand;
use super::{Direction, Mode, PolicyChain, Reason};
use crate::directory::Labels;
use crate::services::Name;

/// The most policies that a [`Reason`] lists, and the most that count one packet in an audit.
const NAMED: usize = 20;

/// By namespace.
pub(super) type Tenants = BTreeMap<Box<str>, Tenant>;

/// A policy that selects a pod here.
#[derive(Debug)]
pub(super) struct Candidate {
    pub policy: Arc<Compiled>,
    /// Positions in [`Tenant::workloads`].
    selects: RoaringBitmap,
}

impl Candidate {
    /// Its nftables rules are its clauses, and one jump for each workload that it selects.
    fn demand(&self) -> PolicyDemand<'_> {
        let Compiled { name, mode, chains, sets, .. } = &*self.policy;
        let clauses = chains.iter().flatten().map(|chain| chain.all_clauses().len());
        let rules = clauses.filter(|&count| count > 0).map(|count| count + self.selects.len() as usize).sum();
        PolicyDemand { name, mode: *mode, rules, sets }
    }
}

/// What holds for one pod in one direction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Isolation {
    pub chain: Arc<PolicyChain>,
    /// Why the chain denies what it does.
    pub denial: Reason,
    /// The audited policies among those that isolate.
    pub audited: Vec<Name>,
}

impl Isolation {
    pub fn total(direction: Direction, denial: Reason) -> Self {
        Self { chain: PolicyChain::isolating(direction, Vec::new()), denial, audited: Vec::new() }
    }
}

#[derive(Debug)]
pub(super) struct Tenant {
    /// The pods' addresses, grouped by labels, since pods with equal labels have the same policies.
    workloads: Vec<Vec<IpAddr>>,
    /// Oldest first.
    pub candidates: Vec<Candidate>,
}

impl Tenant {
    pub fn new<'a>(
        pods: impl Iterator<Item = (IpAddr, &'a Labels)>,
        policies: impl Iterator<Item = &'a Arc<Compiled>> + Clone,
    ) -> Option<Self> {
        let mut workloads = BTreeMap::<_, Vec<_>>::new();
        for (ip, labels) in pods {
            workloads.entry(labels).or_default().push(ip);
        }
        if workloads.is_empty() {
            return None;
        }
        let index = LabelIndex::new(policies.clone().map(|it| &it.pods), workloads.keys().copied().map(Some));
        let candidates = policies.map(|it| Candidate { policy: it.clone(), selects: index.select(&it.pods) });
        let mut candidates: Vec<_> = candidates.filter(|it| !it.selects.is_empty()).collect();
        candidates.sort_by(|a, b| (a.policy.created, &a.policy.name).cmp(&(b.policy.created, &b.policy.name)));
        Some(Self { workloads: workloads.into_values().collect(), candidates })
    }

    /// Yields the isolation of each address. A `refused` policy still isolates, and allows nothing.
    ///
    /// For [`Mode::Audit`] it is the isolation under all policies, and `None` where no audited one has a part in it.
    pub fn isolation(
        &self,
        direction: Direction,
        mode: Mode,
        refused: &BTreeMap<Name, String>,
    ) -> impl Iterator<Item = (IpAddr, Option<Isolation>)> {
        let isolating = self.candidates.iter().filter_map(|Candidate { policy, selects }| {
            let chain = policy.chains[direction as usize].as_ref()?;
            let is_refused = refused.contains_key(&policy.name);
            let counts = policy.mode == Mode::Enforce || mode == Mode::Audit && !is_refused;
            counts.then_some(IsolatingPolicy { selects, policy, chain, is_refused })
        });
        let isolating: Vec<_> = isolating.collect();
        (0..).zip(&self.workloads).flat_map(move |(position, addresses)| {
            let selecting = || isolating.iter().filter(|it| it.selects.contains(position));
            let isolation = selecting().any(|it| it.policy.mode == mode).then(|| {
                let admitted = || selecting().filter(|it| !it.is_refused);
                let allowing = admitted().filter(|it| !it.chain.all_clauses().is_empty());
                let mut policies = first_names(admitted());
                let mut refused = first_names(selecting().filter(|it| it.is_refused));
                policies.sort();
                refused.sort();
                Isolation {
                    chain: PolicyChain::isolating(direction, allowing.map(|it| it.chain.clone()).collect()),
                    denial: Reason::NoRule { policies, refused },
                    audited: first_names(selecting().filter(|it| it.policy.mode == Mode::Audit)),
                }
            });
            addresses.iter().map(move |&ip| (ip, isolation.clone()))
        })
    }

    pub fn demands(&self) -> Vec<PolicyDemand<'_>> {
        self.candidates.iter().map(Candidate::demand).collect()
    }

    /// The addresses of the pods that `candidate` selects.
    pub fn selected(&self, candidate: &Candidate) -> impl Iterator<Item = IpAddr> {
        candidate.selects.iter().flat_map(|position| &self.workloads[position as usize]).copied()
    }
}

/// A candidate that isolates its pods in one direction.
struct IsolatingPolicy<'a> {
    selects: &'a RoaringBitmap,
    policy: &'a Compiled,
    chain: &'a Arc<PolicyChain>,
    is_refused: bool,
}

fn first_names<'a>(policies: impl Iterator<Item = &'a IsolatingPolicy<'a>>) -> Vec<Name> {
    policies.map(|it| it.policy.name.clone()).take(NAMED).collect()
}
