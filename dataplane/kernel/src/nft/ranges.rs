//! Sets of ranges that are safe to replace while packets pass.

use ipnet::IpNet;
use nodeweir_model::Digest;

use super::Field::Source;
use super::{Batch, Element, Holds, Set};

/// A set that is named after its content, and so never changes under a packet. While a commit adds or deletes a range,
/// Linux 6.12 also matches addresses between the ranges.
#[derive(PartialEq, Eq)]
pub struct Ranges {
    pub name: String,
    /// Nodes' ranges are mostly adjacent, so few are left.
    merged: Vec<IpNet>,
}

impl Ranges {
    pub fn new<'a>(purpose: &str, ranges: impl IntoIterator<Item = &'a IpNet>) -> Self {
        let merged = IpNet::aggregate(&ranges.into_iter().copied().collect());
        Self { name: format!("{purpose}-{}", Digest::of(&merged)), merged }
    }

    pub fn set(&self) -> Set<'_> {
        Set::new(&self.name, &[Source], Holds::Ranges)
    }

    pub fn add_to(&self, batch: &mut Batch) {
        batch.add_set(&self.set());
        batch.add_elements(&self.set(), Element::ranges(self.merged.clone()));
    }
}
