//! For each link whose replies could stray, a routing table, and a rule that sends the link's mark there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nodeweir_model::floating::{LinkRoute, MOST_STEERED_LINKS, Steering, stand_in_router};
use nodeweir_model::{Family, Mac};

use crate::error::optional;
use crate::netlink::address_family;
use crate::packet_path::link_mark;
use crate::route::FLOATING_PROTOCOL;
use crate::rule::is_like;
use crate::{Error, MAIN_TABLE, Neighbour, Netlink, Route, Target};

const TABLES: Range<u32> = 28416..28416 + MOST_STEERED_LINKS as u32;
/// Ahead of the rules by source that nodes with several uplinks have.
const PRIORITIES: [u32; 2] = [120, 121];

fn table(steering: &Steering) -> u32 {
    TABLES.start + u32::from(steering.number)
}

fn rules(steering: &Steering) -> [RuleMessage; 2] {
    use RuleAttribute::{FwMark, FwMask, Iifname, Priority, SuppressPrefixLen, Table};
    let marked = |mut attributes: Vec<RuleAttribute>| {
        attributes.extend([FwMark(link_mark::of_reply(steering.number)), FwMask(link_mark::FIELD)]);
        let mut message = RuleMessage::default();
        message.header.action = RuleAction::ToTable;
        message.header.family = address_family(steering.family);
        message.attributes = attributes;
        message
    };
    [
        // With `src_valid_mark`, which VPNs set, reverse-path filtering looks the endpoint up with the reply's mark, as
        // if it came from the link that the reply goes to.
        marked(vec![Iifname(steering.name.clone()), Table(MAIN_TABLE), SuppressPrefixLen(0), Priority(PRIORITIES[0])]),
        marked(vec![Table(table(steering)), Priority(PRIORITIES[1])]),
    ]
}

fn is_ours(rule: &RuleMessage) -> bool {
    let has = |attribute| rule.attributes.contains(&attribute);
    has(RuleAttribute::FwMask(link_mark::FIELD)) && PRIORITIES.into_iter().any(|it| has(RuleAttribute::Priority(it)))
}

/// Until the stand-in's MAC is learnt, replies wait in that neighbour's queue, which keeps them for 3 s.
fn routes(steering: &Steering) -> impl Iterator<Item = Route> {
    let &Steering { link, family, .. } = steering;
    let gateway = Some(steering.router.unwrap_or(stand_in_router(family)));
    let default = LinkRoute { destination: family.everything(), gateway, link };
    // Of several routes to one destination, the first is the one that the kernel uses.
    let distinct: BTreeMap<_, _> =
        steering.routes.iter().copied().chain([default]).rev().map(|it| (it.destination, it)).collect();
    let table = table(steering);
    distinct.into_values().map(move |LinkRoute { destination, gateway, link }| {
        let target = gateway.map_or(Target::Link(link), |address| Target::Gateway { address, link });
        Route { protocol: FLOATING_PROTOCOL, table, ..Route::new(destination, target) }
    })
}

impl Netlink {
    /// `learnt` has the MACs of the routers that no route names. Returns the number of rules that it has removed.
    pub fn steer_replies(&mut self, all: &[Steering], learnt: &BTreeMap<(u32, Family), Mac>) -> Result<usize, Error> {
        let found = self.routes_of_all_tables()?.map(|whole| whole.route);
        let found =
            BTreeSet::from_iter(found.filter(|it| it.protocol == FLOATING_PROTOCOL && TABLES.contains(&it.table)));
        let mut wanted = BTreeSet::new();
        for steering in all {
            let router = learnt.get(&(steering.link, steering.family)).filter(|_| steering.router.is_none());
            if let Some(&mac) = router {
                self.set_neighbour(steering.link, Neighbour::Gateway { ip: stand_in_router(steering.family), mac })?;
            }
            wanted.extend(routes(steering));
        }
        for &route in wanted.difference(&found) {
            self.replace_route(route)?;
        }
        for &stale in found.difference(&wanted) {
            self.delete_route(stale)?;
            let ip = stand_in_router(Family::of(stale.destination.addr()));
            if let Target::Gateway { address, link } = stale.target
                && address == ip
                && wanted.iter().all(|route| route.target != stale.target)
            {
                self.delete_neighbour(link, Neighbour::Gateway { ip, mac: Mac::default() })?;
            }
        }
        self.set_steering_rules(Vec::from_iter(all.iter().flat_map(rules)))
    }

    /// The MAC that an earlier agent has learnt for the link's router.
    pub fn learnt_router(&mut self, link: u32, family: Family) -> Result<Option<Mac>, Error> {
        Ok(self.neighbours(link)?.into_iter().find_map(|neighbour| match neighbour {
            Neighbour::Gateway { ip, mac } if ip == stand_in_router(family) => Some(mac),
            _ => None,
        }))
    }

    fn set_steering_rules(&mut self, wanted: Vec<RuleMessage>) -> Result<usize, Error> {
        let mut found = self.all_rules()?;
        found.retain(is_ours);
        for missing in wanted.iter().filter(|rule| !found.iter().any(|it| is_like(it, rule))) {
            self.ask("add a routing rule for replies", NewRule(missing.clone()), NLM_F_CREATE | NLM_F_EXCL)?;
        }
        found.retain(|it| !wanted.iter().any(|rule| is_like(it, rule)));
        let count = found.len();
        for stale in found {
            optional(self.ask("delete a routing rule for replies", DelRule(stale), 0))?;
        }
        Ok(count)
    }
}
