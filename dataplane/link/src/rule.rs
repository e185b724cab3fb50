//! Routing rules.

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nodeweir_model::Family;

use crate::error::optional;
use crate::netlink::address_family;
use crate::{Error, Netlink};

/// Packets from `source` look for a route in `table` first. The table's number is also the rule's priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceRule {
    pub source: IpNet,
    pub table: u32,
}

impl SourceRule {
    pub(crate) fn read(message: &RuleMessage) -> Option<Self> {
        let (mut source, mut table) = (None, None);
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Source(ip) => source = IpNet::new(ip, message.header.src_len).ok(),
                RuleAttribute::Table(number) => table = Some(number),
                _ => {}
            }
        }
        let rule = Self { source: source?, table: table? };
        message.attributes.contains(&RuleAttribute::Priority(rule.table)).then_some(rule)
    }

    fn message(self) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.family = address_family(Family::of(self.source.addr()));
        message.header.src_len = self.source.prefix_len();
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![
            RuleAttribute::Source(self.source.network()),
            RuleAttribute::Table(self.table),
            RuleAttribute::Priority(self.table),
        ];
        message
    }
}

impl Netlink {
    pub fn source_rules(&mut self, table: u32) -> Result<Vec<SourceRule>, Error> {
        let answers = match self.dump("list routing rules", GetRule(RuleMessage::default())) {
            // The kernel was built without them.
            Err(error) if error.code() == Some(libc::EOPNOTSUPP) => Vec::new(),
            answers => answers?,
        };
        let rules = answers.iter().filter_map(|it| if let NewRule(rule) = it { SourceRule::read(rule) } else { None });
        Ok(rules.filter(|rule| rule.table == table).collect())
    }

    pub fn add_rule(&mut self, rule: SourceRule) -> Result<(), Error> {
        let request = NewRule(rule.message());
        self.ask(format_args!("add a routing rule for {}", rule.source), request, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn delete_rule(&mut self, rule: SourceRule) -> Result<(), Error> {
        let request = DelRule(rule.message());
        optional(self.ask(format_args!("delete the routing rule for {}", rule.source), request, 0)).map(drop)
    }
}
