//! A loop that runs while a test does something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::eventually;

/// It stops by itself, should its test hang.
const LONGEST: Duration = Duration::from_mins(20);

/// It stops when dropped. `T` is what the rounds add up.
pub struct Background<T> {
    stop: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
    worker: Option<JoinHandle<T>>,
}

impl<T: Default + Send + 'static> Background<T> {
    pub fn start(round: impl Fn(&mut T) + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let rounds = Arc::new(AtomicU64::new(0));
        let stopped = stop.clone();
        let counted = rounds.clone();
        let started = Instant::now();
        let worker = thread::spawn(move || {
            let mut total = T::default();
            while !stopped.load(Relaxed) && started.elapsed() < LONGEST {
                round(&mut total);
                counted.fetch_add(1, Relaxed);
            }
            total
        });
        Self { stop, rounds, worker: Some(worker) }
    }

    /// Waits for `count` rounds that began after this call.
    pub fn advance(&self, count: u64) {
        let before = self.rounds.load(Relaxed);
        eventually("the traffic goes on", || self.rounds.load(Relaxed) > before + count);
    }

    pub fn finish(mut self) -> T {
        self.stop.store(true, Relaxed);
        self.worker.take().unwrap().join().unwrap()
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(worker) = self.worker.take() {
            let _ = worker.join();
        }
    }
}
