//! The table's sets of ranges and addresses.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::nft::Field::Source;
use crate::nft::{Batch, Element, Holds, Set};

pub const NODES: Set = Set::new("nodes", &[Source], Holds::Keys);
pub const OWN_AND_TUNNELLED: Set = Set::new("own-and-tunnelled", &[Source], Holds::Ranges);
pub const EXEMPT: Set = Set::new("exempt", &[Source], Holds::Ranges);
pub const SEALED_RANGES: Set = Set::new("sealed-ranges", &[Source], Holds::Ranges);
pub const SEALED_NODES: Set = Set::new("sealed-nodes", &[Source], Holds::Keys);

/// A set with its content. Adjacent ranges are not merged, so that each can come and go without a gap in the others.
pub struct Ranges {
    set: Set<'static>,
    /// No two overlap.
    ranges: BTreeSet<IpNet>,
}

impl Ranges {
    pub fn new<'a>(set: Set<'static>, ranges: impl IntoIterator<Item = &'a IpNet>) -> Self {
        let mut ranges: Vec<IpNet> = ranges.into_iter().map(IpNet::trunc).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|range, earlier| earlier.contains(&*range));
        Self { set, ranges: BTreeSet::from_iter(ranges) }
    }

    pub fn create(&self, batch: &mut Batch) {
        batch.add_set(&self.set);
        batch.add_elements(&self.set, self.elements(self.ranges.iter()));
    }

    /// Whether the set can hold the ranges of both at once.
    pub fn fits_beside(&self, other: &Self) -> bool {
        Vec::from_iter(self.ranges.union(&other.ranges)).windows(2).all(|pair| !pair[0].contains(pair[1]))
    }

    pub fn add_beyond(&self, old: &Self, batch: &mut Batch) {
        batch.add_elements(&self.set, self.elements(self.ranges.difference(&old.ranges)));
    }

    pub fn delete_beyond(&self, new: &Self, batch: &mut Batch) {
        batch.delete_elements(&self.set, self.elements(self.ranges.difference(&new.ranges)));
    }

    fn elements<'a>(&self, ranges: impl Iterator<Item = &'a IpNet>) -> Vec<Element> {
        match self.set.holds {
            Holds::Ranges => ranges.flat_map(|range| Element::range(range.network(), range.broadcast())).collect(),
            _ => ranges.map(|address| Element::key(address.addr().into())).collect(),
        }
    }
}
