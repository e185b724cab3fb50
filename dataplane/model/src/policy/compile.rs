//! Turns a NetworkPolicy into chains. However many peers and ports a rule has, it becomes a few clauses.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use rangemap::RangeInclusiveSet;

use super::aliases::{Aliases, Needs};
use super::set::merge_blocks;
use super::{
    Clause, Content, Direction, Mode, NetworkPolicyRule, Peer, Peers, Policy, PolicyChain, PolicyVerdict, Port, Ports,
    RuleRef, Set, Tier,
};
use crate::directory::Selector;
use crate::services::Name;
use crate::{Digest, Family, PerFamily};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Compiled {
    pub name: Name,
    pub created: i64,
    pub mode: Mode,
    pub pods: Selector,
    /// For each [`Direction`], if the policy isolates it.
    pub chains: [Option<Arc<PolicyChain>>; 2],
    /// Every set that the chains use.
    pub sets: HashSet<Arc<Set>>,
}

impl Compiled {
    pub fn new(name: Name, Policy { created, mode, pods, rules }: Policy) -> Self {
        let chains = Direction::ALL.map(|direction| {
            let numbered = rules[direction as usize].as_ref()?.iter().zip(1..);
            let clauses = numbered.flat_map(|(rule, number)| clauses(&name, direction, rule, number));
            Some(PolicyChain::of_policy(direction, clauses.collect()))
        });
        Self { sets: sets_of(&chains), name, created, mode, pods, chains }
    }

    /// This policy with each gateway treated as its Node.
    pub fn with_aliases(self: &Arc<Self>, aliases: &PerFamily<Arc<Aliases>>) -> Arc<Self> {
        let chains = self.chains.each_ref().map(|chain| {
            let chain = chain.as_ref()?;
            let needs = Needs::to_allow(chain.direction);
            let new = self.sets.iter().filter_map(|set| Some((set.id, set.with_aliases(needs, aliases)?)));
            Some(chain.replacing(&new.collect()))
        });
        if chains == self.chains {
            return self.clone();
        }
        Arc::new(Self { sets: sets_of(&chains), name: self.name.clone(), pods: self.pods.clone(), chains, ..**self })
    }
}

fn sets_of(chains: &[Option<Arc<PolicyChain>>; 2]) -> HashSet<Arc<Set>> {
    chains.iter().flatten().flat_map(|chain| chain.all_clauses()).flat_map(Clause::sets).cloned().collect()
}

fn clauses(policy: &Name, direction: Direction, rule: &NetworkPolicyRule, number: usize) -> Vec<Clause> {
    let id = Digest::of(&(policy, direction, rule));
    let source = RuleRef { id, tier: Tier::NetworkPolicy, policy: policy.clone(), number, name: None };
    // A named port is resolved on the server, which for an ingress rule is a pod in the policy's own namespace.
    let servers = (direction == Direction::Ingress).then(|| policy.namespace());
    let peers = rule.peers.as_deref().map_or(vec![Peers::Any], merge_peers);
    let ports = rule.ports.as_deref().map_or(vec![Ports::Any], |ports| merge_ports(ports, servers));
    pair(&peers, &ports, &PolicyVerdict::Allow, &source)
}

/// A clause for each kind of peer with each kind of port.
pub(super) fn pair(peers: &[Peers], ports: &[Ports], verdict: &PolicyVerdict, rule: &RuleRef) -> Vec<Clause> {
    let pairs = peers.iter().flat_map(|peers| ports.iter().map(|ports| (peers.clone(), ports.clone())));
    pairs.map(|(peers, ports)| Clause { peers, ports, verdict: verdict.clone(), rule: Some(rule.clone()) }).collect()
}

/// One set for all the selectors, and one for the blocks of each family.
pub(super) fn merge_peers(peers: &[Peer]) -> Vec<Peers> {
    let mut pods = BTreeSet::new();
    let mut blocks = Vec::new();
    for peer in peers {
        match peer {
            Peer::Pods(peer) => _ = pods.insert(peer),
            Peer::Block { range, except } => blocks.push((*range, &except[..])),
        }
    }
    let pods = (!pods.is_empty()).then(|| Content::Pods(pods.into_iter().cloned().collect()));
    let blocks = Family::ALL.into_iter().filter_map(|family| {
        let ranges = merge_blocks(family, &blocks);
        (!ranges.is_empty()).then_some(Content::Addresses(family, ranges))
    });
    pods.into_iter().chain(blocks).map(Set::new).map(Peers::In).collect()
}

/// For each protocol, one set for its numbers and one for its names.
pub(super) fn merge_ports(ports: &[Port], namespace: Option<&str>) -> Vec<Ports> {
    let mut numbers = BTreeMap::<_, RangeInclusiveSet<u16>>::new();
    let mut names = BTreeMap::<_, BTreeSet<_>>::new();
    for port in ports {
        match *port {
            Port::Range { protocol, first, last } if first <= last => {
                numbers.entry(protocol).or_default().insert(first..=last);
            }
            Port::Range { .. } => {}
            Port::Named { protocol, ref name } => _ = names.entry(protocol).or_default().insert(name.clone()),
        }
    }
    let numbers = numbers.into_iter().map(|(protocol, ranges)| match &Vec::from_iter(ranges)[..] {
        [only] => Ports::Range(protocol, only.clone()),
        ranges => Ports::In(protocol, Set::new(Content::Ports(ranges.into()))),
    });
    let names = names.into_iter().map(|(protocol, names)| {
        let names = names.into_iter().collect();
        let namespace = namespace.map(Into::into);
        Ports::In(protocol, Set::new(Content::NamedPorts { protocol, names, namespace }))
    });
    numbers.chain(names).collect()
}
