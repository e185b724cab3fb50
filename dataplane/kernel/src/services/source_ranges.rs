//! One set for each distinct list of source ranges.
//!
//! A set of ranges takes effect slightly after its commit's rules, and would turn allowed clients away until then. So a
//! set is named after its content and never changes, and it is written in an earlier commit than the rules that use it.

use std::collections::HashSet;

use nodeweir_model::services::SourceRanges;

use crate::nft::{Batch, Element, Field, Holds, Rule, Set, TableId};
use crate::{Error, Nftables};

pub fn name(list: &SourceRanges) -> String {
    format!("sources-{}", list.id())
}

fn set(name: &str) -> Set<'_> {
    Set::new(name, &[Field::Source], Holds::Ranges)
}

fn elements(list: &SourceRanges) -> impl Iterator<Item = Element> {
    Element::ranges(list.ranges().to_vec())
}

/// Matches the packets of the list's clients.
pub fn admitted(rule: Rule, list: &SourceRanges) -> Rule {
    rule.in_set(&set(&name(list)), &[Field::Source])
}

pub fn add(batch: &mut Batch, list: &SourceRanges) {
    let name: String = name(list);
    batch.add_set(&set(&name));
    batch.add_elements(&set(&name), elements(list));
}

/// Whether the kernel's set holds exactly this list.
pub fn is_intact(nftables: &Nftables, table: TableId, list: &SourceRanges) -> Result<bool, Error> {
    nftables.has_ranges(table, &set(&name(list)), elements(list))
}

/// Call before a reload. It writes the sets that are missing, and returns the names of all that the reload must keep.
/// The others have been tampered with, and the reload makes them anew.
pub fn prepare(nftables: &Nftables, table: TableId, lists: HashSet<&SourceRanges>) -> Result<HashSet<String>, Error> {
    if lists.is_empty() || !nftables.exists(table)? {
        return Ok(HashSet::new());
    }
    let present: HashSet<String> = nftables.set_names(table)?;
    let mut ready: HashSet<String> = HashSet::new();
    let mut batch = Batch::new(table);
    for list in lists {
        if !present.contains(&name(list)) {
            batch.harmless(|batch| add(batch, list));
        } else if !is_intact(nftables, table, list)? {
            continue;
        }
        ready.insert(name(list));
    }
    nftables.commit(batch).map(|()| ready)
}
