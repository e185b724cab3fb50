//! A set that knows how often it holds each value.

use std::collections::BTreeMap;

#[derive(Debug)]
pub(super) struct Counts<T>(BTreeMap<T, usize>);

impl<T: Ord> Counts<T> {
    pub fn of(values: impl Iterator<Item = T>) -> Self {
        let mut counts = Self(BTreeMap::new());
        counts.add(values);
        counts
    }

    pub fn get(&self, value: &T) -> usize {
        self.0.get(value).copied().unwrap_or(0)
    }

    /// No count is zero.
    pub fn all(&self) -> &BTreeMap<T, usize> {
        &self.0
    }

    pub fn add(&mut self, values: impl Iterator<Item = T>) {
        for value in values {
            *self.0.entry(value).or_default() += 1;
        }
    }

    pub fn remove(&mut self, values: impl Iterator<Item = T>) {
        for value in values {
            match self.0.get_mut(&value) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.0.remove(&value),
            }
        }
    }
}
