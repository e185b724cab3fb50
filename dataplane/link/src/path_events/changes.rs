//! What a round of events amounts to.

use std::collections::BTreeSet;

use nodeweir_model::Concern;

#[derive(Debug, Default)]
pub struct PathChanges {
    pub concerns: BTreeSet<Concern>,
    pub qdiscs: Vec<QdiscChange>,
}

#[derive(Clone, Copy, Debug)]
pub enum QdiscChange {
    Added {
        link: u32,
    },
    /// The qdisc, or one of its filters.
    Deleted {
        link: u32,
    },
    /// Events were lost.
    Unknown,
}
