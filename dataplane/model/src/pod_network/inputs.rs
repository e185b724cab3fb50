//! What a plan is made from, besides the Nodes.

use std::net::IpAddr;

use ipnet::IpNet;

use super::network::Network;
use super::peers::{Encryption, Peer, Underlay};
use super::uplinks::Uplinks;

#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    pub node_name: String,
    pub underlay: Underlay,
    pub tunnel_port: u16,
    /// Overrides the MTU that follows from the uplink.
    pub pod_mtu: Option<u32>,
    /// Pod ranges beyond those of the Nodes.
    pub cluster_ranges: Vec<IpNet>,
    /// The [cluster's](super::cluster_range) pod ranges, which a node that encrypts keeps off its default route.
    pub guarded_ranges: Vec<IpNet>,
    /// Other destinations that see pods' own addresses.
    pub excluded: Vec<IpNet>,
    pub masquerade_ports: MasqueradePorts,
    /// The bit of the packet mark with which a Service proxy asks for masquerading.
    pub masquerade_mark: u32,
    pub encryption: Encryption,
}

/// What the agent knows of its own node.
#[derive(Clone, Copy)]
pub struct NodeState<'a> {
    /// This Node, with only the pod ranges that it can use.
    pub own: &'a Peer,
    /// Its pods' gateways.
    pub gateways: &'a [IpAddr],
    pub uplinks: &'a Uplinks,
    pub present: &'a Network,
}

/// The source port of a pod's connection that leaves the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MasqueradePorts {
    #[default]
    Random,
    /// The pod's own port, if it is free.
    Keep,
}
