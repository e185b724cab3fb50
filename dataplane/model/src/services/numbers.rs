//! Gives things the 32-bit numbers by which the kernel's maps refer to them.

use std::hash::Hash;

use ahash::{HashMap, HashSet};

#[derive(Debug)]
pub(super) struct Numbers<T> {
    given: HashMap<T, u32>,
    taken: HashSet<u32>,
}

impl<T> Default for Numbers<T> {
    fn default() -> Self {
        Self { given: HashMap::default(), taken: HashSet::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbers<T> {
    /// A new thing gets the number that it `prefers`, or else the next that is free. Zero is never given.
    pub fn give(&mut self, thing: &T, prefers: impl FnOnce() -> u32) -> u32 {
        self.of(thing).unwrap_or_else(|| {
            let mut number = prefers();
            while number == 0 || !self.taken.insert(number) {
                number = number.wrapping_add(1);
            }
            self.given.insert(thing.clone(), number);
            number
        })
    }

    pub fn of(&self, thing: &T) -> Option<u32> {
        self.given.get(thing).copied()
    }

    pub fn take_back(&mut self, thing: &T) -> Option<u32> {
        self.given.remove(thing).inspect(|number| _ = self.taken.remove(number))
    }
}

#[test]
fn things_that_prefer_one_number_get_different_ones() {
    let mut numbers = Numbers::default();
    assert_eq!(["a", "b", "a", "c"].map(|thing| numbers.give(&thing, || u32::MAX)), [u32::MAX, 1, u32::MAX, 2]);
    assert_eq!([numbers.take_back(&"b"), numbers.of(&"b")], [Some(1), None]);
    assert_eq!(numbers.give(&"d", || 0), 1);
}
