//! Shares a fixed number of seats (connections or sessions) fairly among holders (clients or ports). One holder may
//! take all the free seats. When none is free, the holder with the most loses one.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::Notify;

use super::threads::lock;

#[derive(Clone)]
pub struct Seats<K> {
    capacity: usize,
    holders: Arc<Mutex<HashMap<K, Vec<Arc<Occupant>>>>>,
}

struct Occupant {
    used: Mutex<Instant>,
    evicted: Notify,
}

/// It is free again when dropped.
pub struct Seat<K: Copy + Eq + Hash> {
    seats: Seats<K>,
    holder: K,
    occupant: Arc<Occupant>,
}

impl<K: Copy + Eq + Hash> Seats<K> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, holders: Arc::default() }
    }

    /// If no seat is free, evicts the idlest seat of the holder that has the most, which may be `holder` itself.
    pub fn take(&self, holder: K) -> Seat<K> {
        if let Some((greediest, _)) = self.greediest_if_full(holder) {
            self.evict(greediest);
        }
        let occupant = Arc::new(Occupant { used: Mutex::new(Instant::now()), evicted: Notify::new() });
        lock(&self.holders).entry(holder).or_default().push(occupant.clone());
        Seat { seats: self.clone(), holder, occupant }
    }

    /// Like `take`, but returns `None` if the eviction would leave its victim with fewer seats than `holder`.
    pub fn take_from_others(&self, holder: K) -> Option<Seat<K>> {
        let own = lock(&self.holders).get(&holder).map_or(0, Vec::len);
        self.greediest_if_full(holder).is_none_or(|(_, most)| most > own + 1).then(|| self.take(holder))
    }

    /// The holder with the most seats, and their number. A tie goes to `taker`, then to the holder idle the longest.
    fn greediest_if_full(&self, taker: K) -> Option<(K, usize)> {
        let holders = lock(&self.holders);
        let is_full = holders.values().map(Vec::len).sum::<usize>() >= self.capacity;
        let rank = |(holder, seats): &(&K, &Vec<Arc<Occupant>>)| {
            (seats.len(), **holder == taker, seats.first().map(|it| std::cmp::Reverse(*lock(&it.used))))
        };
        is_full.then(|| holders.iter().max_by_key(rank))?.map(|(&holder, seats)| (holder, seats.len()))
    }

    fn evict(&self, holder: K) {
        let idlest =
            lock(&self.holders).get(&holder).and_then(|all| all.iter().min_by_key(|it| *lock(&it.used)).cloned());
        if let Some(occupant) = idlest {
            self.free(holder, &occupant);
            occupant.evicted.notify_one();
        }
    }

    fn free(&self, holder: K, occupant: &Arc<Occupant>) {
        let mut holders = lock(&self.holders);
        let Some(seats) = holders.get_mut(&holder) else { return };
        seats.retain(|other| !Arc::ptr_eq(other, occupant));
        if seats.is_empty() {
            holders.remove(&holder);
        }
    }
}

impl<K: Copy + Eq + Hash> Seat<K> {
    pub fn touch(&self) {
        *lock(&self.occupant.used) = Instant::now();
    }

    pub fn last_used(&self) -> Instant {
        *lock(&self.occupant.used)
    }

    /// Does `work` until it ends, or until the seat is evicted.
    pub async fn hold<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => Some(outcome),
            () = self.occupant.evicted.notified() => None,
        }
    }
}

impl<K: Copy + Eq + Hash> Drop for Seat<K> {
    fn drop(&mut self) {
        self.seats.free(self.holder, &self.occupant);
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
            let (seats, mut held) = (Seats::new(12), Vec::<Seat<u8>>::new());
            let count = |held: &[Seat<u8>], holder| held.iter().filter(|seat| seat.holder == holder).count();
            for (taker, politely) in takers {
                let before = [0, 1, 2, 3].map(|holder| count(&held, holder));
                held.extend(if politely { seats.take_from_others(taker) } else { Some(seats.take(taker)) });
                held.retain(|seat| seat.hold(std::future::pending::<()>()).now_or_never().is_none());
                prop_assert!(held.len() <= 12);
                for (holder, before) in (0..).zip(before) {
                    prop_assert!(count(&held, holder) >= (before + usize::from(holder == taker)).min(3));
                }
            }
        }
    }
}
