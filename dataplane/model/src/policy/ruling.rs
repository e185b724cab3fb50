//! What is decided for one pod in one direction.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::{Peer, Port};
use crate::Protocol;
use crate::services::Name;

/// After translation, and in the direction of the first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub client: IpAddr,
    pub server: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Allow,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    /// Counted from one.
    Rule {
        policy: Name,
        number: usize,
    },
    NoRuleOf(Vec<Name>),
    UnknownPod,
    /// It was isolated when the agent started, and its policies have gone with its namespace.
    Terminating,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule { policy, number } => write!(f, "rule {number} of NetworkPolicy {policy}"),
            Self::NoRuleOf(policies) => {
                let names: Vec<_> = policies.iter().map(Name::as_str).collect();
                write!(f, "isolated by NetworkPolicy {}, and no rule allows it", names.join(", "))
            }
            Self::UnknownPod => f.write_str("the API server has not shown the pod that has this address"),
            Self::Terminating => f.write_str("the pod's policies went with its namespace, and it stays isolated"),
        }
    }
}

/// `None` matches any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Clause {
    pub peers: Option<Vec<Peer>>,
    pub ports: Option<Vec<Port>>,
    pub action: Action,
    pub reason: Reason,
}

impl Clause {
    pub(super) fn deny_all(reason: Reason) -> Self {
        Self { peers: None, ports: None, action: Action::Deny, reason }
    }

    pub fn groups(&self) -> impl Iterator<Item = Group> {
        let peers = self.peers.iter().flatten().cloned().map(Group::Peers);
        peers.chain(
            self.ports.iter().flatten().filter(|port| matches!(port, Port::Named { .. })).cloned().map(Group::Port),
        )
    }
}

/// The first clause that matches decides, and the last matches everything.
/// Ordered cluster-wide tiers would be more clauses, before and after those of NetworkPolicies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ruling(pub Vec<Clause>);

/// A set that the kernel holds, and any number of clauses share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    Peers(Peer),
    /// The pods that have a [`Port::Named`].
    Port(Port),
}

/// An address, with a port in a [`Group::Port`] and zero otherwise.
pub type Member = (IpAddr, u16);
