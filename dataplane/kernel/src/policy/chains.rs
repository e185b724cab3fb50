//! The policy table's regular chains.

use nodeweir_link::packet_path::FIRST_NAME_LABEL;
use nodeweir_model::Family;
use nodeweir_model::policy::{self as model, Clause, Content, Direction, Peers, Ports};

use super::sets::{self, SELVES};
use super::{Settings, names};
use crate::nft::Field::{self, Client, Server, ServerPort};
use crate::nft::{Chain, Rule, Verdict};

pub fn fixed(family: Family) -> Vec<Chain> {
    let denial = |it| Chain::plain(names::denial(it), [Rule::new(family).count().then(Verdict::Drop)]);
    // No packet gets here. The rule keeps conntrack on, so that a first policy knows who opened each connection.
    let tracking = Chain::plain("keep-tracking", [Rule::new(family).untracked()]);
    Direction::ALL.map(denial).into_iter().chain([tracking]).collect()
}

pub fn of(family: Family, settings: Settings, chain: &model::Chain) -> Chain {
    let rules = |Clause { peers, ports, verdict, rule: source }: &Clause| {
        // Ports first, since most are compared and need no lookup.
        let rules = match_peers(match_ports(Rule::new(family), ports), settings, chain.direction, peers).into_iter();
        let rules = rules.map(|rule| decide(rule, chain.direction, verdict));
        Vec::from_iter(rules.map(|rule| source.iter().fold(rule, |rule, it| rule.comment(&it.id.to_string()))))
    };
    Chain::plain(names::chain(chain), chain.clauses(family).flat_map(rules))
}

fn member(rule: Rule, set: &model::Set, key: &[Field], wanted: bool) -> Rule {
    rule.member(&sets::of(set, &names::set(set)), key, wanted)
}

fn match_ports(rule: Rule, ports: &Ports) -> Rule {
    match ports {
        Ports::Any => rule,
        Ports::Range(protocol, range) => rule.connection_protocol(*protocol).ports(ServerPort, range.clone()),
        Ports::In(protocol, set) => {
            let key: &[_] =
                if matches!(set.content, Content::Ports(_)) { &[ServerPort] } else { &[Server, ServerPort] };
            member(rule.connection_protocol(*protocol), set, key, true)
        }
        Ports::Outside(protocol, set) => member(rule.connection_protocol(*protocol), set, &[ServerPort], false),
    }
}

/// One of the returned rules must match.
fn match_peers(rule: Rule, settings: Settings, direction: Direction, peers: &Peers) -> Vec<Rule> {
    let peer = &[if direction == Direction::Ingress { Client } else { Server }];
    match peers {
        Peers::Any => vec![rule],
        Peers::Itself => vec![rule.member(&SELVES, &[Client, Server], true)],
        Peers::In(set) => vec![member(rule, set, peer, true)],
        Peers::Outside(sets) => vec![sets.iter().fold(rule, |rule, set| member(rule, set, peer, false))],
        Peers::UnknownPod { known, ranges } => vec![member(member(rule, known, peer, false), ranges, peer, true)],
        Peers::Learnt { names, policy, mode } => {
            let (learnt, label) =
                (member(rule.clone(), names, &[Client, Server], true), 32 * *mode as u32 + policy.short() % 32);
            let open = settings.has_labels.then(|| rule.labelled(FIRST_NAME_LABEL + label));
            let new = if settings.has_labels { learnt.add_label(FIRST_NAME_LABEL + label) } else { learnt };
            // Look up twice, since a lookup can miss an address whose timeout a commit is renewing.
            open.into_iter().chain([new.clone(), new]).collect()
        }
    }
}

fn decide(rule: Rule, direction: Direction, verdict: &model::Verdict) -> Rule {
    match verdict {
        model::Verdict::Allow => rule.then(Verdict::Accept),
        model::Verdict::Deny => rule.then(Verdict::Goto(names::denial(direction))),
        model::Verdict::Report(chain) => rule.then(Verdict::Goto(names::chain(chain))),
        model::Verdict::Jump(chain) => rule.then(Verdict::Jump(names::chain(chain))),
        model::Verdict::Return => rule.then(Verdict::Return),
        model::Verdict::Count => rule.count(),
    }
}
