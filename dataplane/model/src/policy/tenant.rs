//! One namespace's pods on this node, and the policies that select them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::compile::Compiled;
use super::member_index::LabelIndex;
use super::{Chain, Direction, Labels, Reason};
use crate::services::Name;

/// The most policies that a [`Reason`] lists.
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
    /// The policy's number of nftables rules: its clauses, and one jump for each workload that it selects.
    pub fn rules(&self) -> usize {
        let clauses = self.policy.chains.iter().flatten().map(|chain| chain.all_clauses().len());
        clauses.filter(|&count| count > 0).map(|count| count + self.selects.len() as usize).sum()
    }
}

/// What holds for one pod in one direction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Isolation {
    pub chain: Arc<Chain>,
    /// Why the chain denies what it does.
    pub denial: Reason,
}

impl Isolation {
    pub fn total(direction: Direction, denial: Reason) -> Self {
        Self { chain: Chain::isolating(direction, Vec::new()), denial }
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
        pods.for_each(|(ip, labels)| workloads.entry(labels).or_default().push(ip));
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
    pub fn isolation(
        &self,
        direction: Direction,
        refused: &BTreeMap<Name, String>,
    ) -> impl Iterator<Item = (IpAddr, Option<Isolation>)> {
        let isolating = self.candidates.iter().filter_map(|it| {
            let Compiled { name, chains, .. } = &*it.policy;
            Some((&it.selects, name, chains[direction as usize].as_ref()?, refused.contains_key(name)))
        });
        let isolating: Vec<_> = isolating.collect();
        (0..).zip(&self.workloads).flat_map(move |(position, addresses)| {
            let selecting = || isolating.iter().filter(|(selects, ..)| selects.contains(position));
            let names = |refused| {
                let mut names: Vec<_> =
                    selecting().filter(|it| it.3 == refused).map(|it| it.1.clone()).take(NAMED).collect();
                names.sort();
                names
            };
            let isolation = selecting().next().map(|_| {
                let allowing = selecting().filter(|(_, _, chain, refused)| !refused && !chain.all_clauses().is_empty());
                Isolation {
                    chain: Chain::isolating(direction, allowing.map(|it| it.2.clone()).collect()),
                    denial: Reason::NoRule { policies: names(false), refused: names(true) },
                }
            });
            addresses.iter().map(move |&ip| (ip, isolation.clone()))
        })
    }
}
