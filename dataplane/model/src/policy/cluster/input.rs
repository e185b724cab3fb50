//! The fields of each API object that ClusterNetworkPolicy depends on, beyond those that NetworkPolicy does.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;

use crate::directory::{Labels, Selector};
use crate::policy::{DomainPattern, Mode, PodPeer, Port, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    Deny,
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterPeer {
    Pods(PodPeer),
    Network(IpNet),
    Nodes(Selector),
    /// Only in an egress rule that accepts.
    Name(DomainPattern),
}

/// In `peers` and `ports`, `None` matches everything and an empty list matches nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterRule {
    pub name: Option<Arc<str>>,
    pub action: Action,
    pub peers: Option<Vec<ClusterPeer>>,
    pub ports: Option<Vec<Port>>,
}

impl ClusterRule {
    /// What stands for a rule that cannot be enforced as it is written: an `Accept` matches nothing, and any other
    /// action denies everything.
    pub fn failing_closed(name: Option<Arc<str>>, action: Action) -> Self {
        match action {
            Action::Accept => Self { name, action, peers: Some(Vec::new()), ports: None },
            Action::Deny | Action::Pass => Self { name, action: Action::Deny, peers: None, ports: None },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterPolicy {
    /// Admin or Baseline.
    pub tier: Tier,
    pub priority: i64,
    pub mode: Mode,
    /// The subject is the `pods` of the `namespaces`.
    pub namespaces: Selector,
    pub pods: Selector,
    /// For each [`Direction`](crate::policy::Direction).
    pub rules: [Vec<ClusterRule>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub is_own: bool,
    /// Seconds since the epoch.
    pub created: i64,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    /// The addresses that only its pods can have. Empty unless the pod network is ours.
    pub pod_addresses: Vec<RangeInclusive<IpAddr>>,
}
