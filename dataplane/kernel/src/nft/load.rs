//! Whole tables: ways to load one while packets pass, and their removal.

use std::collections::HashSet;
use std::sync::mpsc;
use std::{panic, thread};

use nodeweir_model::Family;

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
        batch.add_table(false);
        sets.iter().for_each(|set| batch.add_set(set));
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
        batch.add_chains(&hooks);
        self.commit(batch)
    }

    /// Makes the table hold these sets and chains and what `fill` adds, in one transaction.
    ///
    /// Base chains stay hooked and dynamic sets are kept, but a packet in flight during the commit can miss a map.
    /// Unwanted chains are only emptied, since older kernels cannot delete them yet; their names are returned.
    pub(crate) fn replace(
        &self,
        table: TableId,
        sets: &[Set],
        chains: &[Chain],
        mut fill: impl FnMut(&mut Batch),
    ) -> Result<Vec<String>, Error> {
        let mut write = |mut batch: Batch| {
            sets.iter().for_each(|set| batch.add_set(set));
            batch.add_chains(chains);
            fill(&mut batch);
            self.commit(batch)
        };
        let mut leftovers = self.names(table, libc::NFT_MSG_GETCHAIN, 3)?;
        let wanted: HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        leftovers.retain(|name| !wanted.contains(name));

        let mut batch = Batch::new(table);
        batch.add_table(false);
        batch.flush_rules();
        let holds_records = |name: &str| {
            sets.iter().any(|s| s.name == name && matches!(s.holds, Holds::Records | Holds::RecordedNumbers))
        };
        let old_sets = self.names(table, libc::NFT_MSG_GETSET, 2)?;
        // Anonymous sets, whose names start with two underscores, go with their rules.
        old_sets
            .iter()
            .filter(|set| !holds_records(set) && !set.starts_with("__"))
            .for_each(|set| batch.delete_set(set));
        if write(batch).is_ok() {
            return Ok(leftovers);
        }

        // Something in the table cannot be changed in place, such as a chain on another hook.
        let mut batch = Batch::new(table);
        batch.delete_table();
        batch.add_table(false);
        write(batch).map(|()| Vec::new())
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
            batch.add_table(self.locks_tables());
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
        let (table, mut batch) = (TableId { family, name }, Batch::new(TableId { family, name }));
        let exists = self.exists(table)?;
        if exists {
            batch.delete_table();
        }
        self.commit(batch).map(|()| exists)
    }
}
