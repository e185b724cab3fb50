//! The policy table's chains.
//!
//! Policy is checked on every packet, against the client and server addresses in its conntrack entry.
//! So replies pass, Services are seen after translation, and a change also ends the connections it forbids.

use nodeweir_link::packet_path::{before_conntrack, filter};
use nodeweir_model::policy::{self as model, Check, Clause, Content, Direction, Peers, Ports};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::sets::{self, BARRED, SELVES, Subjects};
use super::{Settings, names};
use crate::nft::Field::{self, Client, Destination, Server, ServerPort, Source};
use crate::nft::{Chain, Hook, Rule, Verdict};

/// Every base chain costs every packet some time, so there is one only for each check that `is_needed`.
pub fn hooks(family: Family, settings: Settings, is_needed: impl Fn(Check) -> bool) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let mut chains = Vec::new();
    // Each direction has its own base chain, since an accept ends only the base chain that it is in.
    for (direction, priority, subject, own) in [
        (Direction::Egress, filter::POLICY_EGRESS, Client, Source),
        (Direction::Ingress, filter::POLICY_INGRESS, Server, Destination),
    ] {
        let Subjects { isolated, chains: to_chain, denials } = sets::subjects(direction);
        let rules = [
            rule().member(&isolated, &[subject], false).then(Verdict::Accept),
            rule().follow_by(&to_chain, &[subject]),
            // Look up twice, since a lookup can miss an element that a commit is replacing.
            rule().follow_by(&to_chain, &[subject]),
            // Fail closed for a pod that is still isolated. This is a map lookup, not a plain drop, so that it stops
            // matching at the same instant as the maps above when the table is deleted.
            rule().follow_by(&denials, &[subject]),
            // No rule above matches a packet that has no conntrack entry.
            rule().untracked().follow_by(&denials, &[own]),
        ];
        let hook = Chain::filter(direction.name(), Hook::Forward, priority, rules);
        chains.extend(is_needed(Check::Isolation(direction)).then_some(hook));
    }
    if settings.checks_sources {
        let forged = rule().arrives_on(&format!("{POD_LINK_PREFIX}*"), true).fails_reverse_path(true);
        let forged = forged.then(Verdict::Goto(names::denial(Direction::Egress)));
        chains.push(Chain::filter("sources", Hook::Prerouting, before_conntrack::SOURCE_CHECK, [forged]));
    }
    // An unmarked query goes to the cluster DNS instead, and so passes through the normal policy checks.
    chains.extend(settings.dns_mark.filter(|_| is_needed(Check::DnsCache)).map(|mark| {
        let unmark = rule().marked(mark).member(&BARRED, BARRED.key, true).ports(Field::Port, 53..=53);
        Chain::filter("dns-cache", Hook::Prerouting, before_conntrack::DNS_POLICY, [unmark.set_mark(mark, false)])
    }));
    chains
}

pub fn fixed(family: Family) -> Vec<Chain> {
    let denial = |it| Chain::plain(names::denial(it), [Rule::new(family).count().then(Verdict::Drop)]);
    // No packet gets here. The rule keeps conntrack on, so that a first policy knows who opened each connection.
    let tracking = Chain::plain("keep-tracking", [Rule::new(family).untracked()]);
    Direction::ALL.map(denial).into_iter().chain([tracking]).collect()
}

pub fn of(family: Family, chain: &model::Chain) -> Chain {
    Chain::plain(names::chain(chain), chain.clauses(family).map(|clause| of_clause(family, chain.direction, clause)))
}

fn of_clause(family: Family, direction: Direction, Clause { peers, ports, verdict, rule: source }: &Clause) -> Rule {
    let member = |rule: Rule, set: &model::Set, key: &[Field]| rule.member(&sets::of(set, &names::set(set)), key, true);
    let rule = Rule::new(family);
    // Ports first, since most are compared and need no lookup.
    let rule = match ports {
        Ports::Any => rule,
        Ports::Range(protocol, range) => rule.connection_protocol(*protocol).ports(ServerPort, range.clone()),
        Ports::In(protocol, set) => {
            let key: &[_] =
                if matches!(set.content, Content::Ports(_)) { &[ServerPort] } else { &[Server, ServerPort] };
            member(rule.connection_protocol(*protocol), set, key)
        }
    };
    let rule = match peers {
        Peers::Any => rule,
        Peers::Itself => rule.member(&SELVES, &[Client, Server], true),
        Peers::In(set) => member(rule, set, &[if direction == Direction::Ingress { Client } else { Server }]),
    };
    let rule = rule.then(match verdict {
        model::Verdict::Allow => Verdict::Accept,
        model::Verdict::Deny => Verdict::Goto(names::denial(direction)),
        model::Verdict::Jump(chain) => Verdict::Jump(names::chain(chain)),
    });
    source.iter().fold(rule, |rule, source| rule.comment(&source.id.to_string()))
}
