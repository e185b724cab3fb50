//! Routing rules.

use std::collections::BTreeSet;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nodeweir_model::Family;
use nodeweir_model::pod_network::wireguard;

use crate::error::{allow_existing, optional};
use crate::netlink::address_family;
use crate::packet_path::tunnel_mark;
use crate::route::{EGRESS_PROTOCOL, MAIN_TABLE};
use crate::{Error, Netlink};

/// "nw" in ASCII.
pub(crate) const NODES_TABLE: u32 = 0x6e77;
pub(crate) const MARKED_TABLE: u32 = NODES_TABLE + 1;

/// One of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoutingRule {
    /// Packets from this range that are marked for VXLAN look in [`NODES_TABLE`] first.
    Source(IpNet),
    /// Packets that are marked for WireGuard look in [`MARKED_TABLE`] first.
    Marked(Family),
}

impl std::fmt::Display for RoutingRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Source(range) => write!(f, "routing rule for {range}"),
            Self::Marked(family) => write!(f, "routing rule for WireGuard ({family})"),
        }
    }
}

impl RoutingRule {
    /// The rule of which the message is a part.
    pub(crate) fn read(message: &RuleMessage) -> Option<Self> {
        let family = Family::ALL.into_iter().find(|&family| address_family(family) == message.header.family)?;
        let source = message.attributes.iter().find_map(|attribute| match *attribute {
            RuleAttribute::Source(ip) => IpNet::new(ip, message.header.src_len).ok(),
            _ => None,
        });
        let rule = source.map_or(Self::Marked(family), Self::Source);
        rule.messages().iter().any(|part| is_like(message, part)).then_some(rule)
    }

    fn messages(self) -> Vec<RuleMessage> {
        use RuleAttribute::{FwMark, FwMask, Iifname, Priority, Source, Table};
        let marked = |family, mark, mut attributes: Vec<RuleAttribute>| {
            attributes.extend([FwMark(mark), FwMask(tunnel_mark::FIELD)]);
            let mut message = RuleMessage::default();
            message.header.action = RuleAction::ToTable;
            message.header.family = address_family(family);
            message.attributes = attributes;
            message
        };
        let from_link = || Iifname(wireguard::LINK.into());
        match self {
            Self::Source(range) => {
                let attributes = vec![Source(range.network()), Table(NODES_TABLE), Priority(NODES_TABLE)];
                let mut message = marked(Family::of(range.addr()), tunnel_mark::VXLAN, attributes);
                message.header.src_len = range.prefix_len();
                vec![message]
            }
            // Ahead of the rules by source that nodes with several uplinks have.
            Self::Marked(family) => vec![
                // With `src_valid_mark`, which VPNs set, reverse-path filtering looks a packet's source up with its
                // mark, as if it came from the link that the packet goes to.
                marked(family, tunnel_mark::WIREGUARD, vec![from_link(), Table(MAIN_TABLE), Priority(118)]),
                marked(family, tunnel_mark::WIREGUARD_AGAIN, vec![from_link(), Table(MARKED_TABLE), Priority(119)]),
                marked(family, tunnel_mark::WIREGUARD, vec![Table(MARKED_TABLE), Priority(119)]),
            ],
        }
    }
}

pub(crate) fn is_egress_rule(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(EGRESS_PROTOCOL.into()))
}

/// The kernel adds attributes of its own.
pub(crate) fn is_like(found: &RuleMessage, ours: &RuleMessage) -> bool {
    found.header.family == ours.header.family && ours.attributes.iter().all(|it| found.attributes.contains(it))
}

/// Those of our rules of which every part is there.
fn whole_rules(all: &[RuleMessage]) -> Vec<RoutingRule> {
    let is_whole = |rule: &RoutingRule| rule.messages().iter().all(|part| all.iter().any(|it| is_like(it, part)));
    BTreeSet::from_iter(all.iter().filter_map(RoutingRule::read)).into_iter().filter(is_whole).collect()
}

/// A rule in a pod: packets that match look in `table`.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub priority: u32,
    /// Of the same family as `destination`.
    pub source: IpNet,
    pub destination: IpNet,
    pub table: u32,
}

impl std::fmt::Display for Lookup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "routing rule from {} to {}", self.source, self.destination)
    }
}

impl Lookup {
    fn message(self) -> RuleMessage {
        use RuleAttribute::{Destination, Priority, Source, Table};
        let mut message = RuleMessage::default();
        let Self { priority, source, destination, table } = self;
        message.header.action = RuleAction::ToTable;
        message.header.family = address_family(Family::of(source.addr()));
        message.header.src_len = source.prefix_len();
        message.header.dst_len = destination.prefix_len();
        message.attributes =
            vec![Source(source.network()), Destination(destination.network()), Table(table), Priority(priority)];
        message
    }
}

impl Netlink {
    /// Succeeds if the rule is already there.
    pub fn add_lookup(&mut self, rule: Lookup) -> Result<(), Error> {
        allow_existing(self.ask(format_args!("add a {rule}"), NewRule(rule.message()), NLM_F_CREATE | NLM_F_EXCL))
    }

    pub fn delete_lookup(&mut self, rule: Lookup) -> Result<(), Error> {
        optional(self.ask(format_args!("delete the {rule}"), DelRule(rule.message()), 0)).map(drop)
    }

    pub fn rules(&mut self) -> Result<Vec<RoutingRule>, Error> {
        Ok(whole_rules(&self.all_rules()?))
    }

    /// Whether another program has added a rule, by which some packets may take a route that a plain lookup lacks.
    pub fn has_foreign_rules(&mut self) -> Result<bool, Error> {
        let is_the_kernels =
            |rule: &RuleMessage| rule.attributes.contains(&RuleAttribute::Protocol(RouteProtocol::Kernel));
        let is_ours = |rule: &RuleMessage| RoutingRule::read(rule).is_some() || is_egress_rule(rule);
        Ok(self.all_rules()?.iter().any(|rule| !is_the_kernels(rule) && !is_ours(rule)))
    }

    /// Deletes the remains of our rules, and those that lead to our tables but match other packets than ours do.
    pub(crate) fn delete_stray_rules(&mut self) -> Result<(), Error> {
        let all = self.all_rules()?;
        let whole = whole_rules(&all);
        let is_stray = |message: &RuleMessage| match RoutingRule::read(message) {
            Some(rule) => !whole.contains(&rule),
            None => {
                [NODES_TABLE, MARKED_TABLE].iter().any(|&it| message.attributes.contains(&RuleAttribute::Table(it)))
            }
        };
        for message in all.into_iter().filter(is_stray) {
            optional(self.ask("delete a stray routing rule", DelRule(message), 0))?;
        }
        Ok(())
    }

    pub(crate) fn all_rules(&mut self) -> Result<Vec<RuleMessage>, Error> {
        let answers = match self.dump("list routing rules", GetRule(RuleMessage::default())) {
            // The kernel was built without them.
            Err(error) if error.code() == Some(libc::EOPNOTSUPP) => Vec::new(),
            answers => answers?,
        };
        Ok(answers.into_iter().filter_map(|it| if let NewRule(rule) = it { Some(rule) } else { None }).collect())
    }

    pub fn add_rule(&mut self, rule: RoutingRule) -> Result<(), Error> {
        let add =
            |part| allow_existing(self.ask(format_args!("add a {rule}"), NewRule(part), NLM_F_CREATE | NLM_F_EXCL));
        rule.messages().into_iter().try_for_each(add)
    }

    pub fn delete_rule(&mut self, rule: RoutingRule) -> Result<(), Error> {
        let delete = |part| optional(self.ask(format_args!("delete the {rule}"), DelRule(part), 0)).map(drop);
        rule.messages().into_iter().rev().try_for_each(delete)
    }
}
