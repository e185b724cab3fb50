use std::hash::Hash;

use ahash::HashMap;

/// A reference-counted set that tracks which members were added and removed.
#[derive(Debug)]
pub(crate) struct Counted<T> {
    holders: HashMap<T, u32>,
    /// Members added (`true`) or removed since the last [`settle`](Self::settle).
    moved: HashMap<T, bool>,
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
            self.note(member, true);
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
            self.note(member, false);
        }
        last
    }

    /// Takes or drops a reference, and returns whether that added or removed the member.
    pub fn adjust(&mut self, member: &T, hold: bool) -> bool {
        if hold { self.hold(member) } else { self.release(member) }
    }

    fn note(&mut self, member: &T, came: bool) {
        if self.moved.remove(member).is_none() {
            self.moved.insert(member.clone(), came);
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
        let mut came = Vec::new();
        let mut went = Vec::new();
        for (member, is_held) in std::mem::take(&mut self.moved) {
            if is_held { &mut came } else { &mut went }.push(member);
        }
        [came, went]
    }
}
