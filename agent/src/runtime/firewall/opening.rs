//! A rule that a firewall must have, with the packets by which `doctor` finds out whether it does.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::Link;
use nodeweir_model::firewall::{Hook, Interface, Opening, Packet};
use nodeweir_model::{Family, POD_LINK_PREFIX, Protocol};

/// There is no way to open a firewall without a probe, so `doctor` can miss no opening.
#[derive(Clone)]
pub struct ProbedOpening {
    pub rule: Opening,
    pub probes: Vec<Probe>,
}

#[derive(Clone)]
pub struct Probe {
    /// What a finding calls the traffic.
    pub what: &'static str,
    pub packet: Arc<MakePacket>,
}

/// Makes a typical packet, or `None` if the node has no such traffic in this family. It may read from the kernel.
type MakePacket = dyn Fn(&Surroundings) -> Result<Option<Packet>> + Send + Sync;

impl ProbedOpening {
    pub fn new(
        rule: Opening,
        what: &'static str,
        packet: impl Fn(&Surroundings) -> Result<Option<Packet>> + Send + Sync + 'static,
    ) -> Self {
        Self { rule, probes: Vec::new() }.and(what, packet)
    }

    /// Adds another kind of traffic that needs the same rule.
    pub fn and(
        mut self,
        what: &'static str,
        packet: impl Fn(&Surroundings) -> Result<Option<Packet>> + Send + Sync + 'static,
    ) -> Self {
        self.probes.push(Probe { what, packet: Arc::new(packet) });
        self
    }
}

/// The node in one family, from which a probe takes its packet's links and addresses.
pub struct Surroundings {
    pub family: Family,
    pub links: Vec<Link>,
    pub uplink: Interface,
    /// The link behind which pods are. It is the uplink if another plugin makes the pods' links.
    pub link_to_pods: Interface,
    /// An address that a pod of this node could have.
    pub pod: Option<IpAddr>,
    /// The cluster's pod range, or else the smallest range that holds those of the Nodes.
    pub pod_range: Option<IpNet>,
    /// Whether pods use this family, as far as we can tell.
    pub has_pods: bool,
}

impl Surroundings {
    pub fn any_pod_link() -> Interface {
        Interface { name: format!("{POD_LINK_PREFIX}0123456789ab"), index: 0 }
    }

    /// Not the range's first address, which is the gateway's.
    pub fn any_pod_in(range: IpNet) -> Option<IpAddr> {
        range.hosts().nth(2)
    }

    pub fn interface(&self, index: u32) -> Option<Interface> {
        self.links.iter().find(|link| link.index == index).map(|link| Interface { name: link.name.clone(), index })
    }

    /// A new connection from outside the cluster to a pod.
    pub fn inbound(&self) -> Packet {
        // These addresses are reserved for examples, so no rule names them.
        let outside: IpAddr = match self.family {
            Family::V4 => [203, 0, 113, 1].into(),
            Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
        };
        Packet {
            hook: Hook::Forward,
            family: self.family,
            arrives_on: self.uplink.clone(),
            leaves_on: self.link_to_pods.clone(),
            source: Some(outside),
            destination: self.pod,
            protocol: Protocol::Tcp,
            port: 443,
            mark: 0,
            is_established: false,
            is_translated: false,
        }
    }

    /// A new connection from a pod to outside the cluster.
    pub fn outbound(&self) -> Packet {
        let inbound = self.inbound();
        Packet {
            arrives_on: self.link_to_pods.clone(),
            leaves_on: self.uplink.clone(),
            source: inbound.destination,
            destination: inbound.source,
            ..inbound
        }
    }

    /// A new connection from outside the cluster to a port of the node.
    pub fn inbound_to_node(&self, protocol: Protocol, port: u16) -> Packet {
        Packet {
            hook: Hook::Input,
            leaves_on: Interface::default(),
            destination: None,
            protocol,
            port,
            ..self.inbound()
        }
    }

    /// A pod's new connection, which the node has translated to one of its own addresses.
    pub fn diverted_to_node(&self, address: IpAddr, protocol: Protocol, port: u16) -> Packet {
        Packet {
            arrives_on: Self::any_pod_link(),
            source: self.pod,
            destination: Some(address),
            is_translated: true,
            ..self.inbound_to_node(protocol, port)
        }
    }
}
