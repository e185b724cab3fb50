//! Each pod's share of the conntrack table.
//!
//! A pod may hold three times as many entries as are free. So one pod on an idle node gets three quarters of the table,
//! the next gets three quarters of the rest, and some room always remains.

use std::time::Duration;

const TIMES_THE_FREE: u64 = 3;
/// A pod that holds no more than this fraction has not filled the table, and is never refused.
const LEAST_FRACTION: u64 = 64;
/// More new entries than a node makes in a second.
const FASTEST_GROWTH: f64 = 400_000.0;

/// A pod has one share for each, so that a flood from outside cannot stop its own connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Client,
    /// Of clients that are no pods of its node.
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupancy {
    pub used: u64,
    /// Zero for no limit.
    pub size: u64,
}

impl Occupancy {
    pub fn free(self) -> u64 {
        self.size.saturating_sub(self.used)
    }

    pub fn is_over_share(self, held: u64) -> bool {
        self.size > 0 && held > (TIMES_THE_FREE * self.free()).max(self.size / LEAST_FRACTION)
    }

    /// Whether any pod can be over its share. Until then nobody needs to count their entries.
    pub fn is_tight(self) -> bool {
        self.is_over_share(self.used)
    }

    /// The time until the next check, short enough that no flood can fill the table meanwhile.
    pub fn time_to_spare(self) -> Duration {
        let room = if self.size == 0 { f64::MAX } else { self.free() as f64 / 4.0 };
        Duration::from_secs_f64((room / FASTEST_GROWTH).clamp(0.02, 1.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_greedy_pod_gets_most_of_what_is_free_and_never_all(size in 1024..8192_u64, percent in 0..90_u64) {
            let others = size * percent / 100;
            let occupancy = |held| Occupancy { used: others + held, size };
            let held = (0..=size).find(|&held| occupancy(held).is_over_share(held)).unwrap();
            prop_assert!(occupancy(held).is_tight());
            prop_assert!(4 * held > 3 * (size - others));
            prop_assert!(5 * occupancy(held).free() > size - others);
        }
    }

    #[test]
    fn no_pod_is_refused_for_what_others_hold_or_without_a_limit() {
        assert!(!Occupancy { used: 6400, size: 6400 }.is_over_share(100));
        assert!(!Occupancy { used: 6400, size: 0 }.is_over_share(6400));
    }
}
