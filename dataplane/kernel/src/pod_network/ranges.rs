use ipnet::IpNet;
use nodeweir_model::Digest;

use crate::nft::Field::Source;
use crate::nft::{Batch, Element, Holds, Set};

/// A set that is named after its content, and so never changes under a packet.
pub struct Ranges {
    pub name: String,
    ranges: Vec<IpNet>,
}

impl Ranges {
    pub fn new(purpose: &str, ranges: Vec<IpNet>) -> Self {
        Self { name: format!("{purpose}-{}", Digest::of(&ranges)), ranges }
    }

    pub fn set(&self) -> Set<'_> {
        Set::new(&self.name, &[Source], Holds::Ranges)
    }

    pub fn add_to(&self, batch: &mut Batch) {
        batch.add_set(&self.set());
        batch.add_elements(&self.set(), Element::ranges(self.ranges.clone()));
    }
}
