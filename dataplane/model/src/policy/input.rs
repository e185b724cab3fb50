//! The fields of each API object that NetworkPolicy depends on.

use std::fmt;

use ipnet::IpNet;

use super::Mode;
use crate::Protocol;
use crate::directory::Selector;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PodPeer {
    /// Pods of one namespace.
    Neighbours {
        namespace: Box<str>,
        pods: Selector,
    },
    Anywhere {
        namespaces: Selector,
        pods: Selector,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Pods(PodPeer),
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Port {
    Range {
        protocol: Protocol,
        first: u16,
        last: u16,
    },
    /// Looked up on the pod that receives the connection.
    Named {
        protocol: Protocol,
        name: Box<str>,
    },
}

/// In each field, `None` allows everything and an empty list allows nothing.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct NetworkPolicyRule {
    pub peers: Option<Vec<Peer>>,
    pub ports: Option<Vec<Port>>,
}

/// A rule's id is a [`Digest`](crate::Digest) of this text, and must be the same in every version.
impl fmt::Debug for NetworkPolicyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peers, ports } = self;
        f.debug_struct("Rule").field("peers", peers).field("ports", ports).finish()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Seconds since the epoch. If not all policies fit within the limits, the older ones win.
    pub created: i64,
    pub mode: Mode,
    pub pods: Selector,
    /// For each [`Direction`](super::Direction), if the policy isolates it.
    pub rules: [Option<Vec<NetworkPolicyRule>>; 2],
}

#[test]
fn every_version_hashes_this_text_of_a_rule() {
    let rule = NetworkPolicyRule { peers: Some(Vec::new()), ports: None };
    assert_eq!(format!("{rule:?}"), "Rule { peers: Some([]), ports: None }");
}
