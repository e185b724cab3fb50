//! Routing rules.

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nodeweir_model::Family;

use crate::error::{allow_existing, optional};
use crate::netlink::address_family;
use crate::packet_path::tunnel_mark;
use crate::{Error, Netlink};

/// "nw" in ASCII.
pub(crate) const NODES_TABLE: u32 = 0x6e77;
pub(crate) const MARKED_TABLE: u32 = NODES_TABLE + 1;

/// One of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub(crate) fn read(message: &RuleMessage) -> Option<Self> {
        let rule = message.attributes.iter().find_map(|attribute| match (attribute, message.header.family) {
            (&RuleAttribute::Source(ip), _) => IpNet::new(ip, message.header.src_len).ok().map(Self::Source),
            (RuleAttribute::Table(MARKED_TABLE), AddressFamily::Inet) => Some(Self::Marked(Family::V4)),
            (RuleAttribute::Table(MARKED_TABLE), AddressFamily::Inet6) => Some(Self::Marked(Family::V6)),
            _ => None,
        })?;
        rule.message().attributes.iter().all(|attribute| message.attributes.contains(attribute)).then_some(rule)
    }

    fn message(self) -> RuleMessage {
        use RuleAttribute::{FwMark, FwMask, Priority, Source, Table};
        let mut message = RuleMessage::default();
        message.header.action = RuleAction::ToTable;
        match self {
            Self::Source(range) => {
                message.header.family = address_family(Family::of(range.addr()));
                message.header.src_len = range.prefix_len();
                message.attributes = vec![
                    Source(range.network()),
                    FwMark(tunnel_mark::VXLAN),
                    FwMask(tunnel_mark::FIELD),
                    Table(NODES_TABLE),
                    Priority(NODES_TABLE),
                ];
            }
            // Ahead of the rules by source that nodes with several uplinks have.
            Self::Marked(family) => {
                message.header.family = address_family(family);
                message.attributes = vec![
                    FwMark(tunnel_mark::WIREGUARD),
                    FwMask(tunnel_mark::FIELD),
                    Table(MARKED_TABLE),
                    Priority(119),
                ];
            }
        }
        message
    }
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
        Ok(self.all_rules()?.iter().filter_map(RoutingRule::read).collect())
    }

    /// Whether another program has added a rule, by which some packets may take a route that a plain lookup lacks.
    pub fn has_foreign_rules(&mut self) -> Result<bool, Error> {
        let is_the_kernels =
            |rule: &RuleMessage| rule.attributes.contains(&RuleAttribute::Protocol(RouteProtocol::Kernel));
        Ok(self.all_rules()?.iter().any(|rule| !is_the_kernels(rule) && RoutingRule::read(rule).is_none()))
    }

    /// Deletes the rules that lead to our tables, but match other packets than ours do.
    pub(crate) fn delete_stray_rules(&mut self) -> Result<(), Error> {
        let leads_to = |rule: &RuleMessage, table| rule.attributes.contains(&RuleAttribute::Table(table));
        for rule in self.all_rules()? {
            if (leads_to(&rule, NODES_TABLE) || leads_to(&rule, MARKED_TABLE)) && RoutingRule::read(&rule).is_none() {
                optional(self.ask("delete a stray routing rule", DelRule(rule), 0))?;
            }
        }
        Ok(())
    }

    fn all_rules(&mut self) -> Result<Vec<RuleMessage>, Error> {
        let answers = match self.dump("list routing rules", GetRule(RuleMessage::default())) {
            // The kernel was built without them.
            Err(error) if error.code() == Some(libc::EOPNOTSUPP) => Vec::new(),
            answers => answers?,
        };
        Ok(answers.into_iter().filter_map(|it| if let NewRule(rule) = it { Some(rule) } else { None }).collect())
    }

    pub fn add_rule(&mut self, rule: RoutingRule) -> Result<(), Error> {
        self.ask(format_args!("add a {rule}"), NewRule(rule.message()), NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn delete_rule(&mut self, rule: RoutingRule) -> Result<(), Error> {
        optional(self.ask(format_args!("delete the {rule}"), DelRule(rule.message()), 0)).map(drop)
    }
}
