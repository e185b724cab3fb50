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
    /// The name of the copy that protects pods while this table is reloaded.
    pub standby: Option<&'static str>,
    /// This lets the other program finish. After a flush of the ruleset, it also decides which table comes back first.
    pub repair_delay: Duration,
}

impl TableSpec {
    pub const fn named(name: &'static str) -> Self {
        Self { name, standby: None, repair_delay: Duration::from_millis(50) }
    }
}

/// What we know of one family's table. Only a `Written` one can be updated, and the others need a load.
#[derive(Default)]
enum Content<T> {
    #[default]
    Unwritten,
    Written(T),
    /// A write has failed.
    Unknown,
    /// Another program has changed it.
    Damaged,
}

/// `T` remembers what was written.
pub struct ManagedTable<T> {
    pub nftables: Nftables,
    spec: TableSpec,
    content: PerFamily<Content<T>>,
    repairs: Counter,
    swept: Instant,
}

impl<T> ManagedTable<T> {
    pub(super) fn new(spec: TableSpec, nftables: Nftables, repairs: Counter) -> Self {
        Self { nftables, spec, content: PerFamily::default(), repairs, swept: Instant::now() }
    }

    pub fn get(&self, family: Family) -> Option<&T> {
        if let Content::Written(table) = &self.content[family] { Some(table) } else { None }
    }

    pub fn get_mut(&mut self, family: Family) -> Option<&mut T> {
        if let Content::Written(table) = &mut self.content[family] { Some(table) } else { None }
    }

    /// Calls `update` if the kernel's content is known, and `load` otherwise.
    pub fn write(
        &mut self,
        family: Family,
        load: impl FnOnce(Nftables) -> Result<T, Error>,
        update: impl FnOnce(&mut T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.get_mut(family) {
            Some(table) => update(table).inspect_err(|_| self.forget(family)),
            None => load(self.nftables.clone()).map(|table| self.content[family] = Content::Written(table)),
        }
    }

    pub fn remove(&mut self, family: Family) -> Result<(), Error> {
        self.content[family] = Content::Unwritten;
        self.nftables.remove(family, self.spec.name).map(drop)
    }

    /// Makes the next write a load.
    pub fn forget(&mut self, family: Family) {
        if self.get(family).is_some() {
            self.content[family] = Content::Unknown;
        }
    }

    pub fn is_damaged(&self, family: Family) -> bool {
        matches!(self.content[family], Content::Damaged)
    }

    /// Call when another program has changed the table. Both families are then loaded again.
    pub(super) fn note_damage(&mut self) -> Due {
        let mut due = Due::Never;
        for family in Family::ALL {
            if let Content::Written(_) | Content::Unknown = self.content[family] {
                self.content[family] = Content::Damaged;
                due = Due::Exactly(self.spec.repair_delay);
            }
        }
        if due != Due::Never {
            warn!(table = self.spec.name, "another program may have changed our nftables table; writing it again");
            self.repairs.inc();
        }
        due
    }

    /// Calls `sweep` to delete what is unused, at most once a `period`. Returns the families for which it failed.
    pub fn sweep(&mut self, period: Duration, sweep: fn(&mut T) -> Result<(), Error>) -> Vec<Family> {
        let mut failed = Vec::new();
        if self.swept.elapsed() >= period {
            self.swept = Instant::now();
            for family in Family::ALL {
                if let Some(Err(error)) = self.get_mut(family).map(sweep) {
                    warn!("{error}");
                    self.forget(family);
                    failed.push(family);
                }
            }
        }
        failed
    }
}

#[test]
fn damage_is_counted_once_even_after_a_failed_write_and_ends_with_each_familys_load() {
    let _lab = nodeweir_lab::Lab::enter();
    let mut table = ManagedTable::new(TableSpec::named("test"), Nftables::open().unwrap(), Counter::default());
    assert_eq!(table.note_damage(), Due::Never);
    for family in Family::ALL {
        table.write(family, |_| Ok(()), |()| unreachable!()).unwrap();
        let failure = || Error::Bpf { operation: "write".into(), cause: "flushed".into(), code: None };
        table.write(family, |_| unreachable!(), |()| Err(failure())).unwrap_err();
    }
    assert_eq!([table.note_damage(), table.note_damage()], [Due::Exactly(table.spec.repair_delay), Due::Never]);
    table.write(Family::V4, |_| Ok(()), |()| unreachable!()).unwrap();
    assert_eq!((Family::ALL.map(|family| table.is_damaged(family)), table.repairs.get()), ([false, true], 1));
}
