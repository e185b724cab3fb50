//! Why the node stops a packet, and what the kernel tells of a flow.

use std::net::SocketAddr;

use crate::policy::Direction;
use crate::{Frontend, Protocol};

/// Each table defines its own, beside its rules. Only those that several tables have are here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cause {
    /// As in metrics and flow records.
    pub name: &'static str,
    pub description: &'static str,
    pub effect: Effect,
    /// If rules of a pod have judged the packet, whether they are that pod's ingress or egress.
    pub direction: Option<Direction>,
    /// The packet's source address says nothing of its sender.
    pub is_forgery: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effect {
    Dropped,
    /// The client gets a reset or an ICMP error, instead of silence.
    Refused,
    /// The packet passes, and is only reported.
    Audited,
}

impl Cause {
    pub const FORGED_SOURCE: Cause = Cause {
        is_forgery: true,
        ..Cause::dropped(
            "forged-source",
            "the source address is forged: it does not belong on the link that it came from",
        )
    };
    pub const INVALID_PACKET: Cause =
        Cause::dropped("invalid-packet", "conntrack finds the packet invalid, so it cannot be translated");

    pub const fn dropped(name: &'static str, description: &'static str) -> Self {
        Self { name, description, effect: Effect::Dropped, direction: None, is_forgery: false }
    }

    pub const fn refused(name: &'static str, description: &'static str) -> Self {
        Self { effect: Effect::Refused, ..Self::dropped(name, description) }
    }

    pub fn is_refusal(self) -> bool {
        self.effect == Effect::Refused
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
