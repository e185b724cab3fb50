//! The policy table's sets, and the model's elements in them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use nodeweir_model::policy::{self as model, Content, Diff, Direction, Member};

use super::names;
use crate::nft::Field::{Destination, Port, Protocol, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value, Verdict};

pub const SELVES: Set = Set::new("selves", &[Source, Destination], Holds::Keys);
pub const BARRED: Set = Set::new("barred-from-dns-cache", &[Source, Protocol], Holds::Keys);

/// A set that starts with this many pods gets a fixed size.
const LARGE: usize = 512;
/// A fixed-size set is sized for at least this many pods, since overfilling it forces a reload of the table.
const LEAST_ROOM: usize = 4096;

/// The sets of one direction, each keyed by the addresses of the pods that are isolated in it.
pub struct Subjects {
    /// The next agent reads this set when it starts, even if it is of another version.
    pub isolated: Set<'static>,
    /// Maps each address to its pod's chain.
    pub chains: Set<'static>,
    /// Maps each address to the chain that drops.
    pub denials: Set<'static>,
}

pub const fn subjects(direction: Direction) -> Subjects {
    let [isolated, chains, denials] = match direction {
        Direction::Ingress => ["ingress-isolated", "ingress", "ingress-denials"],
        Direction::Egress => ["egress-isolated", "egress", "egress-denials"],
    };
    Subjects {
        isolated: Set::new(isolated, &[Source], Holds::Keys),
        chains: Set::new(chains, &[Source], Holds::Verdicts),
        denials: Set::new(denials, &[Source], Holds::Verdicts),
    }
}

pub fn fixed() -> impl Iterator<Item = Set<'static>> {
    let of_pods = Direction::ALL.map(subjects).into_iter().flat_map(|it| [it.isolated, it.chains, it.denials]);
    [SELVES, BARRED].into_iter().chain(of_pods)
}

/// `name` is the set's in [`names`].
pub fn of<'a>(set: &model::Set, name: &'a str) -> Set<'a> {
    match set.content {
        Content::Addresses(..) => Set::new(name, &[Source], Holds::Ranges),
        Content::Ports(_) => Set::new(name, &[Port], Holds::Ranges),
        Content::Pods(_) => Set::new(name, &[Source], Holds::Keys),
        Content::NamedPorts { .. } => Set::new(name, &[Destination, Port], Holds::Keys),
    }
}

pub fn add(batch: &mut Batch, set: &model::Set, members: &BTreeSet<Member>) {
    let name = names::set(set);
    let home = of(set, &name);
    batch.add_set(&if members.len() < LARGE { home } else { home.with_room_for(members.len().max(LEAST_ROOM)) });
    match &set.content {
        Content::Addresses(..) => {
            batch
                .add_elements(&home, set.address_ranges().iter().flat_map(|it| Element::range(*it.start(), *it.end())));
        }
        Content::Ports(ranges) => {
            batch.add_elements(&home, ranges.iter().flat_map(|it| Element::range(*it.start(), *it.end())));
        }
        Content::Pods(_) | Content::NamedPorts { .. } => {
            batch.add_elements(&home, members.iter().map(|&it| member(set, it)));
        }
    }
}

pub fn change_elements(batch: &mut Batch, diff: &Diff) {
    write(batch, &diff.removed, |batch, set, elements| batch.delete_elements(set, elements));
    write(batch, &diff.added, |batch, set, elements| batch.add_elements(set, elements));
}

/// Gathers the elements by set, so that they share messages.
fn write(batch: &mut Batch, elements: &[model::Element], send: fn(&mut Batch, &Set, Vec<Element>)) {
    let (mut fixed, mut members) = (BTreeMap::new(), BTreeMap::new());
    let mut put = |set: Set<'static>, key: Value, verdict: Option<Verdict>| {
        let data = verdict.map_or(Data::None, Data::Verdict);
        fixed.entry(set.name).or_insert((set, Vec::new())).1.push(Element { key, data });
    };
    for element in elements {
        match *element {
            model::Element::Isolated(direction, ip) => {
                put(subjects(direction).isolated, ip.into(), None);
                put(subjects(direction).denials, ip.into(), Some(Verdict::Goto(names::denial(direction))));
            }
            model::Element::Chain(direction, ip, ref chain) => {
                put(subjects(direction).chains, ip.into(), Some(Verdict::Jump(names::chain(chain))));
            }
            model::Element::Itself(ip) => put(SELVES, Value::from(ip).ip(ip), None),
            model::Element::BarredFromCache(ip, protocol) => put(BARRED, Value::from(ip).protocol(protocol), None),
            model::Element::Member(ref set, it) => members.entry(set.id).or_insert((set, Vec::new())).1.push(it),
        }
    }
    fixed.into_values().for_each(|(set, elements)| send(batch, &set, elements));
    for (set, all) in members.into_values() {
        send(batch, &of(set, &names::set(set)), all.into_iter().map(|it| member(set, it)).collect());
    }
}

fn member(set: &model::Set, (ip, port): Member) -> Element {
    let has_port = matches!(set.content, Content::NamedPorts { .. });
    Element::key(if has_port { SocketAddr::new(ip, port).into() } else { ip.into() })
}
