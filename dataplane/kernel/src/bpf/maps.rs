//! Brings a map to a wanted content, and writes only what differs.

use std::collections::BTreeMap;

use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, MapData, MapError};
use nodeweir_ebpf_common::Words;

/// What aya's hash maps and tries have in common.
pub trait WritableMap {
    type Key: Ord;
    type Value: PartialEq;

    fn entries(&self) -> Result<BTreeMap<Self::Key, Self::Value>, MapError>;
    fn put(&mut self, key: &Self::Key, value: &Self::Value) -> Result<(), MapError>;
    fn delete(&mut self, key: &Self::Key) -> Result<(), MapError>;
}

/// Deletes first, so that a full map has room for the new entries.
pub fn fill<M: WritableMap>(map: &mut M, wanted: &BTreeMap<M::Key, M::Value>) -> Result<(), MapError> {
    let present = map.entries()?;
    change(map, &present, wanted)
}

/// As [`fill`], for the part of the map that is known to be `present`.
pub fn change<M: WritableMap>(
    map: &mut M,
    present: &BTreeMap<M::Key, M::Value>,
    wanted: &BTreeMap<M::Key, M::Value>,
) -> Result<(), MapError> {
    for key in present.keys().filter(|key| !wanted.contains_key(key)) {
        map.delete(key)?;
    }
    for (key, value) in wanted {
        if present.get(key) != Some(value) {
            map.put(key, value)?;
        }
    }
    Ok(())
}

/// Succeeds if the map has no such key.
pub fn remove<V: Pod>(map: &mut HashMap<MapData, u32, V>, key: u32) -> Result<(), MapError> {
    match map.get(&key, 0) {
        Err(MapError::KeyNotFound) => Ok(()),
        _ => map.remove(&key),
    }
}

impl<V: Pod + PartialEq> WritableMap for HashMap<MapData, u32, V> {
    type Key = u32;
    type Value = V;

    fn entries(&self) -> Result<BTreeMap<u32, V>, MapError> {
        self.iter().collect()
    }

    fn put(&mut self, key: &u32, value: &V) -> Result<(), MapError> {
        self.insert(key, value, 0)
    }

    fn delete(&mut self, key: &u32) -> Result<(), MapError> {
        self.remove(key)
    }
}

/// The key of a trie.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub length: u32,
    pub start: Words,
}

impl WritableMap for LpmTrie<MapData, Words, u8> {
    type Key = Prefix;
    type Value = u8;

    fn entries(&self) -> Result<BTreeMap<Prefix, u8>, MapError> {
        let decode = |(key, value): (Key<Words>, u8)| (Prefix { length: key.prefix_len(), start: key.data() }, value);
        self.iter().map(|entry| entry.map(decode)).collect()
    }

    fn put(&mut self, prefix: &Prefix, value: &u8) -> Result<(), MapError> {
        self.insert(&Key::new(prefix.length, prefix.start), value, 0)
    }

    fn delete(&mut self, prefix: &Prefix) -> Result<(), MapError> {
        self.remove(&Key::new(prefix.length, prefix.start))
    }
}
