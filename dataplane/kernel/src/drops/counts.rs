//! Reads the exact numbers of a table's drops.

use std::net::IpAddr;

use nodeweir_model::Family;
use nodeweir_model::drops::Cause;

use super::rules::{self, Drops, UNLOGGED};
use crate::nft::{self, Field, Set, TableId};
use crate::{Error, Nftables};

/// Whose packets a count is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Pod(IpAddr),
    /// By its index.
    Link(u32),
}

/// Names one counter. It ends some time after its last packet, or with its table, and may then start again from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counted {
    table: TableId,
    /// `None` for the packets, of any cause, that were not logged.
    pub cause: Option<Cause>,
    pub subject: Subject,
}

impl Drops {
    pub fn counts(self, nftables: &Nftables, family: Family) -> Result<Vec<(Counted, u64)>, Error> {
        let table = TableId { family, name: self.table };
        let mut found = Vec::new();
        let tallies = self.causes.iter().filter_map(|&cause| Some((Some(cause), rules::tally(cause)?)));
        for (cause, set) in tallies.chain([(None, UNLOGGED)]) {
            nftables.counts(table, &set, |key, packets| {
                if let Some(subject) = subject(&set, key) {
                    found.push((Counted { table, cause, subject }, packets));
                }
            })?;
        }
        Ok(found)
    }
}

fn subject(set: &Set, key: &[u8]) -> Option<Subject> {
    match set.key {
        [Field::Link] => key.try_into().ok().map(u32::from_ne_bytes).map(Subject::Link),
        _ => nft::address(key).map(Subject::Pod),
    }
}
