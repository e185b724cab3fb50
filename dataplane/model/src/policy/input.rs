//! The fields of each API object that NetworkPolicy depends on.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Mode;
use crate::Protocol;
use crate::services::Name;

/// In one allocation, since there is a set for every pod in the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Arc<str>);

impl Labels {
    /// The API server allows neither `=` nor `,` in a label.
    pub fn new<'a>(labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(labels.into_iter().flat_map(|(key, value)| [key, "=", value, ","]).collect::<String>().into())
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split(',').filter_map(|pair| pair.split_once('='))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find_map(|(found, value)| (found == key).then_some(value))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: Box<str>,
    /// Empty for any value.
    pub values: Vec<Box<str>>,
    /// False for `NotIn` and `DoesNotExist`.
    pub wanted: bool,
}

/// With no requirements it selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, wanted }| {
            labels.get(key).is_some_and(|value| values.is_empty() || values.iter().any(|it| **it == *value)) == *wanted
        })
    }

    /// The number of keys and values, which determines the cost of matching.
    pub(super) fn terms(&self) -> usize {
        self.0.iter().map(|requirement| 1 + requirement.values.len()).sum()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub uid: Box<str>,
    pub labels: Labels,
    pub terminating: bool,
}

/// A pod that has not finished and does not use the host network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Box<str>,
    /// Seconds since the epoch. If two pods list the same address, it goes by the name of the newer.
    pub created: i64,
    pub is_local: bool,
    pub addresses: Box<[IpAddr]>,
    pub labels: Labels,
    pub named_ports: Box<[(Box<str>, Protocol, u16)]>,
}

/// The pod to which our plugin has given an address. The agent knows this before the API server shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseHolder {
    pub pod: Name,
    pub uid: Option<Box<str>>,
}

impl LeaseHolder {
    pub(super) fn is(&self, name: &Name, pod: &Pod) -> bool {
        self.pod == *name && pod.is_local && self.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
    }
}

/// A pod, as the API server has last shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub name: Name,
    pub pod: Arc<Pod>,
}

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
