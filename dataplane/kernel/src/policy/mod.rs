//! The policy table of one family.

mod causes;
mod chains;
mod hooks;
mod learnt;
mod memo;
mod names;
mod nic;
mod nic_hooks;
mod place;
mod sets;
mod settings;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nodeweir_model::Family;
use nodeweir_model::policy::{
    Diff, Direction, Layout, Learnt, Path, Planner, PolicyChain, PolicyChanges, Record, SharedLearnt, UpdateScope,
};
use nodeweir_model::services::Name;

pub use self::nic::NicTables;
use self::place::Place;
pub use self::place::{DROPS, STANDBY, TABLE};
pub use self::settings::Settings;
use crate::nft::{Batch, Set, TableId};
use crate::{Error, Nftables};

/// How long an unused chain stays, so that packets can leave it. Also, kernels before 6.2 cannot delete a chain right
/// after the element that pointed to it.
const SETTLED: Duration = Duration::from_secs(1);

/// What the kernel holds, perhaps since an earlier run.
#[derive(Debug, Default)]
pub struct InstalledPolicy {
    /// The pods that a NetworkPolicy isolates.
    pub isolated: Vec<(Direction, IpAddr)>,
    /// The pods that any policy selects.
    pub judged: Vec<IpAddr>,
    pub records: Vec<(Record, Instant)>,
    /// The table has the set `learnt-v1`, and so has marked open connections with conntrack labels.
    pub has_labels: bool,
}

/// After an error the table is in an unknown state: drop this value and load again.
pub struct PolicyTable {
    nftables: Nftables,
    table: TableId,
    place: Place,
    layout: Layout,
    /// The names of the base chains that the table has.
    hooks: Vec<String>,
    /// The memos' sets and chains come with the first tier that needs them.
    has_memos: bool,
    /// When an update last left something unused.
    unused_since: Instant,
    unused_chains: Vec<String>,
    unused_sets: Vec<String>,
    emptied_chains: HashMap<String, Instant>,
}

impl PolicyTable {
    /// Replaces the whole table. Meanwhile every packet is checked against the old rules, the new ones or both.
    pub fn load(nftables: Nftables, family: Family, settings: Settings, planner: &Planner) -> Result<Self, Error> {
        Self::load_at(nftables, family, Place::Node(settings), planner)
    }

    fn load_at(nftables: Nftables, family: Family, place: Place, planner: &Planner) -> Result<Self, Error> {
        Self::install(nftables, family, place, planner, |layout| {
            layout.update(planner, &PolicyChanges::default(), UpdateScope::All)
        })
    }

    /// If the table's rules are gone, writes a small one that isolates the pods and allows them nothing.
    /// An [`update`](Self::update) then brings the rest.
    pub fn deny_all_if_flushed(
        nftables: &Nftables,
        family: Family,
        settings: Settings,
        planner: &Planner,
    ) -> Result<Option<Self>, Error> {
        if nftables.has_base_rules(TableId { family, name: TABLE })? {
            return Ok(None);
        }
        Self::install(nftables.clone(), family, Place::Node(settings), planner, |it| it.close(planner)).map(Some)
    }

    fn install(
        nftables: Nftables,
        family: Family,
        place: Place,
        planner: &Planner,
        content: impl FnOnce(&mut Layout) -> Diff,
    ) -> Result<Self, Error> {
        let drops = place.drops();
        let table = TableId { family, name: drops.table };
        let mut layout = place.layout(family);
        let mut name_sets = planner.learnt.lock_tables();
        name_sets[family] = None;
        let diff = content(&mut layout);
        let hooks = place.hooks(family, |check| layout.needs(check));
        let has_memos = needs_memos(&diff);
        nftables.install(table, place.standby(), &hooks, |batch| {
            if has_memos {
                memo::add(batch, family);
            }
            for set in sets::fixed().chain([learnt::RECORDS]).chain(drops.sets()) {
                batch.add_set(&set);
            }
            batch.add_chains(&drops.chains(&nftables, family));
            batch.add_chains(&chains::fixed(family));
            add_sets_and_chains(batch, family, place, &diff);
            sets::change_elements(batch, &diff);
            learnt::write(batch, &diff.expiries);
        })?;
        name_sets[family] = Some(layout.name_sets().clone());

        Ok(Self {
            nftables,
            table,
            place,
            layout,
            hooks: hooks.into_iter().map(|hook| hook.name).collect(),
            has_memos,
            unused_since: Instant::now(),
            unused_chains: Vec::new(),
            unused_sets: Vec::new(),
            emptied_chains: HashMap::new(),
        })
    }

    pub fn installed(nftables: &Nftables, family: Family) -> Result<InstalledPolicy, Error> {
        let mut found = InstalledPolicy::default();
        for table in [TABLE, STANDBY].map(|name| TableId { family, name }) {
            let addresses = |set: Set| {
                let mut all = Vec::new();
                nftables.elements(table, &set, |key, _| all.extend(crate::nft::address(key))).map(|()| all)
            };
            for direction in Direction::ALL {
                found.isolated.extend(addresses(sets::isolated(direction))?.into_iter().map(|ip| (direction, ip)));
            }
            for path in Path::ALL {
                found.judged.extend(addresses(sets::subjects(path))?);
            }
            found.records.extend(learnt::read(nftables, table)?);
            found.has_labels |= nftables.has_set(table, &learnt::RECORDS_V1)?;
        }
        Ok(found)
    }

    /// Each pod with each path on which the table can deny it something.
    pub fn subjects(&self) -> impl Iterator<Item = (Path, IpAddr)> {
        self.layout.subjects()
    }

    pub fn has_subject(&self, path: Path, ip: IpAddr) -> bool {
        self.layout.has_subject(path, ip)
    }

    /// Packets that an audited policy would have dropped, since the table was last loaded.
    pub fn audited_drops(
        nftables: &Nftables,
        family: Family,
        direction: Direction,
        policy: &Name,
    ) -> Result<u64, Error> {
        nftables.counted(TableId { family, name: TABLE }, &names::chain(&PolicyChain::counter(direction, policy)))
    }

    /// Packets dropped since the table was last loaded.
    pub fn drops(nftables: &Nftables, family: Family, direction: Direction) -> Result<u64, Error> {
        let counted = |chain: &str| nftables.counted(TableId { family, name: TABLE }, chain);
        let forged = if direction == Direction::Egress { counted(names::FORGERY)? } else { 0 };
        Ok(counted(&names::denial(direction))? + forged)
    }

    /// Writes only what differs, for the pods within `scope`. If a set is full, reloads the whole table.
    pub fn update(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Result<(), Error> {
        let mut diff = self.layout.update_rules(planner, changes, scope);
        // DNS answers are learnt meanwhile, unless the update changes the sets that they go to.
        let outcome = if self.layout.has_name_changes(planner, changes, scope) {
            let mut name_sets = planner.learnt.lock_tables();
            diff.expiries = self.layout.update_names(planner, changes, scope);
            let outcome = self.write(&diff);
            name_sets[self.table.family] = outcome.is_ok().then(|| self.layout.name_sets().clone());
            outcome
        } else {
            self.write(&diff)
        };
        match outcome {
            Err(error) if error.is_full() => {
                Self::load_at(self.nftables.clone(), self.table.family, self.place, planner).map(|it| *self = it)
            }
            outcome => outcome,
        }
    }

    /// The first transaction creates sets and chains that no packet reaches yet, and the second puts them in force.
    fn write(&mut self, diff: &Diff) -> Result<(), Error> {
        let mut batch = Batch::new(self.table);
        // Clear unused chains and sets first: new ones may reuse their names, and rapid changes would pile them up.
        if !diff.chains.is_empty() || self.unused_since.elapsed() > SETTLED {
            for name in self.unused_chains.drain(..) {
                batch.harmless(|batch| batch.flush_chain(&name));
                self.emptied_chains.insert(name, Instant::now());
            }
            for name in self.unused_sets.drain(..) {
                batch.delete_set(&name);
            }
        }
        for chain in &diff.chains {
            self.emptied_chains.remove(&names::chain(chain));
        }
        let old = self.emptied_chains.extract_if(|_, emptied| emptied.elapsed() > SETTLED);
        for (name, _) in old {
            batch.harmless(|batch| batch.delete_chain(&name));
        }
        if needs_memos(diff) && !self.has_memos {
            self.has_memos = true;
            batch.harmless(|batch| memo::add(batch, self.table.family));
        }
        batch.harmless(|batch| add_sets_and_chains(batch, self.table.family, self.place, diff));
        sets::remove_elements(&mut batch, &diff.withdrawn);
        // A new base chain lets everything pass until the second transaction gives it a pod to judge.
        let idle_hooks =
            if diff.added.is_empty() && diff.removed.is_empty() { Vec::new() } else { self.add_hooks(&mut batch) };
        let mut concerns = batch.concerns();
        self.nftables.commit(batch)?;
        let withdrawn: HashSet<_> = diff.withdrawn.iter().collect();
        if !withdrawn.is_empty() && diff.added.iter().any(|element| withdrawn.contains(element)) {
            self.nftables.wait_for_packets()?;
        }

        let mut batch = Batch::new(self.table);
        sets::change_elements(&mut batch, diff);
        learnt::write(&mut batch, &diff.expiries);
        for name in idle_hooks {
            batch.flush_chain(&name);
            batch.delete_chain(&name);
        }
        if !diff.unused_chains.is_empty() {
            self.unused_since = Instant::now();
        }
        self.unused_chains.extend(diff.unused_chains.iter().map(|chain| names::chain(chain)));
        self.unused_sets.extend(diff.unused_sets.iter().flat_map(|set| names::sets(set)));
        if diff.outdates_memos {
            memo::forget(&mut batch);
            concerns.extend(batch.concerns());
            self.nftables.commit(batch)?;
            // The flush has missed what the old rules added while the kernel worked on that transaction, and what the
            // packets that are still in them will add.
            self.nftables.wait_for_packets()?;
            batch = Batch::new(self.table);
            memo::forget(&mut batch);
            // Until now, a memo could give these flows their old verdict once more.
            batch.add_concerns(concerns);
        }
        self.nftables.commit(batch)
    }

    /// Adds the base chains that are missing, and returns the names of those that are no longer needed.
    fn add_hooks(&mut self, batch: &mut Batch) -> Vec<String> {
        let mut hooks = self.place.hooks(self.table.family, |check| self.layout.needs(check));
        let mut idle_hooks = std::mem::replace(&mut self.hooks, hooks.iter().map(|hook| hook.name.clone()).collect());
        hooks.retain(|hook| !idle_hooks.contains(&hook.name));
        idle_hooks.retain(|name| !self.hooks.contains(name));
        batch.add_chains(&hooks);
        idle_hooks
    }
}

/// Makes a `change`, and writes the records that it returns. Any thread may call this. After an error, load again.
pub fn change_learnt(
    nftables: &Nftables,
    shared: &SharedLearnt,
    change: impl FnOnce(&mut Learnt) -> Vec<Record>,
) -> Result<(), Error> {
    let mut name_sets = shared.lock_tables();
    let records = change(&mut shared.lock());
    let write = |family: Family| {
        // The table gets the records when it is loaded.
        let Some(sets) = &name_sets[family] else { return Ok(()) };
        let expiries = sets.expiries(&shared.lock(), &records);
        if expiries.is_empty() {
            return Ok(());
        }
        let commit = || {
            let mut batch = Batch::new(TableId { family, name: TABLE });
            learnt::write(&mut batch, &expiries);
            nftables.commit(batch)
        };
        // On older kernels, an element can expire between two messages of a batch.
        let outcome = commit().or_else(|error| if error.is_missing() { commit() } else { Err(error) });
        // The table now lacks a record, which a repeated answer would not write again.
        outcome.inspect_err(|_| name_sets[family] = None)
    };
    // Go on after a failure, or the other family would never get its records.
    Family::ALL.map(write).into_iter().collect()
}

fn needs_memos(diff: &Diff) -> bool {
    diff.chains.iter().any(|chain| chain.memo.is_some())
}

fn add_sets_and_chains(batch: &mut Batch, family: Family, place: Place, diff: &Diff) {
    for (set, members) in &diff.sets {
        sets::add(batch, set, members);
    }
    batch.add_chains(&diff.chains.iter().map(|chain| chains::of(family, place, chain)).collect::<Vec<_>>());
}
