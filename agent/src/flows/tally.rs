//! Turns the kernel's short-lived counts of drops into counters by namespace.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use nodeweir_model::drops::Cause;
use nodeweir_model::services::Name;

use super::record::direction;
use crate::runtime::metrics::Sample;

/// Beyond this, the series that has rested longest makes room for a new one.
const MAX_SERIES: usize = 512;

/// Finds how much some counters have grown. One that has fallen, or was absent, has started again from 0.
pub struct Growth<K>(HashMap<K, u64>);

impl<K: Copy + Eq + Hash> Growth<K> {
    pub fn since(counts: Vec<(K, u64)>) -> Self {
        Self(counts.into_iter().collect())
    }

    pub fn advance(&mut self, counts: Vec<(K, u64)>) -> Vec<(K, u64)> {
        let before = std::mem::replace(self, Self::since(counts)).0;
        let grown =
            |(key, &now): (&K, &u64)| (*key, before.get(key).and_then(|&old| now.checked_sub(old)).unwrap_or(now));
        self.0.iter().map(grown).filter(|&(_, growth)| growth > 0).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct Tally {
    /// By namespace and cause. The namespace is empty where no pod of this node is known to be involved.
    series: BTreeMap<(String, Cause), Series>,
    additions: u64,
}

#[derive(Default)]
struct Series {
    packets: u64,
    last_addition: u64,
}

impl Tally {
    pub fn add(&mut self, pod: Option<&Name>, cause: Cause, packets: u64) {
        self.additions += 1;
        let series = self.series.entry((pod.map_or("", Name::namespace).into(), cause)).or_default();
        *series = Series { packets: series.packets + packets, last_addition: self.additions };
        if self.series.len() > MAX_SERIES {
            let oldest = self.series.values().map(|series| series.last_addition).min();
            self.series.retain(|_, series| Some(series.last_addition) != oldest);
        }
    }

    /// Also has a 0 for each of the `expected` series, since Prometheus sees no rise in a series' first value.
    pub fn samples(&self, mut expected: BTreeSet<(String, Cause)>) -> impl Iterator<Item = Sample> {
        expected.retain(|key| !self.series.contains_key(key));
        let zeros = expected.into_iter().take(MAX_SERIES - self.series.len()).map(|key| (key, 0));
        let counted = self.series.iter().map(|(key, series)| (key.clone(), series.packets));
        counted.chain(zeros).map(|((namespace, cause), packets)| {
            Sample::counter("dropped_packets", "Packets that the node has dropped or refused", packets)
                .by("namespace", &namespace)
                .by("direction", direction(cause, !namespace.is_empty()).map_or("", |direction| direction.name()))
                .by("reason", cause.name)
        })
    }
}

#[test]
fn a_counter_that_starts_again_is_not_counted_twice_or_missed() {
    let mut growth = Growth::since(vec![('a', 7)]);
    let readings = [vec![('a', 7)], vec![('a', 9)], vec![('a', 4)], vec![], vec![('a', 5)]];
    assert_eq!(readings.map(|it| growth.advance(it).iter().map(|it| it.1).sum::<u64>()), [0, 2, 4, 0, 5]);
}

#[test]
fn namespaces_that_come_and_go_never_push_out_a_busy_one() {
    let mut tally = Tally::default();
    for number in 0..2 * MAX_SERIES {
        tally.add(Some(&Name::new("busy", "pod")), Cause::FORGED_SOURCE, 1);
        tally.add(Some(&Name::new(&number.to_string(), "pod")), Cause::FORGED_SOURCE, 1);
    }
    let busy = tally.series[&("busy".into(), Cause::FORGED_SOURCE)].packets;
    assert_eq!((tally.samples(BTreeSet::new()).count(), busy), (MAX_SERIES, 2 * MAX_SERIES as u64));
}
