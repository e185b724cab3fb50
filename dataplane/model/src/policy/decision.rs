//! What becomes of a connection, and why.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::directory::Directory;
use super::{Chain, Clause, Direction, Peers, Ports, RuleRef, Verdict};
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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Rule(RuleRef),
    Itself,
    NoRule {
        policies: Vec<Name>,
        refused: Vec<Name>,
    },
    UnknownPod,
    /// The pod was isolated when the agent started, and its terminating namespace has already lost its policies.
    Terminating,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(RuleRef { policy, number, .. }) => write!(f, "rule {number} of NetworkPolicy {policy}"),
            Self::Itself => f.write_str("a pod always reaches itself"),
            Self::NoRule { policies, refused } => {
                let refused = refused.iter().map(|name| format!("{name} (refused: it is past a limit)"));
                let names: Vec<_> = policies.iter().map(Name::to_string).chain(refused).collect();
                write!(f, "isolated by NetworkPolicy {}, and no rule allows it", names.join(", "))
            }
            Self::UnknownPod => f.write_str("the API server has not shown the pod that has this address"),
            Self::Terminating => f.write_str("the pod's policies went with its namespace, and it stays isolated"),
        }
    }
}

impl Clause {
    pub(super) fn matches(&self, direction: Direction, connection: Connection, directory: &Directory) -> bool {
        let Connection { client, server, protocol } = connection;
        let peer = if direction == Direction::Ingress { client } else { server.ip() };
        let is_port = match &self.ports {
            Ports::Any => true,
            Ports::Range(own, range) => *own == protocol && range.contains(&server.port()),
            Ports::In(own, set) => {
                *own == protocol && set.contains((server.ip(), server.port()), directory.owner(server.ip()))
            }
        };
        is_port
            && match &self.peers {
                Peers::Any => true,
                Peers::Itself => client == server.ip(),
                Peers::In(set) => set.contains((peer, 0), directory.owner(peer)),
            }
    }
}

impl Chain {
    /// The clause that decides, as it does in the kernel.
    pub(super) fn decide(&self, connection: Connection, directory: &Directory) -> Option<&Clause> {
        let matches = |clause: &&Clause| clause.matches(self.direction, connection, directory);
        self.all_clauses().iter().filter(matches).find_map(|clause| match &clause.verdict {
            Verdict::Jump(chain) => chain.decide(connection, directory),
            Verdict::Allow | Verdict::Deny => Some(clause),
        })
    }

    /// Whether any policy rule has an allowing clause that passes `test`. `known` caches the answer for each chain.
    pub(super) fn allows_any(
        &self,
        family: Family,
        test: &impl Fn(&Clause) -> bool,
        known: &mut HashMap<Digest, bool>,
    ) -> bool {
        if let Some(&answer) = known.get(&self.id) {
            return answer;
        }
        let answer = self.clauses(family).any(|clause| match &clause.verdict {
            Verdict::Jump(chain) => chain.allows_any(family, test, known),
            Verdict::Allow => clause.rule.is_some() && test(clause),
            Verdict::Deny => false,
        });
        known.insert(self.id, answer);
        answer
    }
}
