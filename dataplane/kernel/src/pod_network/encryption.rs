//! The rules that keep pods' packets inside WireGuard.
//!
//! Routes take them there if they are for a pod range. A Node's own address also carries the hosts' traffic, and
//! WireGuard's itself, so a mark picks out the packets that belong to pods.
//!
//! A NAT in front of the node cannot translate what is inside WireGuard, so the rules do that for it.

use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_link::packet_path::tunnel_mark::{FIELD, WIREGUARD, WIREGUARD_AGAIN};
use nodeweir_link::packet_path::{snat, wireguard};
use nodeweir_model::pod_network::EncryptionInputs;
use nodeweir_model::pod_network::wireguard::LINK;
use nodeweir_model::{Family, POD_LINK_PREFIX, Protocol, egress};

use super::ranges::SEALED_NODES;
use crate::nft::Field::{Destination, Port, Source};
use crate::nft::{Chain, Hook, Ranges, Rule, Verdict};

/// The chain that counts and drops the packets that are outside WireGuard, but belong inside.
pub const UNENCRYPTED: &str = "unencrypted-packet";

pub struct EncryptionRules<'a> {
    family: Family,
    port: u16,
    nat: Option<(IpAddr, IpAddr)>,
    sealed_ranges: &'a Ranges,
}

impl<'a> EncryptionRules<'a> {
    pub fn new(
        family: Family,
        &EncryptionInputs { port, nat, .. }: &EncryptionInputs,
        sealed_ranges: &'a Ranges,
    ) -> Self {
        Self { family, port, nat, sealed_ranges }
    }

    /// WireGuard has checked the sources of its own packets. A pod's are left to the checks that follow.
    pub fn source_checks(&self) -> Vec<Rule> {
        let arrives = || self.rule().arrives_on(LINK);
        let mut rules = Vec::new();
        if let Some((public, private)) = self.nat {
            rules.push(arrives().in_range(Destination, public.into()).rewrite(Destination, private));
        }
        rules.push(arrives().then(Verdict::Accept));
        let claims_range =
            self.rule().in_set(&self.sealed_ranges.set(), &[Source]).does_not_arrive_on(egress::tunnel::LINK);
        rules.push(claims_range.does_not_arrive_on(&pod_links()).then(Verdict::Goto(UNENCRYPTED.into())));
        rules
    }

    /// The chain that chooses sources. `leaves_cluster` matches the packets of pods that get the node's address.
    pub fn translations(&self, leaves_cluster: Rule, own_address: Option<IpAddr>, own_range: IpNet) -> Chain {
        let own_address = self.nat.map(|(_, private)| private).or(own_address);
        // The peer accepts only this node's pod range and its address as sources.
        let foreign_source = || self.rule().leaves_on(LINK).not_in_range(Source, own_range);
        let mut rules = Vec::new();
        // Towards a Node, use the same source as outside WireGuard, so that connections survive a switch.
        if let Some(address) = own_address {
            rules.push(leaves_cluster.leaves_on(LINK).translate_source_to(address));
            rules.push(foreign_source().in_set(&SEALED_NODES, &[Destination]).translate_source_to(address));
        }
        rules.push(foreign_source().masquerade());
        Chain::nat("wireguard-postrouting", Hook::Postrouting, snat::WIREGUARD, rules)
    }

    /// `forged` is the chain that drops forged tunnel packets.
    pub fn chains(&self, forged: String) -> Vec<Chain> {
        let mark = |rule: Rule| rule.set_mark_field(FIELD, WIREGUARD).then(Verdict::Accept);
        let mark_again =
            |rule: Rule| rule.arrives_on(LINK).set_mark_field(FIELD, WIREGUARD_AGAIN).then(Verdict::Accept);
        let to_others = || self.rule().not_in_set(&SEALED_NODES, &[Destination]).then(Verdict::Accept);
        let came_encrypted = || self.rule().has_connection_mark_field(FIELD, WIREGUARD);
        let from_node = || self.rule().arrives_on(LINK).in_set(&SEALED_NODES, &[Source]);
        // Conntrack takes a pod's packets for replies if it has lost the entry, and this host has spoken first.
        let arrival = [from_node().in_original_direction(), from_node().untranslated()];
        let arrival = arrival.map(|rule| rule.set_connection_mark_field(FIELD, WIREGUARD));
        let steering = [
            // wg-quick copies a connection's mark to its packets, even to those that have just left WireGuard.
            self.rule().has_mark_field(FIELD, WIREGUARD).clear_mark(FIELD),
            to_others(),
            mark_again(came_encrypted().in_reply_direction()),
            mark(came_encrypted().in_reply_direction()),
            // A host has reached one of our NodePorts or hostPorts outside WireGuard, and expects the answer there.
            self.rule().in_reply_direction().translated().then(Verdict::Accept),
            // Drop packets to WireGuard's port, which masquerading could give the ports of WireGuard's own flow.
            self.rule()
                .protocol(Protocol::Udp)
                .ports(Port, self.port..=self.port)
                .in_original_direction()
                .then(Verdict::Goto(forged)),
            mark(self.rule().arrives_on(&pod_links())),
            // The second hop of a Service whose endpoint is on the host's network.
            mark_again(self.rule().translated()),
            mark(self.rule().translated()),
        ];
        let guard = [
            self.rule().leaves_on(LINK).then(Verdict::Accept),
            // Its outer packets come by here again.
            self.rule().leaves_on(egress::tunnel::LINK).then(Verdict::Accept),
            self.rule().in_set(&self.sealed_ranges.set(), &[Destination]).then(Verdict::Goto(UNENCRYPTED.into())),
            self.rule().has_mark_field(FIELD, WIREGUARD).then(Verdict::Goto(UNENCRYPTED.into())),
            self.rule().has_mark_field(FIELD, WIREGUARD_AGAIN).arrives_on(LINK).then(Verdict::Goto(UNENCRYPTED.into())),
        ];
        let mut chains = vec![
            Chain::filter("wireguard-arrival", Hook::Prerouting, wireguard::ARRIVAL, arrival),
            Chain::filter("wireguard-prerouting", Hook::Prerouting, wireguard::STEERING, steering),
            Chain::route("wireguard-output", wireguard::STEERING, [to_others(), mark(came_encrypted())]),
            Chain::filter("wireguard-guard", Hook::Postrouting, wireguard::GUARD, guard),
        ];
        if let Some((public, private)) = self.nat {
            let rule = self.rule().leaves_on(LINK).in_range(Source, private.into()).rewrite(Source, public);
            chains.push(Chain::filter("wireguard-departure", Hook::Postrouting, wireguard::DEPARTURE, [rule]));
        }
        chains
    }

    fn rule(&self) -> Rule {
        Rule::new(self.family)
    }
}

fn pod_links() -> String {
    format!("{POD_LINK_PREFIX}*")
}
