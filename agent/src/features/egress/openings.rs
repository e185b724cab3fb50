//! What a firewall must pass on a node that has a part in an egress address.

use std::net::IpAddr;

use nodeweir_model::Protocol;
use nodeweir_model::egress::Plan;
use nodeweir_model::egress::tunnel::{LIAISON_PORT, LINK};
use nodeweir_model::firewall::{Hook, Interface, JumpPosition, Opening, OpeningChain, Packet};

use crate::runtime::Firewall;
use crate::runtime::firewall::ProbedOpening;

pub const PORTS: OpeningChain =
    OpeningChain { name: "NODEWEIR-EGRESS-PORTS", hook: Hook::Input, place: JumpPosition::Last };
pub const TUNNEL: OpeningChain =
    OpeningChain { name: "NODEWEIR-EGRESS", hook: Hook::Forward, place: JumpPosition::Last };

/// Tells the firewall of changes only, since each makes it read all of iptables.
pub struct Openings {
    firewall: Firewall,
    /// The tunnel's end and port. The outer `None` is for before the first update.
    opened: Option<Option<(IpAddr, u16)>>,
}

impl Openings {
    pub fn new(firewall: Firewall) -> Self {
        Self { firewall, opened: None }
    }

    pub fn update(&mut self, plan: Option<&Plan>) {
        let wanted = plan.map(|plan| (plan.end, plan.port));
        if self.opened.replace(wanted) != Some(wanted) {
            self.firewall.open(PORTS, wanted.into_iter().flat_map(|(end, port)| ports(end, port)).collect());
            self.firewall.open(TUNNEL, wanted.into_iter().flat_map(|_| tunnel()).collect());
        }
    }
}

fn ports(end: IpAddr, tunnel_port: u16) -> [ProbedOpening; 3] {
    let all = [
        (Protocol::Udp, tunnel_port, "the egress tunnel"),
        (Protocol::Udp, LIAISON_PORT, "the search for egress gateways"),
        (Protocol::Tcp, LIAISON_PORT, "the probes of an egress gateway"),
    ];
    all.map(|(protocol, port, what)| {
        ProbedOpening::new(Opening::Port(protocol, port), what, move |node| {
            // The node's own end stands for another's, which is in the same range.
            let packet = Packet { source: Some(end), destination: Some(end), ..node.inbound_to_node(protocol, port) };
            Ok(node.family.has(end).then_some(packet))
        })
    })
}

fn tunnel() -> [ProbedOpening; 2] {
    let link = || Interface { name: LINK.into(), index: 0 };
    [
        ProbedOpening::new(Opening::From(LINK), "connections through an egress gateway", move |node| {
            Ok(node.has_pods.then(|| Packet { arrives_on: link(), ..node.outbound() }))
        }),
        ProbedOpening::new(Opening::To(LINK), "answers through an egress gateway", move |node| {
            Ok(node.has_pods.then(|| Packet { leaves_on: link(), is_established: true, ..node.inbound() }))
        }),
    ]
}
