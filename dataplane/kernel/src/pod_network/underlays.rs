//! The chains that only some networks need.

use nodeweir_link::packet_path::tunnel_mark::{FIELD, VXLAN};
use nodeweir_link::packet_path::{NODE_STEERING, SEGMENT_LIMIT, snat};
use nodeweir_model::Family;
use nodeweir_model::pod_network::{MultipathSource, TableInputs, tunnel, wireguard};

use super::ranges::{NODES, RangeSets};
use crate::nft::Field::{Destination, Source};
use crate::nft::{Chain, Hook, Rule, Verdict};

pub fn chains(family: Family, inputs: &TableInputs, ranges: &RangeSets) -> Vec<Chain> {
    let mut chains = Vec::from_iter(node_steering(family, inputs));
    chains.extend(segment_limits(family, inputs).into_iter().flatten());
    chains.extend(multipath_source(family, inputs, ranges));
    chains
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

/// Keeps TCP's segments small enough that the node need not fragment them. The other node's uplink may be wider, so
/// this one limits both directions.
fn segment_limits(family: Family, inputs: &TableInputs) -> Option<[Chain; 2]> {
    let headers = if family == Family::V4 { 40 } else { 60 };
    let size = u16::try_from(inputs.narrow_path?.saturating_sub(headers)).ok()?;
    let links = [tunnel::LINKS, wireguard::LINK];
    let arriving = links.map(|link| Rule::new(family).arrives_on(link).limit_segment_size(size));
    let leaving = links.map(|link| Rule::new(family).leaves_on(link).limit_segment_size(size));
    Some([
        Chain::filter("segments-prerouting", Hook::Prerouting, SEGMENT_LIMIT, arriving),
        Chain::filter("segments-postrouting", Hook::Postrouting, SEGMENT_LIMIT, leaving),
    ])
}

/// The kernel ends a masqueraded connection whose packets take another next hop, as IPv6's do after a time-out.
fn multipath_source(family: Family, inputs: &TableInputs, ranges: &RangeSets) -> Option<Chain> {
    let MultipathSource { mark, address } = inputs.multipath_source?;
    let pods = ranges.pods.as_ref()?.set();
    let rule = || Rule::new(family);
    // These leave by a link of their own, whose address they need.
    let tunnelled = [&ranges.own_and_tunnelled].into_iter().chain(&ranges.sealed);
    let mut rules = Vec::from_iter(tunnelled.map(|it| rule().in_set(&it.set(), &[Destination]).then(Verdict::Accept)));
    let to_other_nodes = rule().marked(mark).in_set(&pods, &[Destination]);
    rules.push(to_other_nodes.clear_mark(mark).translate_source_to(address));
    Some(Chain::nat("multipath-postrouting", Hook::Postrouting, snat::MULTIPATH, rules))
}
