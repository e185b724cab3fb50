//! Rations requests that every node may have cause to send, so that their sum does not grow with the cluster.

use std::time::{Duration, Instant};

pub struct Allowance {
    burst: u32,
    /// Requests a second, from all nodes together.
    cluster_rate: u32,
    /// When the whole burst is available again.
    refilled: Option<Instant>,
}

impl Allowance {
    pub fn new(burst: u32, cluster_rate: u32) -> Self {
        Self { burst, cluster_rate, refilled: None }
    }

    /// Returns whether one more request may go.
    pub fn take(&mut self, nodes: usize, now: Instant) -> bool {
        // Even in a tiny cluster, a node does not send as fast as it can.
        let interval = Duration::from_secs(nodes.max(10) as u64) / self.cluster_rate;
        let refilled = self.refilled.map_or(now, |time| time.max(now)) + interval;
        let is_allowed = refilled <= now + interval * self.burst;
        if is_allowed {
            self.refilled = Some(refilled);
        }
        is_allowed
    }
}

#[test]
fn after_the_burst_a_cluster_of_any_size_keeps_to_its_rate() {
    for nodes in [10, 200, 5000] {
        let mut allowance = Allowance::new(8, 10);
        let start = Instant::now();
        let tries = (0..=100_000).map(|step| start + Duration::from_millis(10 * step));
        assert_eq!(tries.filter(|&now| allowance.take(nodes, now)).count(), 8 + 10 * 1000 / nodes);
    }
}
