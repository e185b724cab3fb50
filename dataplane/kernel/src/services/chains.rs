//! The Service table's chains: a few fixed ones, and one for each distinct [`Step`].

use ipnet::IpNet;
use nodeweir_link::packet_path::{dnat, snat};
use nodeweir_model::services::{EndpointMap, Scope, Step};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::causes;
use super::names::{self, NO_LOCAL_ENDPOINTS, REFUSE, verdict};
use super::{Pods, Settings, handshakes, invalid, scheduling, sets, source_ranges};
use crate::drops::Drops;
use crate::nft::Field::{self, Destination, Source};
use crate::nft::{Chain, Hook, Nftables, Rule, Verdict};

const DISPATCH: &str = "dispatch";
const UNKNOWN_PORT: &str = "refuse-unknown-port";
const UNALLOCATED: &str = "unallocated";
const DROP_UNALLOCATED: &str = "drop-unallocated";
const DROP_OUT_OF_RANGE: &str = "drop-out-of-range";

pub fn fixed(family: Family, settings: &Settings, service_ranges: &[IpNet]) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let dispatch = || rule().then(Verdict::Jump(DISPATCH.into()));
    let node_port = |&range: &IpNet| {
        let rule = if range.prefix_len() == 0 { rule() } else { rule().in_range(Destination, range) };
        rule.local(Destination).follow_through(sets::classes(Scope::NodePort), &sets::VERDICTS)
    };
    let dispatch_rules = [
        rule().follow_through(sets::classes(Scope::Address), &sets::VERDICTS),
        rule().in_range(Destination, family.loopback_range()).then(Verdict::Return),
    ];
    let guard_rules = [
        // A packet in flight during a commit can miss the first dispatch, so try again before refusing it.
        dispatch(),
        rule().in_set(&sets::CLUSTER_IPS, &[Destination]).then(Verdict::Goto(UNKNOWN_PORT.into())),
        rule().then(Verdict::Goto(UNALLOCATED.into())),
    ];
    let mark = settings.masquerade_mark;
    let postrouting_rules = [
        // Clear the mark, or a tunnel's outer packet would inherit it and be masqueraded too.
        rule().marked(mark).clear_mark(mark).masquerade(),
        rule().untranslated().then(Verdict::Accept),
        rule().in_set(&sets::HAIRPINS, sets::HAIRPINS.key).masquerade(),
        rule().forwarded().then(Verdict::Accept),
        // While `kube-ipvs0` still holds a ClusterIP, the node's own connections to it have it as their source too.
        rule().in_set(&sets::CLUSTER_IPS, &[Source]).masquerade(),
    ];
    let refuse = |cause| [Drops::report(rule(), cause), rule().reset(), rule().port_unreachable()];
    let mut chains = vec![
        Chain::nat("prerouting", Hook::Prerouting, dnat::SERVICES, [dispatch()]),
        Chain::nat("output", Hook::Output, dnat::SERVICES, [dispatch()]),
        Chain::nat("guard-prerouting", Hook::Prerouting, dnat::SERVICE_GUARD, guard_rules.clone()),
        Chain::nat("guard-output", Hook::Output, dnat::SERVICE_GUARD, guard_rules),
        Chain::nat("postrouting", Hook::Postrouting, snat::SERVICES, postrouting_rules),
        Chain::plain(DISPATCH, dispatch_rules.into_iter().chain(settings.node_port_ranges.iter().map(node_port))),
        Chain::plain(REFUSE, refuse(causes::NO_ENDPOINTS)),
        Chain::plain(UNKNOWN_PORT, refuse(causes::UNKNOWN_PORT)),
        Drops::chain(family, NO_LOCAL_ENDPOINTS, causes::NO_LOCAL_ENDPOINTS),
        Drops::chain(family, DROP_UNALLOCATED, causes::UNALLOCATED_ADDRESS),
        Drops::chain(family, DROP_OUT_OF_RANGE, causes::SOURCE_RANGES),
        unallocated(family, service_ranges),
    ];
    chains.extend(invalid::chains(family));
    chains.extend(handshakes::chains(family, &invalid::FRONTENDS, &invalid::SERVERS));
    chains
}

pub fn unallocated(family: Family, service_ranges: &[IpNet]) -> Chain {
    let rules = |&range| {
        let inside = Rule::new(family).in_range(Destination, range);
        [inside.clone().local(Destination).then(Verdict::Return), inside.then(Verdict::Goto(DROP_UNALLOCATED.into()))]
    };
    Chain::plain(UNALLOCATED, service_ranges.iter().flat_map(rules))
}

pub fn of_step(nftables: &Nftables, family: Family, settings: &Settings, step: &Step) -> Option<Chain> {
    let rule = || Rule::new(family);
    let mark = |rule: Rule| rule.set_mark(settings.masquerade_mark);

    let rules = match step {
        Step::Drop | Step::Reject => return None,
        Step::Pick(list) => pick(family, EndpointMap::Common(*list), list.count),
        Step::PickShared { list, count } => pick(family, EndpointMap::Shared(*list), *count),
        Step::Draw { draw, slots } => vec![scheduling::draw(nftables, family, *draw, *slots)],
        Step::Lookup(lookup, scope, policy) => scheduling::lookup(family, *lookup, *scope, *policy),
        Step::Schedule { draw, translate } => {
            vec![rule().then(Verdict::Jump(names::chain(draw))), rule().then(verdict(translate))]
        }
        Step::Sticky { seconds, draw, overflow, lookups } => scheduling::sticky(
            family,
            *seconds,
            &names::chain(draw),
            &names::chain(overflow),
            lookups.each_ref().map(|lookup| names::chain(lookup)),
        ),
        // Other nodes' pods are not spared, since the endpoint would answer them directly.
        Step::Masquerade { spare_pods: false, then } if settings.spares_own_pods => {
            vec![mark(rule().does_not_arrive_on(&format!("{POD_LINK_PREFIX}*"))), rule().then(verdict(then))]
        }
        Step::Masquerade { spare_pods, then } => {
            let masqueraded = match &settings.pods {
                Some(pods) if *spare_pods => not_from_pod(rule(), pods),
                _ => rule(),
            };
            vec![mark(masqueraded), rule().then(verdict(then))]
        }
        Step::Split { inside, outside } => {
            let mut rules = Vec::new();
            if let Some(pods) = &settings.pods {
                rules.push(from_pod(rule(), pods).then(verdict(inside)));
            }
            rules.push(mark(rule().local(Source)).then(verdict(inside)));
            rules.push(rule().then(verdict(outside)));
            rules
        }
        Step::Allow { ranges, then } => {
            let allowed: Rule = source_ranges::admitted(rule(), ranges).then(verdict(then));
            vec![allowed, rule().then(Verdict::Goto(DROP_OUT_OF_RANGE.into()))]
        }
    };
    Some(Chain::plain(names::chain(step), rules))
}

/// A packet in flight during a commit can find its endpoint gone. It falls through to the guard chain, which retries.
fn pick(family: Family, map: EndpointMap, count: u32) -> Vec<Rule> {
    let name = names::map(map);
    let endpoints = sets::endpoints(map, &name);
    let drawn = |&field| if let Field::Number { .. } = field { Field::Number { from: 0, count } } else { field };
    vec![Rule::new(family).translate_by(&endpoints, &endpoints.key.iter().map(drawn).collect::<Vec<_>>())]
}

fn from_pod(rule: Rule, pods: &Pods) -> Rule {
    match pods {
        Pods::Range(range) => rule.in_range(Source, *range),
        Pods::Link(name) => rule.arrives_on(name),
    }
}

fn not_from_pod(rule: Rule, pods: &Pods) -> Rule {
    match pods {
        Pods::Range(range) => rule.not_in_range(Source, *range),
        Pods::Link(name) => rule.does_not_arrive_on(name),
    }
}
