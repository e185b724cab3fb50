//! What a firewall must pass for BFD. BGP needs no opening, since the node opens its connections.

use nodeweir_model::Protocol;
use nodeweir_model::bgp::Peer;
use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain};

use super::bfd::PORTS;
use crate::runtime::Firewall;
use crate::runtime::firewall::ProbedOpening;

pub const CHAIN: OpeningChain = OpeningChain { name: "NODEWEIR-BFD", hook: Hook::Input, place: JumpPosition::Last };

/// Tells the firewall of changes only, since each makes it read all of iptables.
pub struct Openings {
    firewall: Firewall,
    /// `None` before the first update.
    ports: Option<&'static [u16]>,
}

impl Openings {
    pub fn new(firewall: Firewall) -> Self {
        Self { firewall, ports: None }
    }

    pub fn update<'a>(&mut self, mut peers: impl Iterator<Item = &'a Peer>) {
        let opening = |port| {
            let rule = Opening::Port(Protocol::Udp, port);
            ProbedOpening::new(rule, "BFD", move |node| Ok(Some(node.inbound_to_node(Protocol::Udp, port))))
        };
        let ports = if peers.any(|peer| peer.uses_bfd) { &PORTS[..] } else { &[] };
        if self.ports.replace(ports) != Some(ports) {
            self.firewall.open(CHAIN, ports.iter().copied().map(opening).collect());
        }
    }
}
