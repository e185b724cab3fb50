//! The bits by which the programs tell, without a hash lookup, that a TCP segment's connection is not admitted.

use std::collections::BTreeMap;

use aya::maps::{Array, MapData};
use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_ebpf_common::fast_path::connection::FilterBit;

use crate::Error;

pub(super) struct PortFilter {
    words: Array<MapData, u64>,
    /// How many tuples have each bit that is set.
    users: BTreeMap<FilterBit, u32>,
}

impl PortFilter {
    pub fn new(words: Array<MapData, u64>) -> Self {
        Self { words, users: BTreeMap::new() }
    }

    pub fn add(&mut self, tuple: &Tuple) -> Result<(), Error> {
        let bit = FilterBit::of(tuple.ports);
        *self.users.entry(bit).or_default() += 1;
        self.edit(bit, |word| word | bit.mask())
    }

    pub fn remove(&mut self, tuple: &Tuple) -> Result<(), Error> {
        let bit = FilterBit::of(tuple.ports);
        if let Some(users @ 2..) = self.users.get_mut(&bit) {
            *users -= 1;
            return Ok(());
        }
        self.users.remove(&bit);
        self.edit(bit, |word| word & !bit.mask())
    }

    fn edit(&mut self, bit: FilterBit, change: impl FnOnce(u64) -> u64) -> Result<(), Error> {
        let written = self.words.get(&bit.word(), 0).and_then(|word| self.words.set(bit.word(), change(word), 0));
        written.map_err(Error::bpf("update the fast path's filter of ports"))
    }
}
