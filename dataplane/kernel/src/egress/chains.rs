//! The table's rules. A packet's mark names its lane from the verdict until it has left with the right source.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nodeweir_ebpf_common::backstop::stamp;
use nodeweir_link::packet_path::egress_mark::{ANSWER, FIELD, KIND, KIND_FIELD, UNJUDGED, of_lane};
use nodeweir_link::packet_path::{dnat, egress, snat};
use nodeweir_model::drops::Cause;
use nodeweir_model::egress::tunnel::{self, LINK};
use nodeweir_model::egress::{Fate, Lane, Plan, Profile, Way};
use nodeweir_model::{Family, Protocol};

use super::causes;
use super::sets::{NODES, PEERS, PROFILES, SELECTED, profile_chain};
use crate::drops::Drops;
use crate::nft::Field::{Addressed, Destination, Port, Presented, Source};
use crate::nft::{Chain, Hook, Rule, Set, Verdict};

const FROM_POD: &str = "from-pod";
const FROM_TUNNEL: &str = "from-tunnel";
const TO_END: &str = "to-tunnel-end";
const OF_LANE: &str = "of-lane";
const USUAL_WAY: &str = "usual-way";
const INTO_TUNNEL: &str = "into-tunnel";

pub struct Rules<'a> {
    pub family: Family,
    pub plan: &'a Plan,
    pub inside: Set<'a>,
}

fn goto(chain: impl Into<String>) -> Verdict {
    Verdict::Goto(chain.into())
}

fn stop(cause: Cause) -> Verdict {
    goto(stop_chain(cause))
}

fn stop_chain(cause: Cause) -> String {
    format!("stop-{}", cause.name)
}

fn lane_chain(lane: &Lane) -> String {
    format!("lane-{}", lane.number)
}

fn service_chain(number: u8) -> String {
    format!("serve-{number}")
}

impl Rules<'_> {
    fn rule(&self) -> Rule {
        Rule::new(self.family)
    }

    /// `None` in the family that the tunnel's outer packets do not have.
    fn of_end(&self, field: crate::nft::Field) -> Option<Rule> {
        self.family.has(self.plan.end).then(|| self.rule().in_range(field, self.plan.end.into()))
    }

    fn held(&self) -> impl Iterator<Item = (IpAddr, u8)> {
        self.plan.held().filter(|it| self.family.has(it.0)).map(|(address, number, _)| (address, number))
    }

    pub fn all(&self) -> Vec<Chain> {
        let mut chains = self.hooks();
        chains.extend([self.of_selected_pods(), self.of_tunnel(), self.usual_way(), self.of_lane()]);
        chains.extend([self.at_end(), self.entering_tunnel()]);
        let profiles = self.plan.pods.iter().filter(|(ip, _)| self.family.has(**ip)).map(|(_, profile)| profile);
        chains.extend(BTreeSet::from_iter(profiles).into_iter().map(|profile| self.profile(profile)));
        chains.extend(self.plan.lanes.iter().filter(|it| self.family.has(*it.0)).map(|(_, lane)| self.lane(lane)));
        chains.extend(self.held().map(|(_, number)| self.service(number)));
        let drop = |cause| [Drops::report(self.rule(), cause), self.rule().then(Verdict::Drop)];
        chains.extend([causes::STRAY, Cause::INVALID_PACKET].map(|cause| Chain::plain(stop_chain(cause), drop(cause))));
        for cause in [causes::NO_GATEWAY, causes::NO_ADDRESS, causes::UNPLACED] {
            // A packet that has only missed the map during a commit must not end its connection.
            let old = if cause == causes::UNPLACED { self.rule().unconfirmed() } else { self.rule().not_invalid() };
            let refusal = old.lacks_syn().then(stop(causes::MOVED));
            chains.push(Chain::plain(stop_chain(cause), [refusal].into_iter().chain(drop(cause))));
        }
        let refusal = [Drops::report(self.rule(), causes::MOVED), self.rule().reset(), self.rule().then(Verdict::Drop)];
        chains.push(Chain::plain(stop_chain(causes::MOVED), refusal));
        chains
    }

    fn hooks(&self) -> Vec<Chain> {
        let rule = || self.rule();
        let mut verdicts = vec![
            rule().arrives_on(LINK).then(goto(FROM_TUNNEL)),
            rule().in_set(&SELECTED, &[Source]).then(goto(FROM_POD)),
            rule().has_connection_mark_field(KIND_FIELD, KIND).then(goto(OF_LANE)),
            rule().has_mark_field(FIELD, UNJUDGED).clear_mark(FIELD),
        ];
        verdicts.extend(self.of_end(Destination).map(|rule| rule.then(goto(TO_END))));
        // The pod's node has translated its packet already, and no hostPort may capture what agents send each other.
        let of_peers = self.of_end(Destination).map(|rule| rule.in_set(&PEERS, &[Source]));
        let untranslated = of_peers.into_iter().chain([rule().arrives_on(LINK)]).map(Rule::keep_destination);
        let outer = self.of_end(Source).map(|rule| rule.protocol(Protocol::Udp));
        let untracked = outer.into_iter().chain([rule().has_mark_field(FIELD, ANSWER)]).map(Rule::untrack);
        vec![
            Chain::filter("verdicts", Hook::Prerouting, egress::VERDICTS, verdicts),
            Chain::nat("untranslated", Hook::Prerouting, dnat::EGRESS_TUNNEL, untranslated),
            Chain::filter("untracked", Hook::Output, egress::UNTRACKED, untracked),
            Chain::route("own-answers", egress::VERDICTS, self.own_answers()),
            Chain::nat("sources", Hook::Postrouting, snat::EGRESS, self.sources()),
            Chain::filter("departure", Hook::Postrouting, egress::DEPARTURE, self.departure()),
        ]
    }

    /// The node's own refusals and errors take their connection's way, and get its source.
    fn own_answers(&self) -> Vec<Rule> {
        let lanes = self.plan.lanes.iter().filter(|it| self.family.has(*it.0)).map(|(_, lane)| of_lane(lane.number));
        let to_server = |mark| {
            self.rule().has_connection_mark_field(FIELD, mark).in_original_direction().set_mark_field(FIELD, mark)
        };
        let for_other_node = |(address, number): (IpAddr, u8)| {
            let rule = self.rule().has_connection_mark_field(FIELD, ANSWER).in_original_direction();
            rule.in_range(Presented, address.into()).set_mark_field(FIELD, of_lane(number))
        };
        let to_other_node = self.answer_to_other_node().set_mark_field(FIELD, ANSWER);
        lanes.map(to_server).chain(self.held().map(for_other_node)).chain([to_other_node]).collect()
    }

    fn answer_to_other_node(&self) -> Rule {
        self.rule().has_connection_mark_field(FIELD, ANSWER).in_reply_direction()
    }

    fn sources(&self) -> Vec<Rule> {
        // With a new port, a new connection never meets the entry that an old one has left at the gateway.
        let into_tunnel = self.rule().leaves_on(LINK).keep_source_with_new_port();
        let from_here =
            self.held().map(|(it, number)| self.rule().has_mark_field(FIELD, of_lane(number)).translate_source_to(it));
        [into_tunnel].into_iter().chain(from_here).collect()
    }

    /// The last word on every packet that has a lane, whatever conntrack or a route has done to it.
    fn departure(&self) -> Vec<Rule> {
        let rule = || self.rule();
        let has_no_lane = || rule().lacks_mark_field(KIND_FIELD, KIND);
        let own = self.plan.held().filter(|(address, _, exit)| exit.is_own && self.family.has(*address));
        let masqueraded = own.map(|(it, ..)| rule().in_range(Source, it.into()).forwarded().in_original_direction());
        let unselected = masqueraded.map(|rule| rule.lacks_connection_mark_field(KIND_FIELD, KIND));
        let mut rules = Vec::from_iter(unselected.map(|rule| rule.then(stop(causes::STRAY))));
        rules.extend([has_no_lane().then(Verdict::Accept), rule().leaves_on(LINK).then(goto(INTO_TUNNEL))]);
        // Outside the tunnel, a server's packet could make an entry on the pod's node, and the pod's would pass for
        // answers to it.
        rules.push(rule().has_mark_field(FIELD, ANSWER).forwarded().then(stop(causes::STRAY)));
        rules.push(self.release(rule().has_mark_field(FIELD, ANSWER)));
        for (address, number) in self.held() {
            rules.push(self.release(rule().has_mark_field(FIELD, of_lane(number)).in_range(Source, address.into())));
        }
        rules.push(rule().then(stop(causes::STRAY)));
        rules
    }

    /// The outer packet would inherit the mark.
    fn release(&self, rule: Rule) -> Rule {
        rule.clear_mark(FIELD).then(Verdict::Accept)
    }

    fn entering_tunnel(&self) -> Chain {
        let headers = if self.family == Family::V4 { 40 } else { 60 };
        let segment_size = u16::try_from(self.plan.mtu - headers).unwrap_or(u16::MAX);
        let own_pods = self.family.ranges(&self.plan.own_ranges).into_iter().map(|it| self.rule().in_range(Source, it));
        let mut rules = vec![self.rule().limit_segment_size(segment_size)];
        rules.extend(own_pods.chain([self.rule().has_mark_field(FIELD, ANSWER)]).map(|rule| self.release(rule)));
        rules.push(self.rule().then(stop(causes::STRAY)));
        Chain::plain(INTO_TUNNEL, rules)
    }

    /// Only other Nodes may send to the tunnel and the agent. The stamp stays with the packet inside.
    fn at_end(&self) -> Chain {
        let of_tunnel = self.rule().protocol(Protocol::Udp).ports(Port, self.plan.port..=self.plan.port);
        let of_peer = of_tunnel.vxlan(tunnel::NETWORK_ID).untranslated();
        let stranger = self.rule().protocol(Protocol::Udp).not_in_set(&PEERS, &[Source]);
        Chain::plain(TO_END, [stranger.then(stop(causes::STRAY)), of_peer.replace_priority(stamp::EGRESS_TUNNEL)])
    }

    fn of_selected_pods(&self) -> Chain {
        let rule = || self.rule();
        let api_server = self.plan.inside.api_server.iter().filter(|ip| self.family.has(**ip));
        let mut unaffected = vec![
            rule().in_set(&self.inside, &[Destination]),
            // A client outside has reached the pod, and expects the answer from the address that it has asked.
            rule().in_reply_direction(),
            rule().in_set(&NODES, &[Destination]),
            rule().local(Destination),
        ];
        unaffected.extend(api_server.map(|&ip| rule().in_range(Addressed, ip.into())));
        let mut rules = Vec::from_iter(unaffected.into_iter().map(|rule| rule.then(goto(USUAL_WAY))));
        // Look up twice, since a lookup can miss an element that a commit is replacing.
        rules.extend([rule().follow_by(&PROFILES, &[Source]), rule().follow_by(&PROFILES, &[Source])]);
        rules.push(rule().then(stop(causes::UNPLACED)));
        Chain::plain(FROM_POD, rules)
    }

    fn usual_way(&self) -> Chain {
        let had_lane = self.rule().has_connection_mark_field(KIND_FIELD, KIND).then(goto(OF_LANE));
        Chain::plain(USUAL_WAY, [had_lane, self.rule().has_mark_field(FIELD, UNJUDGED).clear_mark(FIELD)])
    }

    /// For the packets of a connection that has begun in a lane, if they are neither steered nor from the tunnel.
    fn of_lane(&self) -> Chain {
        let rules = [
            self.answer_to_other_node().set_mark_field(FIELD, ANSWER).then(Verdict::Accept),
            self.rule().in_reply_direction().then(Verdict::Accept),
            self.rule().then(stop(causes::MOVED)),
        ];
        Chain::plain(OF_LANE, rules)
    }

    fn profile(&self, profile: &Profile) -> Chain {
        let verdict = |fate| match fate {
            Fate::LeavesAs(address) => {
                self.plan.lanes.get(&address).map_or(stop(causes::NO_GATEWAY), |lane| goto(lane_chain(lane)))
            }
            Fate::NoAddress => stop(causes::NO_ADDRESS),
            Fate::Unplaced => stop(causes::UNPLACED),
        };
        let by_range = profile.0.iter().map(|&(range, it)| self.rule().in_range(Destination, range).then(verdict(it)));
        Chain::plain(profile_chain(profile), by_range.chain([self.rule().then(goto(USUAL_WAY))]))
    }

    /// The rules by which a connection gets a lane, and keeps it. `connection_mark` says where it has come from.
    fn enter(&self, number: u8, connection_mark: u32) -> Vec<Rule> {
        // The mark comes first, since a refusal needs it to find its way back.
        let mut rules = vec![self.rule().unconfirmed().set_connection_mark_field(FIELD, connection_mark)];
        rules.push(self.rule().untracked().then(stop(Cause::INVALID_PACKET)));
        // No other gateway or address can carry a TCP connection on, and the server's firewall may not say so.
        rules.push(self.rule().unconfirmed().lacks_syn().then(stop(causes::MOVED)));
        let of_this_lane = self.rule().has_connection_mark_field(FIELD, connection_mark).in_original_direction();
        rules.push(of_this_lane.set_mark_field(FIELD, of_lane(number)).then(Verdict::Accept));
        rules.push(self.rule().then(stop(causes::MOVED)));
        rules
    }

    fn lane(&self, lane: &Lane) -> Chain {
        let rules = match lane.way {
            Way::Nowhere => vec![self.rule().then(stop(causes::NO_GATEWAY))],
            Way::Tunnel(_) | Way::Here(_) => self.enter(lane.number, of_lane(lane.number)),
        };
        Chain::plain(lane_chain(lane), rules)
    }

    fn service(&self, number: u8) -> Chain {
        Chain::plain(service_chain(number), [self.rule().take_for_host()].into_iter().chain(self.enter(number, ANSWER)))
    }

    fn of_tunnel(&self) -> Chain {
        let rule = || self.rule();
        let unstamped = rule().lacks_priority(stamp::EGRESS_TUNNEL).lacks_priority(stamp::EGRESS_TUNNEL_SEEN);
        let mut rules = vec![unstamped.then(stop(causes::STRAY)), rule().replace_priority(stamp::EGRESS_TUNNEL_SEEN)];
        // An answer must not make an entry, or the pod's packets would pass for answers.
        for range in self.family.ranges(&self.plan.own_ranges) {
            let answer = rule().in_range(Destination, range).in_reply_direction();
            rules.push(self.release(answer.has_connection_mark_field(KIND_FIELD, KIND)));
        }
        for (address, number) in self.held() {
            let request = rule().addressed_to_mac(tunnel::request_mac(self.plan.end, address));
            rules.push(request.then(goto(service_chain(number))));
        }
        rules.push(rule().then(stop(causes::STRAY)));
        Chain::plain(FROM_TUNNEL, rules)
    }
}
