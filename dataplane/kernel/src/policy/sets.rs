//! The policy table's sets, and the model's elements in them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use nodeweir_model::policy::{self as model, Content, Diff, Direction, Gate, Member, Mode, Path};

use super::names;
use crate::nft::Field::{Destination, Port, Protocol, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value, Verdict};

pub const SELVES: Set = Set::new("selves", &[Source, Destination], Holds::Keys);
pub const BARRED: Set = Set::new("barred-from-dns-cache", &[Source, Protocol], Holds::Keys);
pub const DENIED_CACHE: Set = Set { name: "denied-dns-cache", ..BARRED };

/// A set that starts with this many pods gets a fixed size.
const LARGE: usize = 512;
/// A fixed-size set is sized for at least this many pods, since overfilling it forces a reload of the table.
const LEAST_ROOM: usize = 4096;

/// The pods that have a chain at the path's enforcing gate. The next agent reads this set when it starts.
pub fn subjects(path: Path) -> Set<'static> {
    Set::new(["ingress-subjects", "egress-subjects", "to-node-subjects"][path as usize], &[Source], Holds::Keys)
}

/// Maps each pod's address to its chain.
pub fn chains(Gate { path, mode }: Gate) -> Set<'static> {
    let names = match mode {
        Mode::Enforce => ["ingress", "egress", "to-node"],
        Mode::Audit => ["audit-ingress", "audit-egress", "audit-to-node"],
    };
    Set::new(names[path as usize], &[Source], Holds::Verdicts)
}

/// The pods that a NetworkPolicy isolates. The next agent reads this set when it starts, even if it is of another
/// version.
pub fn isolated(direction: Direction) -> Set<'static> {
    Set::new(["ingress-isolated", "egress-isolated"][direction as usize], &[Source], Holds::Keys)
}

pub fn fixed() -> impl Iterator<Item = Set<'static>> {
    let of_pods = Direction::ALL.map(isolated).into_iter().chain(Path::ALL.map(subjects));
    [SELVES, BARRED, DENIED_CACHE].into_iter().chain(of_pods).chain(Gate::all().map(chains))
}

/// `name` is the set's in [`names`].
pub fn of<'a>(set: &model::Set, name: &'a str) -> Set<'a> {
    match set.content {
        Content::Addresses(..) => Set::new(name, &[Source], Holds::Ranges),
        Content::Ports(_) => Set::new(name, &[Port], Holds::Ranges),
        Content::Pods(_) => Set::new(name, &[Source], Holds::Keys),
        Content::NamedPorts { .. } => Set::new(name, &[Destination, Port], Holds::Keys),
        Content::Names(_) => Set::new(name, &[Source, Destination], Holds::Expiring),
    }
}

/// `name` is [`names::open_connections`].
pub fn open_connections(name: &str) -> Set<'_> {
    Set::new(name, &[Source, Destination], Holds::Keys)
}

pub fn add(batch: &mut Batch, set: &model::Set, members: &BTreeSet<Member>) {
    let name = names::set(set);
    let target = of(set, &name);
    batch.add_set(&if members.len() < LARGE { target } else { target.with_room_for(members.len().max(LEAST_ROOM)) });
    match &set.content {
        Content::Addresses(..) => {
            batch.add_elements(
                &target,
                set.address_ranges().iter().flat_map(|it| Element::range(*it.start(), *it.end())),
            );
        }
        Content::Ports(ranges) => {
            batch.add_elements(&target, ranges.iter().flat_map(|it| Element::range(*it.start(), *it.end())));
        }
        Content::Pods(_) | Content::NamedPorts { .. } => {
            batch.add_elements(&target, members.iter().map(|&it| member(set, it)));
        }
        Content::Names(_) => batch.add_set(&open_connections(&names::open_connections(set))),
    }
}

pub fn change_elements(batch: &mut Batch, diff: &Diff) {
    remove_elements(batch, &diff.removed);
    write(batch, &diff.added, |batch, set, elements| batch.add_elements(set, elements));
}

pub fn remove_elements(batch: &mut Batch, elements: &[model::Element]) {
    write(batch, elements, |batch, set, elements| batch.delete_elements(set, elements));
}

/// Gathers the elements by set, so that they share messages.
fn write(batch: &mut Batch, elements: &[model::Element], send: fn(&mut Batch, &Set, Vec<Element>)) {
    let mut fixed = BTreeMap::new();
    let mut members = BTreeMap::new();
    let mut put = |set: Set<'static>, key: Value, verdict: Option<Verdict>| {
        let data = verdict.map_or(Data::None, Data::Verdict);
        fixed.entry(set.name).or_insert((set, Vec::new())).1.push(Element { key, data });
    };
    for element in elements {
        match *element {
            model::Element::Subject(path, ip) => put(subjects(path), ip.into(), None),
            model::Element::Chain(gate, ip, ref chain) => {
                put(chains(gate), ip.into(), Some(Verdict::Jump(names::chain(chain))));
            }
            model::Element::Isolated(direction, ip) => put(isolated(direction), ip.into(), None),
            model::Element::Itself(ip) => put(SELVES, Value::from(ip).ip(ip), None),
            model::Element::BarredFromCache(ip, protocol) => put(BARRED, Value::from(ip).protocol(protocol), None),
            model::Element::DeniedCache(ip, protocol) => put(DENIED_CACHE, Value::from(ip).protocol(protocol), None),
            model::Element::Member(ref set, it) => members.entry(set.id).or_insert((set, Vec::new())).1.push(it),
        }
    }
    for (set, elements) in fixed.into_values() {
        send(batch, &set, elements);
    }
    for (set, all) in members.into_values() {
        send(batch, &of(set, &names::set(set)), all.into_iter().map(|it| member(set, it)).collect());
    }
}

fn member(set: &model::Set, (ip, port): Member) -> Element {
    let has_port = matches!(set.content, Content::NamedPorts { .. });
    Element::key(if has_port { SocketAddr::new(ip, port).into() } else { ip.into() })
}
