//! The order of the measurements. Each round visits every path, so that the machine's drift hits all alike.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use super::workloads::{Connections, Workload};

const ROUNDS: usize = 31;
const SILENCE: Duration = Duration::from_secs(2);

/// For each path, the time of one step in each round.
pub struct Rounds(Vec<Vec<Duration>>);

impl Rounds {
    pub fn new(paths: usize) -> Self {
        Self(vec![Vec::new(); paths])
    }

    pub fn record(&mut self, path: usize, time: Duration) {
        self.0[path].push(time);
    }

    /// Into groups of that many paths.
    pub fn split(&self, paths: usize) -> Vec<Self> {
        self.0.chunks(paths).map(|group| Self(group.to_vec())).collect()
    }

    pub fn seconds(&self, path: usize) -> f64 {
        median(self.0[path].iter().map(Duration::as_secs_f64).collect())
    }

    /// Above 1 if `path` is faster than `peer`.
    pub fn speed_ratio(&self, path: usize, peer: usize) -> f64 {
        let pairs = self.0[path].iter().zip(&self.0[peer]);
        median(pairs.map(|(own, peers)| peers.div_duration_f64(*own)).collect())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The workloads alternate, since a real connection carries both small and large messages.
pub fn busy(paths: &[Connections]) -> Vec<(Workload, Rounds)> {
    let mut measured = Vec::from(Workload::BUSY.map(|workload| (workload, Rounds::new(paths.len()))));
    on_one_cpu(|| {
        for _ in 0..ROUNDS {
            for (index, path) in paths.iter().enumerate() {
                for (workload, rounds) in &mut measured {
                    rounds.record(index, path.time(*workload));
                }
            }
        }
    });
    measured
}

pub fn pooled(paths: &[Connections]) -> Rounds {
    let mut rounds = Rounds::new(paths.len());
    on_one_cpu(|| {
        for round in 0..ROUNDS {
            std::thread::sleep(SILENCE);
            // The first after a pause finds the CPU's caches cold, so each round starts with another.
            for index in (0..paths.len()).cycle().skip(round).take(paths.len()) {
                rounds.record(index, paths[index].time(Workload::PooledRoundTrip));
            }
        }
    });
    rounds
}

/// A move to another CPU would charge one path for cold caches. Programs that start afterwards get all CPUs again.
fn on_one_cpu(action: impl FnOnce()) {
    let this_thread = Pid::from_raw(0);
    let all = sched_getaffinity(this_thread).unwrap();
    let mut one = CpuSet::new();
    one.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(this_thread, &one).unwrap();
    action();
    sched_setaffinity(this_thread, &all).unwrap();
}
