//! The NetworkPolicy table of one family.

mod chains;
mod names;
mod sets;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nodeweir_model::Family;
use nodeweir_model::policy::{Diff, Direction, Layout, Planner, PolicyChanges, UpdateScope};

use crate::nft::{Batch, TableId};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-policy";
pub const STANDBY: &str = "nodeweir-policy-standby";

/// How long an unused chain stays, so that packets can leave it. Also, kernels before 6.2 cannot delete a chain right
/// after the element that pointed to it.
const SETTLED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The packet mark that sends a query to the node's DNS cache.
    pub dns_mark: Option<u32>,
    /// Drop forged sources from our plugin's pods. Needed only without the pod network's table, which also does that.
    pub checks_sources: bool,
}

/// After an error the table is in an unknown state: drop this value and load again.
pub struct PolicyTable {
    nftables: Nftables,
    table: TableId,
    settings: Settings,
    layout: Layout,
    /// The names of the base chains that the table has.
    hooks: Vec<String>,
    /// When an update last left something unused.
    unused_since: Instant,
    unused_chains: Vec<String>,
    unused_sets: Vec<String>,
    emptied_chains: HashMap<String, Instant>,
}

impl PolicyTable {
    /// Replaces the whole table. Meanwhile every packet is checked against the old rules, the new ones or both.
    pub fn load(nftables: Nftables, family: Family, settings: Settings, planner: &Planner) -> Result<Self, Error> {
        Self::install(nftables, family, settings, |layout| {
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
        let is_open = !nftables.has_base_rules(TableId { family, name: TABLE })?;
        is_open.then(|| Self::install(nftables.clone(), family, settings, |layout| layout.close(planner))).transpose()
    }

    fn install(
        nftables: Nftables,
        family: Family,
        settings: Settings,
        content: impl FnOnce(&mut Layout) -> Diff,
    ) -> Result<Self, Error> {
        let (table, mut layout) = (TableId { family, name: TABLE }, Layout::new(family));
        let diff = content(&mut layout);
        let hooks = chains::hooks(family, settings, |check| layout.needs(check));
        nftables.install(table, STANDBY, &hooks, |batch| {
            sets::fixed().for_each(|set| batch.add_set(&set));
            batch.add_chains(&chains::fixed(family));
            add_sets_and_chains(batch, family, &diff);
            sets::change_elements(batch, &diff);
        })?;
        let (unused_chains, unused_sets, emptied_chains) = Default::default();
        Ok(Self {
            nftables,
            table,
            settings,
            layout,
            hooks: hooks.into_iter().map(|hook| hook.name).collect(),
            unused_since: Instant::now(),
            unused_chains,
            unused_sets,
            emptied_chains,
        })
    }

    /// What the kernel isolates now, perhaps since an earlier run.
    pub fn isolated(nftables: &Nftables, family: Family) -> Result<Vec<(Direction, IpAddr)>, Error> {
        let mut found = Vec::new();
        for (name, direction) in [TABLE, STANDBY].into_iter().flat_map(|name| Direction::ALL.map(|it| (name, it))) {
            nftables.elements(TableId { family, name }, &sets::subjects(direction).isolated, |key, _| {
                found.extend(crate::nft::address(key).map(|ip| (direction, ip)))
            })?;
        }
        Ok(found)
    }

    /// Packets dropped since the table was last loaded.
    pub fn drops(nftables: &Nftables, family: Family, direction: Direction) -> Result<u64, Error> {
        nftables.counted(TableId { family, name: TABLE }, &names::denial(direction))
    }

    /// Writes only what differs, for the pods within `scope`. If a set is full, reloads the whole table.
    pub fn update(&mut self, planner: &Planner, changes: &PolicyChanges, scope: UpdateScope) -> Result<(), Error> {
        let diff = self.layout.update(planner, changes, scope);
        match self.write(&diff) {
            Err(error) if error.is_full() => {
                Self::load(self.nftables.clone(), self.table.family, self.settings, planner).map(|table| *self = table)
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
                batch.flush_chain(&name);
                self.emptied_chains.insert(name, Instant::now());
            }
            self.unused_sets.drain(..).for_each(|name| batch.delete_set(&name));
        }
        diff.chains.iter().for_each(|chain| _ = self.emptied_chains.remove(&names::chain(chain)));
        let old = self.emptied_chains.extract_if(|_, emptied| emptied.elapsed() > SETTLED);
        old.for_each(|(name, _)| batch.delete_chain(&name));
        add_sets_and_chains(&mut batch, self.table.family, diff);
        // A new base chain lets everything pass until the second transaction gives it a pod to isolate.
        let mut hooks = chains::hooks(self.table.family, self.settings, |check| self.layout.needs(check));
        let mut idle_hooks = std::mem::replace(&mut self.hooks, hooks.iter().map(|hook| hook.name.clone()).collect());
        hooks.retain(|hook| !idle_hooks.contains(&hook.name));
        idle_hooks.retain(|name| !self.hooks.contains(name));
        batch.add_chains(&hooks);
        self.nftables.commit(batch)?;

        let mut batch = Batch::new(self.table);
        sets::change_elements(&mut batch, diff);
        for name in idle_hooks {
            batch.flush_chain(&name);
            batch.delete_chain(&name);
        }
        if !diff.unused_chains.is_empty() {
            self.unused_since = Instant::now();
        }
        self.unused_chains.extend(diff.unused_chains.iter().map(|chain| names::chain(chain)));
        self.unused_sets.extend(diff.unused_sets.iter().map(|set| names::set(set)));
        self.nftables.commit(batch)
    }
}

fn add_sets_and_chains(batch: &mut Batch, family: Family, diff: &Diff) {
    diff.sets.iter().for_each(|(set, members)| sets::add(batch, set, members));
    batch.add_chains(&diff.chains.iter().map(|chain| chains::of(family, chain)).collect::<Vec<_>>());
}
