//! The policy table's regular chains.

use nodeweir_model::Family;
use nodeweir_model::drops::Cause;
use nodeweir_model::policy::{self as model, Clause, Content, Direction, Peers, Ports};

use super::memo::Slot;
use super::names;
use super::sets::{self, SELVES};
use crate::drops::Drops;
use crate::nft::Field::{self, Client, Server, ServerPort};
use crate::nft::{Chain, Rule, Verdict};

pub fn fixed(family: Family) -> Vec<Chain> {
    let denial = |it| Drops::chain(family, names::denial(it), Cause::Policy(it));
    let forgery = Drops::chain(family, names::FORGERY, Cause::ForgedSource);
    // No packet gets here. The rule keeps conntrack on, so that a first policy knows who opened each connection.
    let tracking = Chain::plain("keep-tracking", [Rule::new(family).untracked()]);
    Direction::ALL.map(denial).into_iter().chain([forgery, tracking, Chain::release(family)]).collect()
}

pub fn of(family: Family, chain: &model::Chain) -> Chain {
    let direction = chain.direction;
    let [allowed, passed] = [true, false].map(|allows| Slot::of(direction, chain.memo?, allows));
    let rules = |Clause { peers, ports, verdict, rule: source }: &Clause| {
        let decide = |rule: Rule| match verdict {
            model::Verdict::Allow => {
                let slot = allowed.as_ref().filter(|_| !matches!(peers, Peers::Learnt { .. }));
                rule.then(slot.map_or(Verdict::Accept, Slot::remember))
            }
            model::Verdict::Return => rule.then(passed.as_ref().map_or(Verdict::Return, Slot::remember)),
            model::Verdict::Deny => rule.then(Verdict::Goto(names::denial(direction))),
            model::Verdict::Report(chain) => rule.then(Verdict::Goto(names::chain(chain))),
            model::Verdict::Jump(chain) => rule.then(Verdict::Jump(names::chain(chain))),
            model::Verdict::Count => rule.count(),
            model::Verdict::Record => Drops::report(rule.opening(), Cause::Audit(direction)),
        };
        // Ports first, since most are compared and need no lookup.
        let rules = match_peers(match_ports(Rule::new(family), ports), direction, peers).into_iter().map(decide);
        Vec::from_iter(rules.map(|rule| source.iter().fold(rule, |rule, it| rule.comment(&it.id.to_string()))))
    };
    let recalls = [&allowed, &passed].into_iter().flatten().filter(|_| chain.memo.is_some_and(|memo| memo.is_entry));
    let undecided = passed.as_ref().map(|slot| Rule::new(family).then(slot.remember()));
    let rules = recalls.map(|slot| slot.recall(family)).chain(chain.clauses(family).flat_map(rules)).chain(undecided);
    Chain::plain(names::chain(chain), rules)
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
    }
}

/// One of the returned rules must match.
fn match_peers(rule: Rule, direction: Direction, peers: &Peers) -> Vec<Rule> {
    let peer = &[if direction == Direction::Ingress { Client } else { Server }];
    match peers {
        Peers::Any => vec![rule],
        Peers::Itself => vec![rule.member(&SELVES, &[Client, Server], true)],
        Peers::In(set) => vec![member(rule, set, peer, true)],
        Peers::UnknownPod { known, ranges } => vec![member(member(rule, known, peer, false), ranges, peer, true)],
        Peers::Learnt { names: set } => {
            let open = rule.clone().open().member(&sets::outlasting(&names::outlasting(set)), &[Client, Server], true);
            let new = member(rule, set, &[Client, Server], true);
            // Look up twice, since a lookup can miss an address whose timeout a commit is renewing.
            vec![open, new.clone(), new]
        }
    }
}
