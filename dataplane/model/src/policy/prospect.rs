//! What a change that has not been applied yet may mean for the pods that this node must know.

use std::collections::BTreeSet;

use super::{Action, ClusterPeer, ClusterPolicy, Direction, Peer, PodPeer, Policy, Port};
use crate::directory::{Labels, Selector};
use crate::services::Name;

/// Past this many, a policy's peers count as their namespace, or as all pods.
const MOST_PEERS: usize = 64;

#[derive(Clone, Debug)]
pub enum Prospect {
    /// `None` if it is deleted.
    Policy {
        namespace: Box<str>,
        reach: Option<Reach>,
    },
    ClusterPolicy {
        name: Name,
        policy: Option<ClusterPolicy>,
    },
    /// `None` if it is gone.
    Namespace {
        namespace: Box<str>,
        labels: Option<Labels>,
    },
    LocalPod {
        name: Name,
        labels: Option<Labels>,
    },
}

impl Prospect {
    pub fn of_policy(name: &Name, policy: Option<&Policy>) -> Self {
        Self::Policy { namespace: name.namespace().into(), reach: policy.map(|it| Reach::of(name, it)) }
    }

    /// `None` if it concerns all.
    pub(super) fn namespace(&self) -> Option<&str> {
        match self {
            Self::Policy { namespace, .. } | Self::Namespace { namespace, .. } => Some(namespace),
            Self::LocalPod { name, .. } => Some(name.namespace()),
            Self::ClusterPolicy { .. } => None,
        }
    }
}

/// The pods that a NetworkPolicy selects, and those that its rules can match.
#[derive(Clone, Debug)]
pub struct Reach {
    pub(super) subject: Selector,
    pub(super) peers: BTreeSet<PodPeer>,
}

impl Reach {
    pub(super) fn of(name: &Name, policy: &Policy) -> Self {
        let mut peers = BTreeSet::new();
        for direction in Direction::ALL {
            for rule in policy.rules[direction as usize].iter().flatten() {
                let pods = |peer: &Peer| if let Peer::Pods(pods) = peer { Some(pods.clone()) } else { None };
                let of_rule = rule.peers.as_ref().map(|all| all.iter().map(pods).collect());
                peers.extend(matched_pods(direction, of_rule, rule.ports.as_deref()));
            }
        }
        if peers.len() > MOST_PEERS {
            let is_own_namespace = peers.iter().all(|peer| matches!(peer, PodPeer::Neighbours { .. }));
            let own = PodPeer::Neighbours { namespace: name.namespace().into(), pods: Selector::default() };
            peers = [if is_own_namespace { own } else { everyone() }].into();
        }
        Self { subject: policy.pods.clone(), peers }
    }
}

pub(super) fn cluster_peers(policy: &ClusterPolicy) -> Vec<PodPeer> {
    let mut peers = Vec::new();
    for direction in Direction::ALL {
        for rule in &policy.rules[direction as usize] {
            let pods = |peer: &ClusterPeer| if let ClusterPeer::Pods(pods) = peer { Some(pods.clone()) } else { None };
            let of_rule = rule.peers.as_ref().map(|all| all.iter().map(pods).collect());
            let matched = matched_pods(direction, of_rule, rule.ports.as_deref());
            // Such a rule also applies to every pod that the node has not seen, so the node must see all.
            if rule.action != Action::Accept && (!matched.is_empty() || has_names(rule.ports.as_deref())) {
                return vec![everyone()];
            }
            peers.extend(matched);
        }
    }
    peers
}

/// `peers` has `None` for each peer that is no selector of pods.
fn matched_pods(direction: Direction, peers: Option<Vec<Option<PodPeer>>>, ports: Option<&[Port]>) -> Vec<PodPeer> {
    let has_only_pods = peers.as_ref().is_some_and(|all| all.iter().all(Option::is_some));
    // A port's name is looked up on the server, which may be any pod.
    if direction == Direction::Egress && !has_only_pods && has_names(ports) {
        return vec![everyone()];
    }
    peers.into_iter().flatten().flatten().collect()
}

fn has_names(ports: Option<&[Port]>) -> bool {
    ports.into_iter().flatten().any(|port| matches!(port, Port::Named { .. }))
}

fn everyone() -> PodPeer {
    PodPeer::Anywhere { namespaces: Selector::default(), pods: Selector::default() }
}
