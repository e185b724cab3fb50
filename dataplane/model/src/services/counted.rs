use std::collections::HashMap;
use std::hash::Hash;

/// A set whose members stay while anything holds them, and which knows what came and went.
#[derive(Debug)]
pub(super) struct Counted<T> {
    holders: HashMap<T, u32>,
    /// Members that came (`true`) or went since the last [`settle`](Self::settle).
    moved: HashMap<T, bool>,
}

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Self { holders: HashMap::new(), moved: HashMap::new() }
    }
}

impl<T: Clone + Eq + Hash> Counted<T> {
    pub fn hold(&mut self, member: &T) {
        let holders = self.holders.entry(member.clone()).or_default();
        *holders += 1;
        if *holders == 1 {
            self.note(member, true);
        }
    }

    pub fn release(&mut self, member: &T) {
        let Some(holders) = self.holders.get_mut(member) else { return };
        *holders -= 1;
        if *holders == 0 {
            self.holders.remove(member);
            self.note(member, false);
        }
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

    pub fn settle(&mut self) -> impl Iterator<Item = (T, bool)> + use<T> {
        std::mem::take(&mut self.moved).into_iter()
    }
}
