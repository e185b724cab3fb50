use std::collections::HashMap;
use std::hash::Hash;

/// A set whose members stay while anything holds them, and which knows what came and went.
#[derive(Debug)]
pub(crate) struct Counted<T> {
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
    /// Says whether it is the first holder.
    fn hold(&mut self, member: &T) -> bool {
        let holders = self.holders.entry(member.clone()).or_default();
        *holders += 1;
        let first = *holders == 1;
        if first {
            self.note(member, true);
        }
        first
    }

    /// Says whether it was the last holder.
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

    /// Holds or releases, and says whether that made it come or go.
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

    /// What came and what went since the last call.
    pub fn settle(&mut self) -> [Vec<T>; 2] {
        let (mut came, mut went) = (Vec::new(), Vec::new());
        for (member, is_held) in std::mem::take(&mut self.moved) {
            if is_held { &mut came } else { &mut went }.push(member);
        }
        [came, went]
    }
}
