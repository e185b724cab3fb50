//! Lets one thread learn from DNS answers while another plans and writes policies.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Learnt, NameSets};
use crate::PerFamily;

#[derive(Clone, Debug, Default)]
pub struct SharedLearnt {
    learnt: Arc<Mutex<Learnt>>,
    tables: Arc<Mutex<PerFamily<Option<NameSets>>>>,
}

impl SharedLearnt {
    /// Never hold it during a plan or a commit.
    pub fn lock(&self) -> MutexGuard<'_, Learnt> {
        self.learnt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sets that each table has, while it is known to hold all records. Whoever writes to those sets or changes them holds this, from
    /// before it reads the records until its commit has ended. Take it before [`lock`](Self::lock).
    pub fn lock_tables(&self) -> MutexGuard<'_, PerFamily<Option<NameSets>>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
