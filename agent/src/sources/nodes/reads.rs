//! Decides when to read which whole Nodes. Every agent sees the same cause at once, so the reads are spread and rationed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nodeweir_model::services::Name;

use crate::sources::allowance::Allowance;
use crate::sources::api::Node;

/// Each Node of the cluster adds this to the time over which the agents spread their reads.
const SPREAD: Duration = Duration::from_micros(400);
/// Reads for a mere suspicion: so many at once, and then so many a second from all of a cluster's nodes together.
const BURST: u32 = 8;
const CLUSTER_RATE: u32 = 10;
/// The other suspects wait for one to two seconds per Node of the cluster, but at most for twice this.
const LONGEST_DEFERRAL: Duration = Duration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Certain,
    /// The change may be a heartbeat.
    Suspected,
}

impl Cause {
    /// `held` is what we have of the Node, and `new` has only its metadata.
    pub fn of(held: &Node, new: &Node) -> Option<Self> {
        match &new.published_digest {
            Some(digest) if *digest == held.address_digest() => None,
            Some(_) if new.published_digest != held.published_digest => Some(Self::Certain),
            _ => Some(Self::Suspected),
        }
    }
}

/// Some Nodes, and when to read them.
struct Batch {
    names: BTreeSet<Name>,
    due: Instant,
}

pub struct Reads {
    prompt: Option<Batch>,
    deferred: Option<Batch>,
    allowance: Allowance,
}

impl Default for Reads {
    fn default() -> Self {
        Self { prompt: None, deferred: None, allowance: Allowance::new(BURST, CLUSTER_RATE) }
    }
}

impl Reads {
    /// `nodes` is the size of the cluster.
    pub fn add(&mut self, name: Name, cause: Cause, nodes: usize, now: Instant) {
        if self.prompt.as_ref().is_some_and(|batch| batch.names.contains(&name)) {
            return;
        }
        let (batch, delay) = if cause == Cause::Certain || self.allowance.take(nodes, now) {
            self.remove(&name);
            (&mut self.prompt, (SPREAD * nodes as u32).mul_f64(fastrand::f64()))
        } else {
            let least = Duration::from_secs(nodes as u64).min(LONGEST_DEFERRAL);
            (&mut self.deferred, least.mul_f64(1.0 + fastrand::f64()))
        };
        batch.get_or_insert_with(|| Batch { names: BTreeSet::new(), due: now + delay }).names.insert(name);
    }

    /// Call when the Node is gone, or has come whole.
    pub fn remove(&mut self, name: &Name) {
        for batch in [&mut self.prompt, &mut self.deferred] {
            batch.take_if(|batch| batch.names.remove(name) && batch.names.is_empty());
        }
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.prompt.iter().chain(&self.deferred).map(|batch| batch.due).min()
    }

    pub fn take_due(&mut self, now: Instant) -> BTreeSet<Name> {
        let due = [&mut self.prompt, &mut self.deferred].map(|batch| batch.take_if(|batch| batch.due <= now));
        due.into_iter().flatten().flat_map(|batch| batch.names).collect()
    }
}

#[cfg(test)]
mod tests {
    use nodeweir_model::pod_network::Peer;

    use super::*;

    #[test]
    fn only_a_digest_that_matches_shows_that_nothing_has_changed() {
        let peer = Peer { pod_ranges: vec!["10.244.1.0/24".parse().unwrap()], ..Peer::default() };
        let whole = Node { addresses: vec![[192, 168, 0, 1].into()], peer, ..Node::default() };
        // Agents of different versions must agree on it.
        assert_eq!(whole.address_digest(), "0e0c9feca74df46f4b03ef1f");
        let with = |digest: &str| Node { published_digest: Some(digest.into()), ..whole.clone() };
        assert_eq!(Cause::of(&whole, &with(&whole.address_digest())), None);
        assert_eq!(Cause::of(&with("old"), &with("new")), Some(Cause::Certain));
        assert_eq!(Cause::of(&with("old"), &with("old")), Some(Cause::Suspected));
        assert_eq!(Cause::of(&whole, &whole), Some(Cause::Suspected));
    }

    #[test]
    fn suspects_are_rationed_but_none_is_forgotten_and_none_delays_a_certain_read() {
        let now = Instant::now();
        let name = |number: u32| Name::new("", &number.to_string());
        let mut reads = Reads::default();
        (0..5000).for_each(|number| reads.add(name(number), Cause::Suspected, 5000, now));
        reads.add(name(4999), Cause::Certain, 5000, now);
        let prompt = reads.take_due(now + Duration::from_secs(2));
        assert_eq!(prompt, (0..BURST).chain([4999]).map(name).collect());
        assert!(reads.next_time().unwrap() >= now + LONGEST_DEFERRAL);
        assert_eq!(reads.take_due(now + 2 * LONGEST_DEFERRAL).len(), 5000 - prompt.len());
        assert_eq!(reads.next_time(), None);
    }
}
