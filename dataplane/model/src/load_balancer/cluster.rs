//! The allocator's input: the fields of each API object that decide who gets an address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::addresses::Addresses;
use super::leases::Lease;
use crate::bgp::Attributes;
use crate::directory::{Labels, Selector};
use crate::services::Name;
use crate::{Digest, Family, PerFamily, Protocol};

/// As a controller has last seen it. Any part may be out of date.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub pools: BTreeMap<Name, Pool>,
    pub services: BTreeMap<Name, Applicant>,
    pub leases: BTreeMap<IpAddr, Lease>,
    pub namespaces: BTreeMap<Name, Labels>,
    pub nodes: BTreeMap<Name, NodeAddresses>,
    pub egress_addresses: BTreeMap<Name, Vec<IpAddr>>,
    pub service_ranges: BTreeMap<Name, Vec<IpNet>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// Its resource version.
    pub version: u64,
    pub generation: i64,
    pub created: i64,
    pub addresses: Addresses,
    /// Why a part of its spec cannot be read.
    pub flaw: Option<String>,
    pub auto_assign: bool,
    pub namespaces: Selector,
    pub services: Selector,
    pub nodes: Selector,
    /// Nodes answer ARP and NDP for its addresses.
    pub floats: bool,
    /// Nodes announce its addresses over BGP, with these.
    pub bgp: Option<Attributes>,
    /// From its status: the addresses of its last good spec, which stay in force while a later one is bad.
    pub accepted: Option<Addresses>,
    /// From its status, if that is about this generation.
    pub condition: Option<Condition>,
    pub usage: PerFamily<Usage>,
}

impl Pool {
    /// The addresses that nodes answer for.
    pub fn in_force(&self) -> &Addresses {
        self.accepted.as_ref().unwrap_or(&self.addresses)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub used: i64,
    pub free: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub is_met: bool,
    pub message: String,
}

/// A Service that is of type LoadBalancer, or still has our condition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Applicant {
    pub uid: String,
    /// Its resource version.
    pub version: u64,
    pub created: i64,
    pub labels: Labels,
    /// In its status.
    pub addresses: Vec<IpAddr>,
    pub condition: Option<Condition>,
    /// `None` if it is another controller's to serve, or nobody's.
    pub request: Option<Request>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The primary one first.
    pub families: Vec<Family>,
    pub needs_all_families: bool,
    /// Or why its annotations cannot be read.
    pub asked: Result<Asked, String>,
    pub sharing_key: Option<String>,
    pub ports: BTreeSet<(Protocol, u16)>,
    /// Under `externalTrafficPolicy: Local`, its selector of pods.
    pub local_pods: Option<Labels>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Asked {
    pub addresses: Vec<IpAddr>,
    pub pool: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAddresses {
    pub own: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// The subnets of its uplinks, if its agent has published them.
    pub subnets: Vec<IpNet>,
}

impl Request {
    /// See [`Holder::terms`](super::Holder::terms). Every version should compute the same.
    pub(super) fn terms(&self) -> u32 {
        let ports = Vec::from_iter(self.ports.iter().map(|(protocol, port)| (protocol.number(), port)));
        let pods = self.local_pods.as_ref().map(|labels| Vec::from_iter(labels.pairs()));
        Digest::of(&(&self.sharing_key, ports, pods)).short()
    }

    /// Why the two cannot have one address, as the end of a sentence about the other. `names` are theirs.
    pub(super) fn obstacle_to_sharing(&self, other: &Self, names: [&Name; 2]) -> Option<String> {
        if self.sharing_key.is_none() || self.sharing_key != other.sharing_key {
            return Some("does not share it under the same key".into());
        }
        if let Some((protocol, port)) = self.ports.intersection(&other.ports).next() {
            return Some(format!("has {} port {port} too", protocol.name()));
        }
        // One node answers for both, and under `Local` it needs an endpoint of each.
        let selects_the_same =
            |pods: &Labels| *pods != Labels::default() && names[0].namespace() == names[1].namespace();
        (self.local_pods != other.local_pods || !self.local_pods.as_ref().is_none_or(selects_the_same))
            .then(|| "can share it only if both have externalTrafficPolicy Cluster, or Local with the same pods".into())
    }
}
