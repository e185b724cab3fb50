//! Whole tables: ways to load one while packets pass, and their removal.

use std::collections::HashSet;
use std::sync::mpsc;
use std::{panic, thread};

use nodeweir_model::Family;

use super::batch::{LOCKED, PERSISTENT};
use super::read::DORMANT;
use super::shape::{ChainShape, SetShape};
use super::{Batch, Chain, Holds, Nftables, Set, TableId};
use crate::Error;

impl Nftables {
    /// Makes a table that does not exist yet. Each call of `fill` adds some content, and says whether there was any.
    ///
    /// No packet sees the table before the last commit hooks it. So the content can go in pieces, which take less memory
    /// and let other tables' commits pass in between.
    pub(crate) fn create(
        &self,
        table: TableId,
        sets: &[Set],
        chains: &[Chain],
        mut fill: impl FnMut(&mut Batch) -> bool,
    ) -> Result<(), Error> {
        let (hooks, plain): (Vec<_>, Vec<_>) = chains.iter().cloned().partition(Chain::is_base);
        let mut batch = Batch::new(table);
        batch.add_table_with_flags(self.lock_flags());
        for set in sets {
            batch.add_set(set);
        }
        batch.add_chains(&plain);
        thread::scope(|scope| {
            // The kernel takes one piece while we encode the next.
            let (pieces, encoded) = mpsc::sync_channel(0);
            let commit_all = || encoded.into_iter().try_for_each(|piece| self.commit(piece));
            let committer = thread::Builder::new().spawn_scoped(scope, commit_all);
            let committer = committer.map_err(Error::during("start a thread"))?;
            while fill(&mut batch) {
                // Nothing receives after a commit has failed.
                if batch.take_piece().is_some_and(|piece| pieces.send(piece).is_err()) {
                    break;
                }
            }
            drop(pieces);
            committer.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
        })?;
        self.commit(batch)?;
        // The hooks get a commit of their own, since an interval set takes effect slightly after its commit's rules.
        let mut batch = Batch::new(table);
        batch.add_chains(&hooks);
        self.commit(batch)
    }

    /// Makes the table hold these sets and chains and what `fill` adds, in one transaction.
    ///
    /// Base chains stay hooked and dynamic sets are kept, but a packet in flight during the commit can miss a map.
    /// Unwanted chains are only emptied, since older kernels cannot delete them yet; their names are returned.
    ///
    /// The table is never deleted, so no error costs it its records. A chain or a dynamic set that cannot be changed in
    /// place, such as a chain on another hook, is made anew by itself.
    pub(crate) fn replace(
        &self,
        table: TableId,
        sets: &[Set],
        chains: &[Chain],
        fill: impl FnMut(&mut Batch),
    ) -> Result<Vec<String>, Error> {
        self.replace_keeping(table, sets, chains, &HashSet::new(), fill)
    }

    /// As [`replace`](Self::replace), but it leaves the sets that are named in `kept` as they are.
    pub(crate) fn replace_keeping(
        &self,
        table: TableId,
        sets: &[Set],
        chains: &[Chain],
        kept: &HashSet<String>,
        mut fill: impl FnMut(&mut Batch),
    ) -> Result<Vec<String>, Error> {
        let mut leftovers: Vec<String> = Vec::new();
        let mut misplaced: Vec<String> = Vec::new();
        for (name, shape) in self.chain_shapes(table)? {
            match chains.iter().find(|chain| chain.name == name) {
                Some(wanted) if ChainShape::of(wanted) == shape => {}
                None if shape.is_none() => leftovers.push(name),
                _ => misplaced.push(name),
            }
        }
        let mut old_sets: Vec<(String, SetShape)> = self.set_shapes(table)?;
        old_sets.retain(|(name, shape)| {
            let mut dynamic = sets.iter().filter(|set| matches!(set.holds, Holds::Records | Holds::RecordedNumbers));
            !kept.contains(name) && !dynamic.any(|set| set.name == name && SetShape::of(set, table.family) == *shape)
        });

        let flags: u32 = self.take_over(table)?;
        let emptying = || {
            let mut batch = Batch::new(table);
            batch.add_table_with_flags(flags);
            batch.flush_rules();
            for (name, _) in &old_sets {
                batch.delete_set(name);
            }
            batch
        };
        let mut write = |mut batch: Batch| {
            for name in &misplaced {
                batch.delete_chain(name);
            }
            for set in sets {
                batch.add_set(set);
            }
            batch.add_chains(chains);
            fill(&mut batch);
            self.commit(batch)
        };
        match write(emptying()) {
            // Before Linux 6.2, a chain cannot go in one commit with a map that leads to it.
            Err(error) if error.is_busy() && !misplaced.is_empty() => {
                self.commit(emptying())?;
                write(Batch::new(table))?;
            }
            outcome => outcome?,
        }
        Ok(leftovers)
    }

    fn lock_flags(&self) -> u32 {
        if self.locks_tables() { LOCKED } else { 0 }
    }

    /// Wakes a dormant table, and locks one that an earlier agent had locked. Returns the flags to write the table with,
    /// since the kernel would not take every one of them off.
    ///
    /// This needs a commit of its own, since the kernel adds no base chain in a commit that changes a table's flags.
    fn take_over(&self, table: TableId) -> Result<u32, Error> {
        let lock: u32 = self.lock_flags();
        let Some(old) = self.table_flags(table)? else { return Ok(lock) };
        let awake: u32 = old & !DORMANT;
        let new: u32 = if old & PERSISTENT != 0 { awake | lock } else { awake };
        if new != old {
            let mut batch = Batch::new(table);
            batch.add_table_with_flags(new);
            self.commit(batch)?;
        }
        Ok(new)
    }

    /// Recreates the table, [locked](Self::lock_tables) if possible, with the base chains `hooks` and what `fill` adds.
    /// No packet passes unfiltered, even if the process dies halfway.
    ///
    /// No single transaction can guarantee that, and a table can be locked only when it is created. So a copy named
    /// `standby` filters packets until the table is back.
    pub(crate) fn install(
        &self,
        table: TableId,
        standby: &'static str,
        hooks: &[Chain],
        fill: impl Fn(&mut Batch),
    ) -> Result<(), Error> {
        let create = |table| {
            let mut batch = Batch::new(table);
            batch.delete_table();
            batch.add_table_with_flags(self.lock_flags());
            fill(&mut batch);
            self.commit(batch)?;
            // Hook the chains in a second commit, since an interval set takes effect slightly after its commit's rules.
            let mut batch = Batch::new(table);
            batch.add_chains(hooks);
            self.commit(batch)
        };
        let standby = TableId { name: standby, ..table };
        if self.has_base_rules(table)? {
            create(standby)?;
            self.retire(table)?;
        }
        create(table)?;
        if self.exists(standby)? {
            self.retire(standby)?;
            self.remove(standby.family, standby.name)?;
        }
        Ok(())
    }

    /// Lets packets leave a table, once another has taken over. One that is in a table at its deletion is dropped.
    fn retire(&self, table: TableId) -> Result<(), Error> {
        self.wait_for_packets()?;
        let mut batch = Batch::new(table);
        batch.flush_rules();
        self.commit(batch)?;
        self.wait_for_packets()
    }

    /// Waits until every packet that entered netfilter before the call has left it. It aborts a batch, which makes the
    /// kernel wait for an RCU grace period.
    pub(crate) fn wait_for_packets(&self) -> Result<(), Error> {
        self.try_chains(Family::V4, &[])
    }

    /// In either family.
    pub fn has_table(&self, name: &'static str) -> Result<bool, Error> {
        Ok(self.exists(TableId { family: Family::V4, name })? || self.exists(TableId { family: Family::V6, name })?)
    }

    /// Says whether there was such a table.
    pub fn remove(&self, family: Family, name: &'static str) -> Result<bool, Error> {
        let table = TableId { family, name };
        let mut batch = Batch::new(TableId { family, name });
        let exists = self.exists(table)?;
        if exists {
            batch.delete_table();
        }
        self.commit(batch).map(|()| exists)
    }
}

#[test]
fn an_error_that_passes_costs_the_table_nothing() {
    use super::{Element, Field, Value};

    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).expect("this test needs root");
    let nftables = Nftables::open().unwrap();
    let table = TableId { family: Family::V4, name: "test" };
    let records = Set::new("records", &[Field::Source], Holds::Records);
    let record = Element::key(Value::of(&[10, 0, 0, 1]));
    nftables.replace(table, &[records], &[], |batch| batch.add_elements(&records, [record.clone()])).unwrap();

    let mut is_first = true;
    let fails_once = |batch: &mut Batch| {
        if std::mem::take(&mut is_first) {
            batch.flush_chain("missing");
        }
    };
    assert!(nftables.replace(table, &[records], &[], fails_once).is_err());
    assert!(nftables.has_element(table, &records, &record).unwrap());
}
