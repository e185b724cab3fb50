//! A bounded list of recent items, in which a busy source cannot displace the quiet ones.

use std::cmp::Reverse;

/// Each item has a source, given as a path from coarse to fine. Sources that have the same parent share its room
/// equally, and what one leaves unused goes to the others.
pub struct History<S, T> {
    capacity: usize,
    /// Oldest first.
    items: Vec<([S; 3], T)>,
}

impl<S: Ord, T> History<S, T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, items: Vec::new() }
    }

    /// When it is full, the items that are `outdated` go first. Otherwise long-gone sources would keep a share.
    pub fn push(&mut self, source: [S; 3], item: T, outdated: impl Fn(&T) -> bool) {
        if self.items.len() >= self.capacity {
            self.items.retain(|(_, item)| !outdated(item));
            // Making much room at once keeps the cost for each item low.
            self.trim(self.capacity * 3 / 4);
        }
        self.items.push((source, item));
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter().map(|(_, item)| item)
    }

    fn trim(&mut self, room: usize) {
        let mut order = Vec::from_iter(0..self.items.len());
        let mut is_kept = vec![false; self.items.len()];
        order.sort_by_key(|&index| &self.items[index].0);
        self.share(&order, 0, room, &mut is_kept);
        let mut is_kept = is_kept.into_iter();
        self.items.retain(|_| is_kept.next() == Some(true));
    }

    /// `indexes` are sorted by source and then by age, and their sources agree up to `depth`.
    fn share(&self, indexes: &[usize], depth: usize, mut room: usize, is_kept: &mut [bool]) {
        if depth == 3 || indexes.len() <= room {
            for &index in indexes.iter().rev().take(room) {
                is_kept[index] = true;
            }
            return;
        }
        let mut groups: Vec<_> = indexes.chunk_by(|&a, &b| self.items[a].0[depth] == self.items[b].0[depth]).collect();
        // If not every group can keep an item, the recent ones do.
        groups.sort_by_cached_key(|group| Reverse(group.iter().max()));
        groups.truncate(room);
        groups.sort_by_key(|group| group.len());
        for (left, group) in (1..=groups.len()).rev().zip(groups) {
            let share = group.len().min(room / left);
            self.share(group, depth + 1, share, is_kept);
            room -= share;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn it_is_bounded_in_order_and_ends_with_the_newest(sources in vec([0..40_u8, 0..3, 0..3], 1..400)) {
            let mut history = History::new(32);
            for (number, source) in sources.iter().enumerate() {
                history.push(*source, number, |_| false);
                let kept: Vec<_> = history.iter().copied().collect();
                prop_assert!(kept.is_sorted() && kept.last() == Some(&number));
                prop_assert!(((number + 1).min(24)..=32).contains(&kept.len()));
            }
        }

        #[test]
        fn a_flood_takes_only_the_outdated_from_its_sibling(depth in 0..3_usize, flood in vec(any::<[u16; 3]>(), 500)) {
            let mut history = History::new(32);
            (0..5).for_each(|number| history.push([0; 3], Some(number), |_| false));
            for mut source in flood {
                source[..depth].fill(0);
                source[depth] = 1;
                history.push(source, None, |&item| item == Some(0));
            }
            prop_assert_eq!(history.iter().flatten().count(), 4);
        }
    }
}
