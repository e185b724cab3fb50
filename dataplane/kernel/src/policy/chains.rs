//! The policy table's chains and sets.
//!
//! Every packet is judged as the first of its connection was, by the addresses in its conntrack entry.
//! So replies pass, Services are seen after translation, and a change also ends the connections it forbids.

use nodeweir_model::policy::{Action, Clause, Direction, Group, Peer, Port, Ruling};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use crate::nft::Field::{self, Client, Destination, Server, ServerPort, Source};
use crate::nft::{Chain, Holds, Hook, RAW, Rule, Set, Verdict, digest};

/// Ahead of the usual filters. A drop is final wherever it is, and this way theirs count only what we pass.
const PRIORITY: i32 = -5;

pub const SELVES: Set = Set::new("selves", &[Source, Destination], Holds::Keys);
pub const BARRED: Set = Set::new("barred-from-dns-cache", &[Source, Field::Protocol], Holds::Keys);
pub const FIXED_SETS: [Set; 6] = [
    SELVES,
    BARRED,
    rulings(Direction::Ingress),
    rulings(Direction::Egress),
    isolated(Direction::Ingress),
    isolated(Direction::Egress),
];

pub const fn rulings(direction: Direction) -> Set<'static> {
    let name = if matches!(direction, Direction::Ingress) { "ingress" } else { "egress" };
    Set::new(name, &[Source], Holds::Verdicts)
}

/// The keys of [`rulings`] again, since older kernels cannot test a map for a key.
pub const fn isolated(direction: Direction) -> Set<'static> {
    let name = if matches!(direction, Direction::Ingress) { "ingress-isolated" } else { "egress-isolated" };
    Set::new(name, &[Source], Holds::Keys)
}

pub fn group_name(group: &Group) -> String {
    format!("group-{}", digest(group))
}

pub fn group_set<'a>(group: &Group, name: &'a str) -> Set<'a> {
    match group {
        Group::Peers(Peer::Ranges(_)) => Set::new(name, &[Source], Holds::Ranges),
        Group::Peers(_) => Set::new(name, &[Source], Holds::Keys),
        Group::Port(_) => Set::new(name, &[Destination, Field::Port], Holds::Keys),
    }
}

pub fn denial(direction: Direction) -> String {
    format!("deny-{}", direction.name())
}

pub fn fixed(family: Family, dns_mark: Option<u32>) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let mut chains = Vec::new();
    // A base chain each, since an accept ends only its own.
    for (direction, priority, subject, own) in
        [(Direction::Egress, PRIORITY, Client, Source), (Direction::Ingress, PRIORITY + 1, Server, Destination)]
    {
        let deny = || Verdict::Goto(denial(direction));
        // A pod must not pass for another.
        let forged = rule().arrives_on(&format!("{POD_LINK_PREFIX}*"), true).has_no_way_back().then(deny());
        let rules = [
            rule().untracked().member(&isolated(direction), &[own], true).then(deny()),
            rule().follow_by(&rulings(direction), &[subject]),
        ];
        let rules = Some(forged).filter(|_| direction == Direction::Egress).into_iter().chain(rules);
        chains.push(Chain::filter(direction.name(), Hook::Forward, priority, rules));
        chains.push(Chain::plain(denial(direction), [rule().count().then(Verdict::Drop)]));
    }
    // Ahead of the DNS table. Without its mark a query goes on to the cluster DNS, and is judged on the way.
    chains.extend(dns_mark.map(|mark| {
        let unmark = rule().marked(mark).member(&BARRED, BARRED.key, true).ports(Field::Port, 53..=53);
        Chain::filter("dns-cache", Hook::Prerouting, RAW - 20, [unmark.set_mark(mark, false)])
    }));
    chains
}

/// Equal content has equal names, so pods that are ruled alike share a chain.
pub fn ruling_name(direction: Direction, ruling: &Ruling) -> String {
    let content: Vec<_> = ruling.0.iter().map(|clause| (&clause.peers, &clause.ports, clause.action)).collect();
    format!("{}-{}", direction.name(), digest(&content))
}

/// The ruling's own chain comes last, after one for each list of ports.
pub fn of_ruling(family: Family, direction: Direction, ruling: &Ruling) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let in_group =
        |rule: Rule, group: Group, key: &[Field]| rule.member(&group_set(&group, &group_name(&group)), key, true);
    let other_end = if direction == Direction::Ingress { Client } else { Server };
    let (mut chains, mut rules) =
        (Vec::new(), vec![rule().member(&SELVES, &[Client, Server], true).then(Verdict::Accept)]);
    for Clause { peers, ports, action, .. } in &ruling.0 {
        let mut verdict = if *action == Action::Allow { Verdict::Accept } else { Verdict::Goto(denial(direction)) };
        if let Some(ports) = ports {
            let matching = |port: &Port| match *port {
                Port::Range { protocol, first, last } => {
                    rule().connection_protocol(protocol).ports(ServerPort, first..=last)
                }
                Port::Named { protocol, .. } => {
                    in_group(rule().connection_protocol(protocol), Group::Port(port.clone()), &[Server, ServerPort])
                }
            };
            let name = format!("{}-ports-{}", direction.name(), digest(&(ports, action)));
            chains.push(Chain::plain(&name, ports.iter().map(|port| matching(port).then(verdict.clone()))));
            verdict = Verdict::Jump(name);
        }
        match peers {
            Some(peers) => rules.extend(
                peers
                    .iter()
                    .map(|peer| in_group(rule(), Group::Peers(peer.clone()), &[other_end]).then(verdict.clone())),
            ),
            None => rules.push(rule().then(verdict)),
        }
    }
    chains.push(Chain::plain(ruling_name(direction, ruling), rules));
    chains
}
