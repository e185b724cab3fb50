//! The planner's input: the fields of each API object that decide where packets go.
//!
//! A node holds them for every Service, so the lists that are mostly empty are thin.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use thin_vec::ThinVec;

use super::AskedScheduler;
use crate::{Family, Protocol};

/// `namespace/name`, cheap to clone. An object of the whole cluster has an empty namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().0
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.strip_prefix('/').unwrap_or(&self.0))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Policy {
    #[default]
    Cluster,
    Local,
}

impl Policy {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Local];
}

/// In seconds.
pub const DEFAULT_AFFINITY: u32 = 3 * 60 * 60;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// Seconds since the epoch; the older Service wins a conflict between equals.
    pub created: i64,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: ThinVec<IpAddr>,
    pub load_balancer_ips: ThinVec<IpAddr>,
    /// Its `loadBalancerClass` is not ours.
    pub has_other_balancer: bool,
    pub source_ranges: ThinVec<IpNet>,
    pub ports: Arc<[ServicePort]>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub affinity_seconds: Option<u32>,
    pub scheduler: AskedScheduler,
    pub health_check_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    pub family: Family,
    pub ports: Arc<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SlicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

/// A node, as seen from this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locality {
    Here,
    Elsewhere,
    Unstated,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub runs: Locality,
    pub node_hint: Locality,
    pub zone_hints: ThinVec<Box<str>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalNode {
    pub zone: Option<Box<str>>,
    /// The primary address of each family.
    pub addresses: Vec<IpAddr>,
    /// The addresses on which NodePorts answer.
    pub node_port_addresses: Vec<IpAddr>,
    /// The API server's addresses and the agent's health port. An external IP on one would cut the agent off for good.
    pub protected_addresses: Vec<SocketAddr>,
}
