//! What becomes of a connection, and why.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::owners::Owners;
use super::{Clause, Direction, DomainName, Peers, PolicyChain, PolicyVerdict, Ports, RuleRef, Set, Tier};
use crate::services::Name;
use crate::{Digest, Family, Protocol};

/// After translation, and in the direction of the first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub client: IpAddr,
    pub server: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub allowed: bool,
    pub reason: Reason,
    /// The Admin rule that has left the decision to a later tier.
    pub passed_by: Option<RuleRef>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Rule(RuleRef),
    /// The pod has learnt the server's address for one of the rule's names.
    Learnt {
        rule: RuleRef,
        name: DomainName,
        expires: Instant,
    },
    /// The rule might match the peer, which is a pod that the API server has not shown.
    UnknownPeer(RuleRef),
    Itself,
    /// Cluster policies select the pod, and none decides.
    NoDenial,
    NoRule {
        policies: Vec<Name>,
        refused: Vec<Name>,
    },
    UnknownPod,
    /// Several pods list the address, and different policies select them.
    Disputed,
    /// The pod was isolated when the agent started, and its terminating namespace has already lost its policies.
    Terminating,
}

impl Reason {
    pub fn rule(&self) -> Option<&RuleRef> {
        if let Self::Rule(rule) | Self::Learnt { rule, .. } | Self::UnknownPeer(rule) = self {
            Some(rule)
        } else {
            None
        }
    }

    /// As its usual text, for a decision on a claimed NIC.
    pub fn on_nic(&self) -> String {
        const KIND: &str = "MultiNetworkPolicy";
        match self {
            Self::Rule(RuleRef { policy, number, .. }) => format!("rule {number} of {KIND} {policy}"),
            Self::NoRule { policies, refused } => no_rule(KIND, policies, refused),
            _ => self.to_string(),
        }
    }

    /// The policy whose rule decides, or those that isolate the pod.
    pub fn policies(&self) -> Vec<Name> {
        match self {
            Self::NoRule { policies, refused } => [&policies[..], refused].concat(),
            _ => self.rule().map(|rule| rule.policy.clone()).into_iter().collect(),
        }
    }
}

impl fmt::Display for RuleRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tier, policy, number, name, .. } = self;
        write!(f, "rule {number} ")?;
        if let Some(name) = name {
            write!(f, "({name:?}) ")?;
        }
        write!(f, "of {} {policy}", tier.kind())?;
        if *tier == Tier::NetworkPolicy { Ok(()) } else { write!(f, " in the {} tier", tier.name()) }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(f),
            Self::Learnt { rule, name, .. } => write!(f, "{rule}, for the name {name}"),
            Self::UnknownPeer(rule) => {
                write!(f, "{rule} may match the peer, for which the API server shows no pod, or several")
            }
            Self::NoDenial => f.write_str("no policy denies it"),
            Self::Itself => f.write_str("a pod always reaches itself"),
            Self::NoRule { policies, refused } => f.write_str(&no_rule("NetworkPolicy", policies, refused)),
            Self::UnknownPod => f.write_str("the API server has not shown the pod that has this address"),
            Self::Disputed => f.write_str("the API server shows this address for several pods, whose policies differ"),
            Self::Terminating => f.write_str("the pod's policies went with its namespace, and it stays isolated"),
        }
    }
}

fn no_rule(kind: &str, policies: &[Name], refused: &[Name]) -> String {
    let refused = refused.iter().map(|name| format!("{name} (refused: it is past a limit)"));
    let names: Vec<_> = policies.iter().map(Name::to_string).chain(refused).collect();
    format!("isolated by {kind} {}, and no rule allows it", names.join(", "))
}

impl Clause {
    /// For [`Peers::Learnt`], this looks only at the port.
    pub(super) fn matches(&self, direction: Direction, connection: Connection, owners: &Owners) -> bool {
        let Connection { client, server, protocol } = connection;
        let peer = if direction == Direction::Ingress { client } else { server.ip() };
        let has_peer = |set: &Set| set.contains((peer, 0), owners.owner(peer));
        let is_port = match &self.ports {
            Ports::Any => true,
            Ports::Range(own, range) => *own == protocol && range.contains(&server.port()),
            Ports::In(own, set) => {
                *own == protocol && set.contains((server.ip(), server.port()), owners.owner(server.ip()))
            }
        };
        is_port
            && match &self.peers {
                Peers::Any | Peers::Learnt { .. } => true,
                Peers::Itself => client == server.ip(),
                Peers::In(set) => has_peer(set),
                Peers::UnknownPod { known, ranges } => !has_peer(known) && has_peer(ranges),
            }
    }
}

/// A connection's way through a chain.
#[derive(Clone, Copy, Default)]
pub(super) struct Walk<'a> {
    pub decided: Option<&'a Clause>,
    pub passed_by: Option<&'a RuleRef>,
}

impl Walk<'_> {
    pub fn allows(self) -> bool {
        self.decided.is_some_and(|clause| matches!(clause.verdict, PolicyVerdict::Allow))
    }
}

impl PolicyChain {
    /// Finds the clause that decides, as the kernel does. `known` caches the answer for each chain.
    pub(super) fn walk<'a>(
        &'a self,
        family: Family,
        matches: &impl Fn(&Clause) -> bool,
        known: &mut HashMap<Digest, Walk<'a>>,
    ) -> Walk<'a> {
        if let Some(&walk) = known.get(&self.id) {
            return walk;
        }
        let mut walk = Walk::default();
        for clause in self.clauses(family).filter(|clause| matches(clause)) {
            match &clause.verdict {
                PolicyVerdict::Jump(chain) => {
                    let inner = chain.walk(family, matches, known);
                    walk = Walk { passed_by: walk.passed_by.or(inner.passed_by), ..inner };
                }
                PolicyVerdict::Return => {
                    walk.passed_by = clause.rule.as_ref();
                    break;
                }
                PolicyVerdict::Count | PolicyVerdict::Record => {}
                PolicyVerdict::Allow | PolicyVerdict::Deny | PolicyVerdict::Report(_) => walk.decided = Some(clause),
            }
            if walk.decided.is_some() {
                break;
            }
        }
        known.insert(self.id, walk);
        walk
    }
}
