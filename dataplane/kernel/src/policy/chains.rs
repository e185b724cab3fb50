//! The policy table's regular chains.

use nodeweir_model::Family;
use nodeweir_model::drops::Cause;
use nodeweir_model::policy::{self as model, Clause, Content, Direction, Peers, PolicyChain, PolicyVerdict, Ports};

use super::causes;
use super::memo::{MemoSet, Outcome};
use super::names;
use super::place::Place;
use super::sets::{self, SELVES};
use crate::drops::Drops;
use crate::nft::Field::{self, Client, Server};
use crate::nft::{Chain, Rule, Verdict};

pub fn fixed(family: Family) -> Vec<Chain> {
    let denial = |it| Drops::chain(family, names::denial(it), causes::denial(it));
    let forgery = Drops::chain(family, names::FORGERY, Cause::FORGED_SOURCE);
    // No packet gets here. The rule keeps conntrack on, so that a first policy knows who opened each connection.
    let tracking = Chain::plain("keep-tracking", [Rule::new(family).untracked()]);
    Direction::ALL.map(denial).into_iter().chain([forgery, tracking, Chain::release(family)]).collect()
}

pub fn of(family: Family, place: Place, chain: &PolicyChain) -> Chain {
    let direction = chain.direction;
    let memo_set = |outcome| MemoSet::of(direction, chain.memo?, outcome);
    let allowed = memo_set(Outcome::Allow);
    let passed = memo_set(Outcome::Pass);
    let mut rules = Vec::new();
    if chain.memo.is_some_and(|memo| memo.is_entry) {
        rules.extend([&allowed, &passed].into_iter().flatten().map(|set| set.recall(family)));
    }
    for Clause { peers, ports, verdict, rule: source } in chain.clauses(family) {
        // Ports first, since most are compared and need no lookup.
        for rule in match_peers(match_ports(Rule::new(family), place.server(direction), ports), direction, peers) {
            let rule = match verdict {
                PolicyVerdict::Allow => {
                    let set = allowed.as_ref().filter(|_| !matches!(peers, Peers::Learnt { .. }));
                    rule.then(set.map_or(Verdict::Accept, MemoSet::remember))
                }
                PolicyVerdict::Return => rule.then(passed.as_ref().map_or(Verdict::Return, MemoSet::remember)),
                PolicyVerdict::Deny => rule.then(Verdict::Goto(names::denial(direction))),
                PolicyVerdict::Report(chain) => rule.then(Verdict::Goto(names::chain(chain))),
                PolicyVerdict::Jump(chain) => rule.then(Verdict::Jump(names::chain(chain))),
                PolicyVerdict::Count => rule.count(),
                PolicyVerdict::Record => Drops::report(rule.unconfirmed(), causes::audit(direction)),
            };
            rules.push(match source {
                Some(source) => rule.comment(&source.id.to_string()),
                None => rule,
            });
        }
    }
    if let Some(set) = &passed {
        rules.push(Rule::new(family).then(set.remember()));
    }
    Chain::plain(names::chain(chain), rules)
}

fn in_set(rule: Rule, set: &model::Set, key: &[Field]) -> Rule {
    rule.in_set(&sets::of(set, &names::set(set)), key)
}

fn not_in_set(rule: Rule, set: &model::Set, key: &[Field]) -> Rule {
    rule.not_in_set(&sets::of(set, &names::set(set)), key)
}

fn match_ports(rule: Rule, [server, port]: [Field; 2], ports: &Ports) -> Rule {
    match ports {
        Ports::Any => rule,
        Ports::Range(protocol, range) => rule.connection_protocol(*protocol).ports(port, range.clone()),
        Ports::In(protocol, set) => {
            let key: &[_] = if matches!(set.content, Content::Ports(_)) { &[port] } else { &[server, port] };
            in_set(rule.connection_protocol(*protocol), set, key)
        }
    }
}

/// One of the returned rules must match.
fn match_peers(rule: Rule, direction: Direction, peers: &Peers) -> Vec<Rule> {
    let peer = &[if direction == Direction::Ingress { Client } else { Server }];
    match peers {
        Peers::Any => vec![rule],
        Peers::Itself => vec![rule.in_set(&SELVES, &[Client, Server])],
        Peers::In(set) => vec![in_set(rule, set, peer)],
        Peers::UnknownPod { known, ranges } => vec![in_set(not_in_set(rule, known, peer), ranges, peer)],
        Peers::Learnt { names: set } => {
            let open = rule
                .clone()
                .confirmed()
                .in_set(&sets::open_connections(&names::open_connections(set)), &[Client, Server]);
            let new = in_set(rule, set, &[Client, Server]);
            // Look up twice, since a lookup can miss an address whose timeout a commit is renewing.
            vec![open, new.clone(), new]
        }
    }
}
