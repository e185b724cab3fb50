//! Why the node stops a packet, and what the kernel tells of a flow.

use std::net::SocketAddr;

use crate::policy::Direction;
use crate::{Frontend, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    Policy(Direction),
    /// The packet passes, but would not if the audited policies were enforced.
    Audit(Direction),
    ForgedSource,
    ForgedTunnel,
    Unencrypted,
    NoEndpoints,
    NoLocalEndpoints,
    SourceRanges,
    UnknownPort,
    UnallocatedAddress,
    InvalidPacket,
    ConntrackShare,
}

impl Cause {
    /// As in metrics and flow records.
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy(_) => "policy",
            Self::Audit(_) => "audit",
            Self::ForgedSource => "forged-source",
            Self::ForgedTunnel => "forged-tunnel",
            Self::Unencrypted => "unencrypted",
            Self::NoEndpoints => "no-endpoints",
            Self::NoLocalEndpoints => "no-local-endpoints",
            Self::SourceRanges => "source-ranges",
            Self::UnknownPort => "unknown-port",
            Self::UnallocatedAddress => "unallocated-address",
            Self::InvalidPacket => "invalid-packet",
            Self::ConntrackShare => "conntrack-share",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Policy(_) => "a policy denies it",
            Self::Audit(_) => "an audited policy would deny it",
            Self::ForgedSource => "the source address is forged: it does not belong on the link that it came from",
            Self::ForgedTunnel => "the tunnel packet is forged: no Node has sent it",
            Self::Unencrypted => "it is outside WireGuard, but to or from a Node whose traffic must be encrypted",
            Self::NoEndpoints => "the Service has no usable endpoint",
            Self::NoLocalEndpoints => "the traffic policy is Local, and no endpoint is here",
            Self::SourceRanges => "the client is outside loadBalancerSourceRanges",
            Self::UnknownPort => "the Service has no such port",
            Self::UnallocatedAddress => "the address is in a ServiceCIDR, but no Service that is proxied here has it",
            Self::InvalidPacket => "conntrack finds the packet invalid, so it cannot be translated",
            Self::ConntrackShare => "the pod has used up its share of the node's conntrack table",
        }
    }

    /// That of the policies that have judged the packet.
    pub fn direction(self) -> Option<Direction> {
        if let Self::Policy(direction) | Self::Audit(direction) = self { Some(direction) } else { None }
    }

    /// The client gets a reset or an ICMP error, instead of silence.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::NoEndpoints | Self::UnknownPort)
    }

    pub fn is_forgery(self) -> bool {
        matches!(self, Self::ForgedSource | Self::ForgedTunnel)
    }
}

/// A stopped packet, or a new connection. A port is 0 if the packet shows none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowEvent {
    /// `None` for a connection that has passed.
    pub cause: Option<Cause>,
    /// IP's number for it.
    pub protocol: u8,
    pub client: SocketAddr,
    pub addressed_to: SocketAddr,
    /// Equal to `addressed_to` if the connection was not translated.
    pub server: SocketAddr,
    /// The index of the link that a stopped packet came in on, or 0.
    pub link: u32,
    /// The server is the node itself.
    pub is_to_node: bool,
}

impl FlowEvent {
    pub fn is_translated(&self) -> bool {
        self.server != self.addressed_to
    }

    /// What the client has addressed, if the protocol has ports.
    pub fn frontend(&self) -> Option<Frontend> {
        let ip = self.addressed_to.ip();
        let port = self.addressed_to.port();
        Protocol::from_number(self.protocol).map(|protocol| Frontend::Address { ip, protocol, port })
    }
}
