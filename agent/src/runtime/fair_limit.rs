//! Shares a fixed number of permits (connections or sessions) fairly among holders (clients or ports). One holder may
//! take all the free permits. When none is free, the holder with the most loses one.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::Notify;

use super::threads::lock;

#[derive(Clone)]
pub struct FairLimit<K> {
    capacity: usize,
    holders: Arc<Mutex<HashMap<K, Vec<Arc<Usage>>>>>,
}

struct Usage {
    used: Mutex<Instant>,
    evicted: Notify,
}

/// It is free again when dropped.
pub struct Permit<K: Copy + Eq + Hash> {
    limit: FairLimit<K>,
    holder: K,
    usage: Arc<Usage>,
}

impl<K: Copy + Eq + Hash> FairLimit<K> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, holders: Arc::default() }
    }

    /// If no permit is free, evicts the idlest permit of the holder that has the most, which may be `holder` itself.
    pub fn take(&self, holder: K) -> Permit<K> {
        if let Some((largest, _)) = self.largest_holder_if_full(holder) {
            self.evict(largest);
        }
        let usage = Arc::new(Usage { used: Mutex::new(Instant::now()), evicted: Notify::new() });
        lock(&self.holders).entry(holder).or_default().push(usage.clone());
        Permit { limit: self.clone(), holder, usage }
    }

    /// Like `take`, but returns `None` if the eviction would leave its victim with fewer permits than `holder`.
    pub fn take_from_others(&self, holder: K) -> Option<Permit<K>> {
        let own = lock(&self.holders).get(&holder).map_or(0, Vec::len);
        self.largest_holder_if_full(holder).is_none_or(|(_, most)| most > own + 1).then(|| self.take(holder))
    }

    /// The holder with the most permits, and their number. A tie goes to `taker`, then to the holder idle the longest.
    fn largest_holder_if_full(&self, taker: K) -> Option<(K, usize)> {
        let holders = lock(&self.holders);
        let is_full = holders.values().map(Vec::len).sum::<usize>() >= self.capacity;
        let rank = |(holder, permits): &(&K, &Vec<Arc<Usage>>)| {
            (permits.len(), **holder == taker, permits.first().map(|it| std::cmp::Reverse(*lock(&it.used))))
        };
        is_full.then(|| holders.iter().max_by_key(rank))?.map(|(&holder, permits)| (holder, permits.len()))
    }

    fn evict(&self, holder: K) {
        let idlest =
            lock(&self.holders).get(&holder).and_then(|all| all.iter().min_by_key(|it| *lock(&it.used)).cloned());
        if let Some(usage) = idlest {
            self.free(holder, &usage);
            usage.evicted.notify_one();
        }
    }

    fn free(&self, holder: K, usage: &Arc<Usage>) {
        let mut holders = lock(&self.holders);
        let Some(permits) = holders.get_mut(&holder) else { return };
        permits.retain(|other| !Arc::ptr_eq(other, usage));
        if permits.is_empty() {
            holders.remove(&holder);
        }
    }
}

impl<K: Copy + Eq + Hash> Permit<K> {
    pub fn touch(&self) {
        *lock(&self.usage.used) = Instant::now();
    }

    pub fn last_used(&self) -> Instant {
        *lock(&self.usage.used)
    }

    /// Does `work` until it ends, or until the permit is evicted.
    pub async fn hold<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => Some(outcome),
            () = self.usage.evicted.notified() => None,
        }
    }
}

impl<K: Copy + Eq + Hash> Drop for Permit<K> {
    fn drop(&mut self) {
        self.limit.free(self.holder, &self.usage);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nodeweir_model::arbitrary::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn no_holder_is_evicted_below_an_equal_share(takers in prop::collection::vec((0..4_u8, any::<bool>()), 0..80)) {
            let limit = FairLimit::new(12);
            let mut held = Vec::<Permit<u8>>::new();
            let count = |held: &[Permit<u8>], holder| held.iter().filter(|permit| permit.holder == holder).count();
            for (taker, politely) in takers {
                let before = [0, 1, 2, 3].map(|holder| count(&held, holder));
                held.extend(if politely { limit.take_from_others(taker) } else { Some(limit.take(taker)) });
                held.retain(|permit| permit.hold(std::future::pending::<()>()).now_or_never().is_none());
                prop_assert!(held.len() <= 12);
                for (holder, before) in (0..).zip(before) {
                    prop_assert!(count(&held, holder) >= (before + usize::from(holder == taker)).min(3));
                }
            }
        }
    }
}
