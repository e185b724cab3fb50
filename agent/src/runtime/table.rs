//! The life of one of our nftables tables, in both families: load, update, repair and sweep.

use std::time::{Duration, Instant};

use nodeweir_kernel::{Error, Nftables};
use nodeweir_model::{Family, PerFamily};
use prometheus_client::metrics::counter::Counter;
use tracing::warn;

use super::worker::Due;

#[derive(Clone, Copy)]
pub struct TableSpec {
    pub name: &'static str,
    /// The name of the copy that protects pods while this table is reloaded. A table that has one can also be locked.
    pub standby: Option<&'static str>,
    /// How soon it is repaired. After a flush of the ruleset, this also decides which table comes back first.
    pub repair: Due,
}

impl TableSpec {
    pub const fn named(name: &'static str) -> Self {
        Self { name, standby: None, repair: Due::SOON }
    }
}

/// `T` remembers what was written. It is dropped whenever the kernel may hold something else, and the next write
/// then loads the whole table.
pub struct ManagedTable<T> {
    pub nftables: Nftables,
    spec: TableSpec,
    written: PerFamily<Option<T>>,
    repairs: Counter,
    is_damaged: bool,
    swept: Instant,
}

impl<T> ManagedTable<T> {
    pub(super) fn new(spec: TableSpec, nftables: Nftables, repairs: Counter) -> Self {
        Self { nftables, spec, written: PerFamily::default(), repairs, is_damaged: false, swept: Instant::now() }
    }

    pub fn get(&self, family: Family) -> Option<&T> {
        self.written[family].as_ref()
    }

    pub fn get_mut(&mut self, family: Family) -> Option<&mut T> {
        self.written[family].as_mut()
    }

    /// Calls `update` if the kernel's content is known, and `load` otherwise.
    pub fn write(
        &mut self,
        family: Family,
        load: impl FnOnce(Nftables) -> Result<T, Error>,
        update: impl FnOnce(&mut T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.written[family] = Some(match self.written[family].take() {
            Some(mut table) => update(&mut table).map(|()| table)?,
            None => load(self.nftables.clone())?,
        });
        self.is_damaged = false;
        Ok(())
    }

    pub fn remove(&mut self, family: Family) -> Result<(), Error> {
        self.forget(family);
        self.nftables.remove(family, self.spec.name).map(drop)
    }

    /// Makes the next write a load.
    pub fn forget(&mut self, family: Family) {
        self.written[family] = None;
    }

    /// Whether another program has changed the table since the last write.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// Call when another program has changed the table.
    pub(super) fn note_damage(&mut self) -> Due {
        if std::mem::take(&mut self.written).iter().any(Option::is_some) {
            warn!(table = self.spec.name, "another program may have changed our nftables table; writing it again");
            self.repairs.inc();
            self.is_damaged = true;
        }
        self.spec.repair
    }

    /// Calls `sweep` to delete what is unused, at most once a `period`. Returns the families for which it failed.
    pub fn sweep(&mut self, period: Duration, sweep: fn(&mut T) -> Result<(), Error>) -> Vec<Family> {
        if self.swept.elapsed() < period {
            return Vec::new();
        }
        self.swept = Instant::now();
        let fails = |table: &mut T| sweep(table).inspect_err(|error| warn!("{error}")).is_err();
        Family::ALL.into_iter().filter(|&family| self.written[family].take_if(fails).is_some()).collect()
    }
}
