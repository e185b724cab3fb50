//! The chains and sets that a table needs to report its drops. Only a packet that it stops reaches them.

use nodeweir_model::Family;
use nodeweir_model::drops::{Cause, Effect};
use nodeweir_model::policy::Direction;

use crate::Nftables;
use crate::nft::Field::{
    self, Addressed, AddressedPort, Client, ClientPort, Destination, Link, Port, Server, ServerPort, Source, SourcePort,
};
use crate::nft::{Chain, Holds, Rule, Set, Verdict};

/// Each meter has the records that one of its keys may make in a second. A packet that one meter holds back costs
/// nothing at the next, so a flood uses up only the narrowest share that it fits in.
const METERS: [(Set, u32); 4] = [
    (records("log-by-port", &[Link, Source, Destination, Port]), 5),
    (records("log-by-source", &[Link, Source]), 20),
    (records("log-by-destination", &[Link, Destination]), 100),
    (records("log-by-link", &[Link]), 200),
];
/// A key that has been quiet may use this many seconds' share at once.
const BURST_SECONDS: u32 = 5;

/// Counts the packets that a meter has held back.
pub(super) const UNLOGGED: Set = records("unlogged", &[Link]);
/// What the client of a logged packet had addressed. Not every kernel can send the conntrack entry with the packet,
/// and that of a dropped one cannot be looked up.
pub(super) const ADDRESSED: Set = Set {
    limit: Some(16_384),
    ..Set::new("log-addressed", &[Source, SourcePort, Destination, Port], Holds::RecordedEndpoints)
};
/// How long the agent has to read a count or an address.
const KEPT_SECONDS: u32 = 30;

/// Ends the prefix of a packet that goes from the server to the client.
pub(super) const REPLY: &str = " reply";

const fn records<'a>(name: &'a str, key: &'static [Field]) -> Set<'a> {
    Set { limit: Some(4096), ..Set::new(name, key, Holds::Records) }
}

/// The drops of one table.
#[derive(Clone, Copy, Debug)]
pub struct Drops {
    pub(crate) table: &'static str,
    pub group: u16,
    pub causes: &'static [Cause],
}

impl Drops {
    /// Put this rule before the one that stops the packet.
    pub(crate) fn report(rule: Rule, cause: Cause) -> Rule {
        rule.then(Verdict::Jump(format!("report-{}", label(cause))))
    }

    /// A chain that reports a packet, and drops it.
    pub(crate) fn chain(family: Family, name: impl Into<String>, cause: Cause) -> Chain {
        Chain::plain(name, [Self::report(Rule::new(family), cause), Rule::new(family).count().then(Verdict::Drop)])
    }

    pub(crate) fn sets(self) -> impl Iterator<Item = Set<'static>> {
        let addressed = self.causes.iter().any(|cause| cause.direction.is_some()).then_some(ADDRESSED);
        let tallies = self.causes.iter().filter_map(|&cause| tally(cause));
        METERS.map(|(set, _)| set).into_iter().chain([UNLOGGED]).chain(addressed).chain(tallies)
    }

    /// On a kernel that cannot log, they only count.
    pub(crate) fn chains(self, nftables: &Nftables, family: Family) -> Vec<Chain> {
        let chain = |&cause| {
            let logging = if nftables.can_log() { self.logging(family, cause) } else { Vec::new() };
            Chain::plain(format!("report-{}", label(cause)), counting(family, cause).into_iter().chain(logging))
        };
        self.causes.iter().map(chain).collect()
    }

    fn logging(self, family: Family, cause: Cause) -> Vec<Rule> {
        let rule = || Rule::new(family);
        let hold_back = |(meter, rate): (Set, u32)| {
            let over = rule().exceeds(&meter, rate, rate * BURST_SECONDS);
            over.count_in(&UNLOGGED, UNLOGGED.key, KEPT_SECONDS).then(Verdict::Return)
        };
        let mut rules = Vec::from(METERS.map(hold_back));
        // Policies see packets after DNAT, and in both directions.
        if cause.direction.is_some() {
            let key = [Client, ClientPort, Server, ServerPort];
            let data = [Addressed, AddressedPort];
            rules.push(rule().translated().record_with(&ADDRESSED, &key, &data, KEPT_SECONDS));
            rules.push(rule().in_reply_direction().log(self.group, &(label(cause) + REPLY)).then(Verdict::Return));
        }
        rules.push(rule().log(self.group, &label(cause)));
        rules
    }
}

pub(super) fn label(cause: Cause) -> String {
    cause.direction.map_or(cause.name.into(), |direction| format!("{}-{}", cause.name, direction.name()))
}

/// The set that counts a cause's packets: by the pod whose policies have dropped them, or else by their link. No flood
/// can fill it, since no sender can choose either.
pub(super) fn tally(cause: Cause) -> Option<Set<'static>> {
    let (name, key): (_, &[_]) = match cause.direction {
        _ if cause.effect == Effect::Audited => return None,
        Some(Direction::Ingress) => ("dropped-policy-ingress", &[Destination]),
        Some(Direction::Egress) => ("dropped-policy-egress", &[Source]),
        None => (cause.name, &[Link]),
    };
    Some(records(name, key))
}

fn counting(family: Family, cause: Cause) -> Vec<Rule> {
    let Some(set) = tally(cause) else { return Vec::new() };
    let count = |rule: Rule, key| rule.count_in(&set, key, KEPT_SECONDS);
    let rule = || Rule::new(family);
    match cause.direction {
        Some(Direction::Ingress) => vec![count(rule(), &[Server]), count(rule().untracked(), set.key)],
        Some(Direction::Egress) => vec![count(rule(), &[Client]), count(rule().untracked(), set.key)],
        None => vec![count(rule(), set.key)],
    }
}
