//! The chains that only some networks need for their tunnels.

use nodeweir_link::packet_path::tunnel_mark::{FIELD, VXLAN};
use nodeweir_link::packet_path::{NODE_STEERING, SEGMENT_LIMIT};
use nodeweir_model::Family;
use nodeweir_model::pod_network::{TableInputs, tunnel, wireguard};

use super::ranges::NODES;
use crate::nft::Field::{Destination, Source};
use crate::nft::{Chain, Hook, Rule, Verdict};

pub fn chains(family: Family, inputs: &TableInputs) -> impl Iterator<Item = Chain> {
    node_steering(family, inputs).into_iter().chain(segment_limit(family, inputs))
}

/// Marks the packets that keep a pod's address on their way to a Node.
fn node_steering(family: Family, inputs: &TableInputs) -> Option<Chain> {
    let own_range = inputs.own_range.filter(|_| inputs.has_node_routes)?;
    let rule = || Rule::new(family);
    let mark = |rule: Rule| rule.set_mark_field(FIELD, VXLAN);
    let mut rules = vec![
        rule().not_in_set(&NODES, &[Destination]).then(Verdict::Accept),
        rule().not_in_range(Source, own_range).then(Verdict::Accept),
        // A host has reached one of our NodePorts or hostPorts outside the tunnel, and expects the answer there.
        rule().in_reply_direction().translated().then(Verdict::Accept),
        mark(rule().in_reply_direction()),
    ];
    rules.extend(inputs.excluded.iter().map(|&range| mark(rule().in_range(Destination, range))));
    Some(Chain::filter("tunnel-steering", Hook::Prerouting, NODE_STEERING, rules))
}

/// Keeps TCP's segments small enough that the node need not fragment them.
fn segment_limit(family: Family, inputs: &TableInputs) -> Option<Chain> {
    let headers = if family == Family::V4 { 40 } else { 60 };
    let size = u16::try_from(inputs.narrow_path?.saturating_sub(headers)).ok()?;
    let rules = [tunnel::LINKS, wireguard::LINK].map(|link| Rule::new(family).leaves_on(link).limit_segment_size(size));
    Some(Chain::filter("segment-limit", Hook::Postrouting, SEGMENT_LIMIT, rules))
}
