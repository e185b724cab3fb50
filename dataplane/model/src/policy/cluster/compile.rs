//! Turns a ClusterNetworkPolicy into clauses.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::{Action, ClusterPeer, ClusterPolicy, ClusterRule, Node};
use crate::policy::aliases::{Aliases, Needs};
use crate::policy::compile::{merge_peers, merge_ports, pair};
use crate::policy::{Clause, Content, Mode, Path, Peer, Peers, PolicyChain, PolicyVerdict, Ports, RuleRef, Set, Tier};
use crate::services::Name;
use crate::{Digest, PerFamily};

/// What `nodes` and `networks` stand for.
#[derive(Clone, Copy)]
pub(super) struct NodeContext<'a> {
    pub nodes: &'a BTreeMap<Box<str>, Node>,
    pub aliases: &'a PerFamily<Arc<Aliases>>,
}

#[derive(Debug)]
pub(super) struct Compiled {
    /// Stands for all that the tiers take from the policy.
    pub id: Digest,
    pub name: Name,
    pub tier: Tier,
    pub mode: Mode,
    /// For each [`Path`].
    chains: [Arc<PolicyChain>; 3],
    pub sets: HashSet<Arc<Set>>,
}

impl Compiled {
    pub fn new(name: &Name, policy: &ClusterPolicy, context: NodeContext) -> Arc<Self> {
        let &ClusterPolicy { tier, mode, .. } = policy;
        let chains = Path::ALL.map(|path| {
            let direction = path.direction();
            let numbered = policy.rules[direction as usize].iter().zip(1..);
            let clauses = numbered.flat_map(|(rule, number)| {
                let id = Digest::of(&(name, direction, rule));
                let source = RuleRef { id, tier, policy: name.clone(), number, name: rule.name.clone() };
                clauses(rule, &source, path, context)
            });
            PolicyChain::new(direction, clauses.collect())
        });
        let sets = chains.iter().flat_map(|chain| chain.all_clauses()).flat_map(Clause::sets).cloned().collect();
        let id = Digest::of(&(name, tier, mode, chains.each_ref().map(|chain| chain.id)));
        Arc::new(Self { id, name: name.clone(), tier, mode, chains, sets })
    }

    /// For a policy that is past a limit. It needs no set.
    pub fn failing_closed(name: &Name, policy: &ClusterPolicy, context: NodeContext) -> Arc<Self> {
        let close = |rule: &ClusterRule| ClusterRule::failing_closed(rule.name.clone(), rule.action);
        let rules = policy.rules.each_ref().map(|rules| rules.iter().map(close).collect());
        Self::new(name, &ClusterPolicy { rules, ..policy.clone() }, context)
    }

    pub fn clauses(&self, path: Path) -> &[Clause] {
        self.chains[path as usize].all_clauses()
    }
}

fn clauses(rule: &ClusterRule, source: &RuleRef, path: Path, context: NodeContext) -> Vec<Clause> {
    let verdict = match rule.action {
        Action::Deny => PolicyVerdict::Deny,
        Action::Pass if source.tier == Tier::Admin => PolicyVerdict::Return,
        // After the Baseline tier, everything is allowed.
        Action::Accept | Action::Pass => PolicyVerdict::Allow,
    };
    let peers = rule.peers.as_deref().map_or(vec![Peers::Any], |it| peers(it, rule.action, path, context));
    let ports = rule.ports.as_deref().map_or(vec![Ports::Any], |ports| merge_ports(ports, None));
    let mut clauses = pair(&peers, &ports, &verdict, source);
    clauses.retain(|clause| path != Path::ToNode || !clause.sets().any(|set| set.follows_pods()));
    clauses
}

fn peers(peers: &[ClusterPeer], action: Action, path: Path, context: NodeContext) -> Vec<Peers> {
    let mut plain = Vec::new();
    let mut names = Vec::new();
    let block = |range| Peer::Block { range, except: Vec::new() };
    for peer in peers {
        match peer {
            ClusterPeer::Pods(peer) => plain.push(Peer::Pods(peer.clone())),
            ClusterPeer::Network(range) => plain.push(block(*range)),
            ClusterPeer::Name(pattern) => names.push(pattern.clone()),
            ClusterPeer::Nodes(selector) => {
                for node in context.nodes.values().filter(|node| selector.matches(&node.labels)) {
                    // A pod reaches its node at any of the node's addresses, even those that no Node object lists.
                    if node.is_own && path == Path::ToNode && action == Action::Deny {
                        return vec![Peers::Any];
                    }
                    plain.extend(node.addresses.iter().map(|&ip| block(ip.into())));
                }
            }
        }
    }
    let needs = if action == Action::Deny { Needs::Either } else { Needs::Both };
    let with_aliases = |peers| match peers {
        Peers::In(set) => Peers::In(set.with_aliases(needs, context.aliases).unwrap_or(set)),
        other => other,
    };
    let learnt =
        (!names.is_empty()).then(|| Peers::Learnt { names: Set::new(Content::Names(names.into_iter().collect())) });
    merge_peers(&plain).into_iter().map(with_aliases).chain(learnt).collect()
}
