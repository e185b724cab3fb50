//! The policy table's base chains, which find the chain of a packet's pod.
//!
//! Policy is checked on every packet, against the client and server addresses in its conntrack entry.
//! So replies pass, Services are seen after translation, and a change also ends the connections it forbids.

use std::net::IpAddr;

use nodeweir_ebpf_common::backstop::{held, stamp};
use nodeweir_link::packet_path::{self, before_conntrack, filter};
use nodeweir_model::policy::{Check, Direction, Gate, Mode, Path};
use nodeweir_model::{Family, IPV6_LINK_LOCAL, POD_LINK_PREFIX, Protocol};

use super::names;
use super::sets::{self, BARRED, DENIED_CACHE};
use super::settings::Settings;
use crate::nft::Field::{Client, ConnectionProtocol, Destination, Port, Server, ServerPort, Source};
use crate::nft::{Chain, Hook, Rule, Verdict};

/// Every base chain costs every packet some time, so there is one only for each check that `is_needed`.
/// An update only adds and deletes these chains, so their rules must not depend on that.
pub fn all(family: Family, settings: Settings, is_needed: impl Fn(Check) -> bool) -> Vec<Chain> {
    // Each gate has its own base chain, since an accept ends only the base chain that it is in.
    let gates = Gate::all().filter(|&gate| is_needed(Check::Gate(gate)));
    let mut chains: Vec<_> = gates.map(|gate| of_gate(family, settings, gate)).collect();
    if Direction::ALL.into_iter().any(|direction| is_needed(Check::Gate(direction.into()))) {
        chains.push(input(family, settings.dns_caches[family]));
    }
    if is_needed(Check::Gate(Gate { path: Path::ToNode, mode: Mode::Enforce })) || is_needed(Check::DnsCache) {
        chains.push(arrival(family, settings.dns_mark));
    }
    if settings.checks_sources {
        let forged = drop_from_pod(from_pod(Rule::new(family)).has_forged_source());
        chains.push(Chain::filter("sources", Hook::Prerouting, before_conntrack::SOURCE_CHECK, [forged]));
    }
    chains
}

/// Releases held packets, and takes `dns_mark` off the queries that may not go to the DNS cache.
fn arrival(family: Family, dns_mark: Option<u32>) -> Chain {
    let mut rules = vec![Rule::new(family).release(held::FOR_POLICY)];
    // An unmarked query goes to the cluster DNS instead, and so passes through the normal policy checks.
    if let Some(mark) = dns_mark {
        let barred = Rule::new(family).marked(mark).in_set(&BARRED, BARRED.key).ports(Port, 53..=53);
        rules.push(barred.clear_mark(mark));
    }
    Chain::filter("arrival", Hook::Prerouting, before_conntrack::POLICY, rules)
}

fn of_gate(family: Family, settings: Settings, gate @ Gate { path, mode }: Gate) -> Chain {
    let rule = || Rule::new(family);
    let to_chain = sets::chains(gate);
    let (subject, own) = if path == Path::Ingress { (Server, Destination) } else { (Client, Source) };
    let exemptions = if path == Path::ToNode { steered_queries(family, settings) } else { Vec::new() };
    let hook = if path == Path::ToNode { Hook::Input } else { Hook::Forward };
    if mode == Mode::Audit {
        let rules = exemptions.into_iter().chain([rule().follow_by(&to_chain, &[subject])]);
        return Chain::filter(to_chain.name, hook, filter::POLICY_AUDIT, rules);
    }

    let subjects = sets::subjects(path);
    let deny_subject = |rule: Rule, field| rule.in_set(&subjects, &[field]).then(denial(path.direction()));
    // The stamp is in the chain that checks policy, so that no packet is stamped without being checked.
    let mut rules = match path {
        Path::Ingress => vec![rule().add_stamp(stamp::INGRESS)],
        Path::Egress => vec![rule().add_stamp(stamp::EGRESS)],
        Path::ToNode => anonymous_clients(family),
    };
    rules.push(rule().not_in_set(&subjects, &[subject]).then(Verdict::Accept));
    rules.extend(exemptions);
    rules.extend([
        rule().follow_by(&to_chain, &[subject]),
        // Look up twice, since a lookup can miss an element that a commit is replacing.
        rule().follow_by(&to_chain, &[subject]),
        // Fail closed for a pod that is still a subject. When a table is deleted, its maps stop matching under a packet
        // in flight, and its sets do not.
        deny_subject(rule(), subject),
    ]);
    // With `br_netfilter`, the pods on another plugin's bridge find each other through the forward hook.
    if family == Family::V6 && path != Path::ToNode {
        rules.push(rule().neighbour_discovery().then(Verdict::Accept));
    }
    // The rules above need a conntrack entry, so deny a subject's packets that have none. Towards the node, deny only
    // invalid ones, since conntrack does not track neighbour discovery.
    rules.push(deny_subject(if path == Path::ToNode { rule().invalid() } else { rule().untracked() }, own));
    let priority = if path == Path::Ingress { filter::POLICY_INGRESS } else { filter::POLICY_EGRESS };
    Chain::filter(to_chain.name, hook, priority, rules)
}

/// `cache` is the address of the DNS cache.
fn input(family: Family, cache: Option<IpAddr>) -> Chain {
    let mut rules = Vec::new();
    if let Some(cache) = cache {
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            let query = Rule::new(family).in_range(Server, cache.into()).connection_protocol(protocol);
            let denied = query.ports(ServerPort, 53..=53).in_set(&DENIED_CACHE, &[Client, ConnectionProtocol]);
            rules.push(denied.then(denial(Direction::Egress)));
        }
    }
    // IPVS sends packets on from this hook, and so past the gates.
    rules.push(Rule::new(family).add_stamp(stamp::EGRESS | stamp::INGRESS));
    Chain::filter("input", Hook::Input, filter::POLICY_INGRESS, rules)
}

fn denial(direction: Direction) -> Verdict {
    Verdict::Goto(names::denial(direction))
}

/// Accepts the queries that we have redirected to the node. We redirect only those of pods that may reach the
/// cluster DNS.
fn steered_queries(family: Family, settings: Settings) -> Vec<Rule> {
    let forwarder = packet_path::forwarder(family);
    let port = forwarder.port();
    let forwarded = Rule::new(family).ports(Port, port..=port).in_range(Destination, forwarder.ip().into());
    let mut rules = Vec::new();
    if let Some(mark) = settings.dns_mark {
        rules.push(Rule::new(family).ports(Port, 53..=53).marked(mark).then(Verdict::Accept));
    }
    rules.push(forwarded.translated().then(Verdict::Accept));
    rules
}

/// A pod could get round its rules with a source that does not say which pod it is.
fn anonymous_clients(family: Family) -> Vec<Rule> {
    let ranges = family.ranges(&[family.unspecified().into(), IPV6_LINK_LOCAL]).into_iter();
    ranges
        .map(|range| drop_from_pod(from_pod(Rule::new(family).in_range(Source, range)).in_original_direction()))
        .collect()
}

fn from_pod(rule: Rule) -> Rule {
    rule.arrives_on(&format!("{POD_LINK_PREFIX}*"))
}

fn drop_from_pod(rule: Rule) -> Rule {
    rule.then(Verdict::Goto(names::FORGERY.into()))
}
