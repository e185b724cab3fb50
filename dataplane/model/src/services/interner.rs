//! Lets objects share the lists that they have in common, as most Services do with their ports.

use std::hash::Hash;
use std::sync::Arc;

use ahash::HashSet;

/// Past this many lists it starts over, which bounds what it keeps of objects that are gone.
const MOST_LISTS: usize = 1024;
const LONGEST_LIST: usize = 8;

#[derive(Debug)]
pub struct Interner<T>(HashSet<Arc<[T]>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn share(&mut self, list: &mut Arc<[T]>) {
        match self.0.get(list) {
            Some(known) => *list = known.clone(),
            None if list.len() > LONGEST_LIST => {}
            None if self.0.len() < MOST_LISTS => _ = self.0.insert(list.clone()),
            None => self.0 = HashSet::from_iter([list.clone()]),
        }
    }
}

#[test]
fn equal_lists_share_one_copy_and_old_ones_are_let_go() {
    let mut interner = Interner::default();
    let mut lists = [[1], [2], [1]].map(Arc::<[usize]>::from);
    lists.iter_mut().for_each(|list| interner.share(list));
    assert_eq!(lists.each_ref().map(|list| (list[0], Arc::strong_count(list))), [(1, 3), (2, 2), (1, 3)]);
    (3..3 + MOST_LISTS).for_each(|number| interner.share(&mut [number].into()));
    assert_eq!(Arc::strong_count(&lists[1]), 1);
}
