use std::hash::Hash;

use ahash::HashMap;

/// A change to a member's number of references.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Take,
    Drop,
}

/// A reference-counted set that tracks which members were added and removed.
#[derive(Debug)]
pub(crate) struct Counted<T> {
    holders: HashMap<T, u32>,
    /// The members that got their first reference, or lost their last, since the last [`settle`](Self::settle).
    moved: HashMap<T, Reference>,
}

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Self { holders: HashMap::default(), moved: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Counted<T> {
    /// Returns whether this was the first reference.
    fn hold(&mut self, member: &T) -> bool {
        let holders = self.holders.entry(member.clone()).or_default();
        *holders += 1;
        let first = *holders == 1;
        if first {
            self.note(member, Reference::Take);
        }
        first
    }

    /// Returns whether this was the last reference.
    fn release(&mut self, member: &T) -> bool {
        let Some(holders) = self.holders.get_mut(member) else { return false };
        *holders -= 1;
        let last = *holders == 0;
        if last {
            self.holders.remove(member);
            self.note(member, Reference::Drop);
        }
        last
    }

    /// Takes or drops a reference, and returns whether that added or removed the member.
    pub fn adjust(&mut self, member: &T, change: Reference) -> bool {
        match change {
            Reference::Take => self.hold(member),
            Reference::Drop => self.release(member),
        }
    }

    fn note(&mut self, member: &T, change: Reference) {
        if self.moved.remove(member).is_none() {
            self.moved.insert(member.clone(), change);
        }
    }

    /// The held copy of `member`.
    pub fn get(&self, member: &T) -> Option<&T> {
        self.holders.get_key_value(member).map(|(held, _)| held)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.holders.keys()
    }

    /// The members added, and the members removed, since the last call.
    pub fn settle(&mut self) -> [Vec<T>; 2] {
        let mut added = Vec::new();
        let mut removed = Vec::new();
        for (member, change) in std::mem::take(&mut self.moved) {
            match change {
                Reference::Take => added.push(member),
                Reference::Drop => removed.push(member),
            }
        }
        [added, removed]
    }
}
