//! The floating addresses' table of one family. For IPv4, a table of the same name in the family `arp` goes with it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_link::floating::{ARP_EVICTION, ICMPV6_EVICTION, NEIGHBOUR_SOLICITATION};
use nodeweir_link::packet_path::{floating, link_mark};
use nodeweir_model::floating::Steering;
use nodeweir_model::{Family, Mac};

use crate::nft::Field::{self, ArpSender, Destination, Link, Solicited, Source, SourceMac};
use crate::nft::{Batch, Chain, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-floating";

const HELD: Set = Set::new("held", &[Destination], Holds::Keys);
const ANSWERED: Set = Set::new("answered", &[Link, Destination], Holds::Keys);
const EVICTED: Set = Set { limit: Some(1 << 18), ..Set::new("evicted", &[Destination], Holds::Records) };
const STEERED: Set = Set::new("steered", &[Link, Destination], Holds::Keys);
const ROUTERS: Set = Set { limit: Some(1 << 10), ..Set::new("routers", &[Link, SourceMac, Source], Holds::Records) };

/// An eviction lasts until an agent ends it.
const EVICTION_SECONDS: u32 = 1000 * 24 * 3600;
const ROUTER_SECONDS: u32 = 30;

/// Each address comes after the index of its link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content {
    /// Those that this node answers for.
    pub held: BTreeSet<(u32, IpAddr)>,
    /// All on the links of `steerings`, since clients may go on sending to a node that has given an address away.
    pub steered: BTreeSet<(u32, IpAddr)>,
    pub steerings: Vec<Steering>,
}

impl Content {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.steerings.is_empty()
    }
}

/// After an error the table is in an unknown state: drop this value and load again.
pub struct FloatingTable {
    nftables: Nftables,
    table: TableId,
    content: Content,
}

impl FloatingTable {
    pub fn load(nftables: Nftables, family: Family, content: Content) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let sets = [HELD, ANSWERED, EVICTED, STEERED, ROUTERS];
        nftables.replace(table, &sets, &chains(family, &content.steerings), |batch| {
            write(batch, &Content::default(), &content);
        })?;
        if family == Family::V4 {
            let mut batch = Batch::for_arp(TABLE);
            batch.delete_table();
            batch.add_table();
            batch.add_set(&ANSWERED);
            batch.add_set(&EVICTED);
            batch.add_chains(&[Chain::arp_input("evictions", eviction_rules(family))]);
            write_answers(&mut batch, &Content::default(), &content);
            nftables.commit(batch)?;
        }
        Ok(Self { nftables, table, content })
    }

    /// It also ends all evictions.
    pub fn update(&mut self, content: Content) -> Result<(), Error> {
        if content.steerings != self.content.steerings {
            *self = Self::load(self.nftables.clone(), self.table.family, content)?;
            return Ok(());
        }
        let old = std::mem::replace(&mut self.content, content);
        if self.table.family == Family::V4 {
            let mut batch = Batch::for_arp(TABLE);
            write_answers(&mut batch, &old, &self.content);
            self.nftables.commit(batch)?;
        }
        let mut batch = Batch::new(self.table);
        write(&mut batch, &old, &self.content);
        self.nftables.commit(batch)
    }

    pub fn content(&self) -> &Content {
        &self.content
    }

    /// The machines that have lately brought clients from beyond the link's subnets, each with the number of those.
    pub fn routers(&self, link: u32) -> Result<BTreeMap<Mac, usize>, Error> {
        let mut seen = BTreeMap::new();
        self.nftables.elements(self.table, &ROUTERS, |key, _| {
            if let Some(&mac) = key.strip_prefix(&link.to_ne_bytes()).and_then(<[u8]>::first_chunk) {
                *seen.entry(Mac(mac)).or_default() += 1;
            }
        })?;
        Ok(seen)
    }

    /// Says whether there was such a table.
    pub fn remove_arp_table(nftables: &Nftables) -> Result<bool, Error> {
        let exists = nftables.active_tables(libc::NFPROTO_ARP as u8)?.iter().any(|name| name == TABLE);
        let mut batch = Batch::for_arp(TABLE);
        if exists {
            batch.delete_table();
        }
        nftables.commit(batch).map(|()| exists)
    }

    /// Tries the rules, and changes nothing.
    pub fn is_supported(nftables: &Nftables) -> Result<(), Error> {
        let mut batch = Batch::for_arp(crate::nft::TRIAL);
        batch.add_table();
        batch.add_chains(&[Chain::arp_input("evictions", [])]);
        nftables.dry_run(batch)
    }
}

fn chains(family: Family, steerings: &[Steering]) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let refuse_held = || [rule().in_set(&HELD, HELD.key).then(Verdict::Goto("refuse".into()))];
    let mut chains = vec![
        // What no Service has translated would otherwise circle on the loopback link, or go back to the network.
        Chain::filter("forward", Hook::Forward, floating::FILTER, refuse_held()),
        Chain::nat("output", Hook::Output, floating::OUTPUT_GUARD, refuse_held()),
        refusal(family),
    ];
    if family == Family::V6 {
        chains.push(Chain::filter("evictions", Hook::Input, floating::FILTER, eviction_rules(family)));
    }
    if !steerings.is_empty() {
        let mark_reply = |steering: &Steering| {
            let of_link = rule().has_connection_mark_field(link_mark::FIELD, link_mark::of_connection(steering.number));
            of_link.in_reply_direction().set_mark_field(link_mark::FIELD, link_mark::of_reply(steering.number))
        };
        chains.extend([
            Chain::nat("arrival", Hook::Prerouting, floating::ARRIVAL, steerings.iter().flat_map(arrival_rules)),
            Chain::filter("replies", Hook::Prerouting, floating::REPLIES, steerings.iter().map(mark_reply)),
            Chain::route("own-replies", floating::REPLIES, steerings.iter().map(mark_reply)),
        ]);
    }
    chains
}

/// Answers as a host does for a closed port.
pub(crate) fn refusal(family: Family) -> Chain {
    let rule = || Rule::new(family);
    Chain::plain("refuse", [rule().invalid().then(Verdict::Drop), rule().reset(), rule().port_unreachable()])
}

fn arrival_rules(steering: &Steering) -> Vec<Rule> {
    let arrival = Rule::new(steering.family).arrives_on_index(steering.link).in_set(&STEERED, STEERED.key);
    let mut rules =
        vec![arrival.clone().set_connection_mark_field(link_mark::FIELD, link_mark::of_connection(steering.number))];
    if steering.router.is_none() {
        let subnets: Vec<IpNet> =
            steering.routes.iter().filter(|it| it.gateway.is_none()).map(|it| it.destination).collect();
        let from_afar = subnets.into_iter().fold(arrival, |rule, subnet| rule.not_in_range(Source, subnet));
        rules.push(from_afar.record(&ROUTERS, ROUTERS.key, ROUTER_SECONDS));
    }
    rules
}

/// With these, the kernel stops answering when another node takes over, even while no agent runs.
fn eviction_rules(family: Family) -> [Rule; 2] {
    const ARP_REQUEST: u16 = 1;
    let rule = || Rule::new(family);
    let (eviction, sender, question): (Rule, Field, Rule) = match family {
        Family::V4 => (rule().arp_operation(ARP_EVICTION), ArpSender, rule().arp_operation(ARP_REQUEST)),
        Family::V6 => {
            let eviction = rule().unrouted().icmpv6_type(ICMPV6_EVICTION);
            (eviction, Source, rule().icmpv6_type(NEIGHBOUR_SOLICITATION))
        }
    };
    [
        eviction.in_set(&ANSWERED, &[Link, sender]).record(&EVICTED, &[sender], EVICTION_SECONDS),
        question.in_set(&EVICTED, &[Solicited]).then(Verdict::Drop),
    ]
}

fn write(batch: &mut Batch, old: &Content, new: &Content) {
    let addresses = |content: &Content| BTreeSet::from_iter(content.held.iter().map(|&(_, address)| address));
    batch.change_keys(&HELD, &addresses(old), &addresses(new), |&address| address.into());
    batch.harmless(|batch| batch.change_keys(&STEERED, &old.steered, &new.steered, on_link));
    write_answers(batch, old, new);
}

fn write_answers(batch: &mut Batch, old: &Content, new: &Content) {
    batch.harmless(|batch| {
        batch.change_keys(&ANSWERED, &old.held, &new.held, on_link);
        batch.flush_set(EVICTED.name);
    });
}

fn on_link(&(link, address): &(u32, IpAddr)) -> Value {
    Value::EMPTY.number(link).ip(address)
}
