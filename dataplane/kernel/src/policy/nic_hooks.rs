//! The base chains of a claimed NIC's table, inside its pod.
//!
//! They go by the link and not by the address, so they also judge broadcasts, what the pod forwards, and what arrives
//! for the address of its primary interface.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use nodeweir_link::packet_path::filter;
use nodeweir_model::policy::{Check, Direction, Gate, Mode, Path};
use nodeweir_model::{Family, Protocol};

use super::{names, sets};
use crate::nft::Field::{Destination, Port, Source, SourcePort};
use crate::nft::{Chain, Hook, Rule, Verdict};

/// The router's and the neighbours' solicitations and advertisements.
const DISCOVERY: std::ops::RangeInclusive<u8> = 133..=136;
/// Without these a switch stops sending the NIC its multicast, which neighbour discovery needs.
const MULTICAST_LISTENERS: [std::ops::RangeInclusive<u8>; 2] = [130..=132, 143..=143];

/// Which way a packet crosses the NIC.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Arrival,
    Departure,
}

/// As for the node's table, an update only adds and deletes these chains.
pub fn all(link: u32, subject: IpAddr, is_needed: impl Fn(Check) -> bool) -> Vec<Chain> {
    let gates = Gate::all().filter(|&gate| gate.path != Path::ToNode && is_needed(Check::Gate(gate)));
    gates.flat_map(|gate| [Side::Arrival, Side::Departure].map(|side| of_gate(link, subject, gate, side))).collect()
}

fn of_gate(link: u32, subject: IpAddr, gate: Gate, side: Side) -> Chain {
    let family = Family::of(subject);
    let direction = gate.path.direction();
    let (name, hook, on_link) = match side {
        Side::Arrival => ("arrival", Hook::Prerouting, Rule::new(family).arrives_on_index(link)),
        Side::Departure => ("departure", Hook::Postrouting, Rule::new(family).leaves_on_index(link)),
    };
    let is_from_client = (side == Side::Arrival) == (direction == Direction::Ingress);
    let judged =
        if is_from_client { on_link.clone().in_original_direction() } else { on_link.clone().in_reply_direction() };
    let to_chain = sets::chains(gate);
    let follow = judged.clone().follow_at(&to_chain, subject);
    let deny = |rule: Rule| {
        rule.while_in_set(&sets::subjects(gate.path), subject).then(Verdict::Goto(names::denial(direction)))
    };

    let mut rules: Vec<Rule> = upkeep(family, side, &on_link).into_iter().map(|it| it.then(Verdict::Accept)).collect();
    if side == Side::Arrival {
        // The kernel loops the pod's own multicast back as if it had arrived.
        rules.push(on_link.clone().has_route().local(Source).then(Verdict::Accept));
    }
    rules.push(follow.clone());
    if gate.mode == Mode::Enforce {
        // Look up twice, since a lookup can miss an element that a commit is replacing. Then fail closed.
        rules.extend([follow, deny(judged)]);
        if is_from_client {
            rules.push(deny(on_link.untracked()));
        }
    }
    let priority = if gate.mode == Mode::Enforce { filter::POLICY_INGRESS } else { filter::POLICY_AUDIT };
    Chain::filter(&format!("{}-{name}", to_chain.name), hook, priority, rules)
}

/// What keeps the NIC on its network under any policy. A DHCP client may ask only all servers of the link at once,
/// since it could otherwise send data anywhere. The agent's own client is past these hooks.
fn upkeep(family: Family, side: Side, on_link: &Rule) -> Vec<Rule> {
    let rule = || on_link.clone();
    let (client, server, all_servers): (u16, u16, IpAddr) = match family {
        Family::V4 => (68, 67, Ipv4Addr::BROADCAST.into()),
        Family::V6 => (546, 547, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2).into()),
    };
    let udp = |from, to| rule().protocol(Protocol::Udp).ports(SourcePort, from..=from).ports(Port, to..=to);
    let mut rules = vec![match side {
        Side::Arrival => udp(server, client),
        Side::Departure => udp(client, server).in_range(Destination, IpNet::from(all_servers)),
    }];
    match family {
        Family::V4 => rules.push(rule().protocol_number(libc::IPPROTO_IGMP as u8)),
        Family::V6 => {
            rules.push(rule().icmpv6_types(DISCOVERY).unrouted());
            rules.extend(MULTICAST_LISTENERS.map(|kinds| rule().icmpv6_types(kinds)));
        }
    }
    rules
}
