//! The NetworkPolicy table of one family.

mod chains;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use nodeweir_model::policy::{Changes, Direction, Group, Member, Peer, Planner, Ruling};
use nodeweir_model::{Family, Protocol};

use self::chains::{BARRED, FIXED_SETS, SELVES, group_name, group_set, isolated, ruling_name, rulings};
use crate::nft::{Batch, Chain, Data, Element, Table, Value, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-policy";

/// After an error the table is in an unknown state: drop this value and load again.
pub struct PolicyTable {
    nftables: Nftables,
    table: Table,
    subjects: BTreeMap<(Direction, IpAddr), Arc<Ruling>>,
    /// The names of the chains that each ruling needs, its own last.
    needs: HashMap<(Direction, Arc<Ruling>), Vec<String>>,
    chains: HashSet<String>,
    groups: HashSet<Group>,
    barred: BTreeSet<(IpAddr, Protocol)>,
    /// Empty and unused. Older kernels cannot delete a chain along with the element that pointed to it.
    emptied: HashSet<String>,
}

impl PolicyTable {
    /// Replaces whatever the table holds, atomically. `dns_mark` is what sends a query to the node's cache.
    pub fn load(nftables: Nftables, family: Family, dns_mark: Option<u32>, planner: &Planner) -> Result<Self, Error> {
        let table = Table { family, name: TABLE };
        let empty = || Self {
            nftables: nftables.clone(),
            table,
            subjects: BTreeMap::new(),
            needs: HashMap::new(),
            chains: HashSet::new(),
            groups: HashSet::new(),
            barred: BTreeSet::new(),
            emptied: HashSet::new(),
        };
        let mut this = empty();
        let fill = |batch: &mut Batch| {
            this = empty();
            this.write_rulings(batch, planner);
            this.write_barred(batch, planner);
        };
        let leftovers = nftables.replace(table, &FIXED_SETS, &chains::fixed(family, dns_mark), fill)?;
        this.emptied = leftovers.into_iter().filter(|name| !this.chains.contains(name)).collect();
        Ok(this)
    }

    /// What the kernel isolates now, perhaps since an earlier run.
    pub fn isolated(nftables: &Nftables, family: Family) -> Result<Vec<(Direction, IpAddr)>, Error> {
        let mut found = Vec::new();
        for direction in Direction::ALL {
            let table = Table { family, name: TABLE };
            nftables.keys(table, &isolated(direction), |key| {
                found.extend(crate::nft::address(key).map(|ip| (direction, ip)))
            })?;
        }
        Ok(found)
    }

    /// Packets dropped since the table was last loaded.
    pub fn drops(nftables: &Nftables, family: Family, direction: Direction) -> Result<u64, Error> {
        nftables.counted(Table { family, name: TABLE }, &chains::denial(direction))
    }

    /// Writes only what differs, in one transaction.
    pub fn update(&mut self, planner: &Planner, changes: &Changes) -> Result<(), Error> {
        let mut batch = Batch::new(self.table);
        for (group, member, came) in changes.members.iter().filter(|(_, (ip, _), _)| self.table.family.has(*ip)) {
            let (name, element) = (group_name(group), [element(group, *member)]);
            if *came {
                batch.add_elements(&group_set(group, &name), element)
            } else {
                batch.delete_elements(&group_set(group, &name), element)
            }
        }
        if changes.rulings {
            self.write_rulings(&mut batch, planner);
        }
        self.write_barred(&mut batch, planner);
        self.nftables.commit(batch)
    }

    pub fn sweep(&mut self) -> Result<(), Error> {
        let mut batch = Batch::new(self.table);
        self.emptied.drain().for_each(|name| batch.delete_chain(&name));
        self.nftables.commit(batch)
    }

    fn write_barred(&mut self, batch: &mut Batch, planner: &Planner) {
        let barred = planner.barred_from_cache().iter().copied().filter(|(ip, _)| self.table.family.has(*ip)).collect();
        batch.change_keys(&BARRED, &self.barred, &barred, |&(ip, protocol)| Value::from(ip).protocol(protocol));
        self.barred = barred;
    }

    fn write_rulings(&mut self, batch: &mut Batch, planner: &Planner) {
        let family = self.table.family;
        for (group, members) in planner.groups().iter().filter(|(group, _)| !self.groups.contains(group)) {
            let name = group_name(group);
            let set = group_set(group, &name);
            batch.add_set(&set);
            match group {
                Group::Peers(Peer::Ranges(ranges)) => batch.add_elements(&set, Element::ranges(family.ranges(ranges))),
                _ => {
                    batch.add_elements(&set, members.iter().filter(|it| family.has(it.0)).map(|&it| element(group, it)))
                }
            }
        }

        let own = planner.rulings().iter().filter(|((_, ip), _)| family.has(*ip));
        let subjects: BTreeMap<_, _> = own.map(|(&key, ruling)| (key, ruling.clone())).collect();
        let (mut needs, mut fresh) = (HashMap::new(), Vec::new());
        for (&(direction, _), ruling) in &subjects {
            needs.entry((direction, ruling.clone())).or_insert_with_key(|key| {
                self.needs.remove(key).unwrap_or_else(|| {
                    let chains = chains::of_ruling(family, direction, ruling);
                    let names = chains.iter().map(|chain| chain.name.clone()).collect();
                    fresh.extend(chains.into_iter().filter(|chain: &Chain| self.chains.insert(chain.name.clone())));
                    names
                })
            });
        }
        fresh.iter().for_each(|chain| _ = self.emptied.remove(&chain.name));
        batch.add_chains(&fresh);
        write_subjects(batch, &self.subjects, &subjects);

        let needed: HashSet<_> = needs.values().flatten().collect();
        for name in self.chains.extract_if(|name| !needed.contains(name)) {
            batch.flush_chain(&name);
            self.emptied.insert(name);
        }
        self.groups
            .iter()
            .filter(|group| !planner.groups().contains_key(group))
            .for_each(|group| batch.delete_set(&group_name(group)));
        (self.subjects, self.needs, self.groups) = (subjects, needs, planner.groups().keys().cloned().collect());
    }
}

type Subjects = BTreeMap<(Direction, IpAddr), Arc<Ruling>>;

fn write_subjects(batch: &mut Batch, old: &Subjects, new: &Subjects) {
    let key = |ip: IpAddr| Element::key(ip.into());
    for direction in Direction::ALL {
        let only_in = |these: &Subjects, those: &Subjects| -> Vec<_> {
            let differing = these.iter().filter(|&(at, ruling)| at.0 == direction && those.get(at) != Some(ruling));
            differing.map(|(at, ruling)| (at.1, ruling.clone())).collect()
        };
        let (gone, come) = (only_in(old, new), only_in(new, old));
        for set in [rulings(direction), isolated(direction)] {
            batch.delete_elements(&set, gone.iter().map(|it| key(it.0)));
        }
        let verdict = |(ip, ruling): &(IpAddr, Arc<Ruling>)| Element {
            data: Data::Verdict(Verdict::Goto(ruling_name(direction, ruling))),
            ..key(*ip)
        };
        batch.add_elements(&rulings(direction), come.iter().map(verdict));
        batch.add_elements(&isolated(direction), come.iter().map(|it| key(it.0)));
    }
    let [old, new] = [old, new].map(|subjects| subjects.keys().map(|at| at.1).collect::<BTreeSet<_>>());
    batch.change_keys(&SELVES, &old, &new, |&ip| Value::from(ip).ip(ip));
}

fn element(group: &Group, (ip, port): Member) -> Element {
    Element::key(if matches!(group, Group::Port(_)) { std::net::SocketAddr::new(ip, port).into() } else { ip.into() })
}
