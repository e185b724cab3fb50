//! Traffic that runs while a test does something else.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Host, Outcome, Protocol, eventually};

/// It stops by itself, should its test hang.
const LONGEST: Duration = Duration::from_mins(20);

#[derive(Debug, Default)]
pub struct Tally {
    pub answered: u32,
    pub failed: u32,
    /// By [`Outcome::label`].
    pub outcomes: BTreeMap<String, u32>,
}

pub struct Traffic {
    stop: Arc<AtomicBool>,
    rounds: Arc<AtomicU32>,
    worker: Option<JoinHandle<Tally>>,
}

impl Traffic {
    /// A new connection to each target in turn, about every millisecond.
    pub fn start(client: &Host, protocol: Protocol, targets: &[SocketAddr]) -> Self {
        let (client, targets) = (client.clone(), targets.to_vec());
        Self::of(move || targets.iter().map(|&to| client.ask(protocol, to)).collect())
    }

    pub fn of(round: impl Fn() -> Vec<Outcome> + Send + 'static) -> Self {
        let (stop, rounds) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU32::new(0)));
        let (stopped, counted, started) = (stop.clone(), rounds.clone(), Instant::now());
        let worker = thread::spawn(move || {
            let mut tally = Tally::default();
            while !stopped.load(Relaxed) && started.elapsed() < LONGEST {
                for outcome in round() {
                    *if matches!(outcome, Outcome::Answered(_)) { &mut tally.answered } else { &mut tally.failed } += 1;
                    *tally.outcomes.entry(outcome.label()).or_default() += 1;
                }
                counted.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(1));
            }
            tally
        });
        let traffic = Self { stop, rounds, worker: Some(worker) };
        traffic.advance();
        traffic
    }

    /// Waits for a round that began after this call.
    pub fn advance(&self) {
        let before = self.rounds.load(Relaxed);
        eventually("the traffic goes on", || self.rounds.load(Relaxed) > before + 1);
    }

    pub fn finish(mut self) -> Tally {
        self.advance();
        self.stop.store(true, Relaxed);
        self.worker.take().unwrap().join().unwrap()
    }

    #[track_caller]
    pub fn finish_unharmed(self) -> Tally {
        let tally = self.finish();
        assert_eq!(tally.failed, 0, "{tally:?}");
        tally
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}
