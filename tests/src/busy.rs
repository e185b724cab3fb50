//! One connection that asks without a pause, and remembers when each server answered.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::background::Background;
use crate::{Flow, Host, Outcome, Protocol, eventually};

/// It stops when dropped.
pub struct BusyFlow {
    background: Background<()>,
    /// By [`Outcome::label`], when the last question with that outcome was asked.
    last: Arc<Mutex<BTreeMap<String, Instant>>>,
}

impl BusyFlow {
    /// Returns after enough answers for a cache to have learnt the flow.
    pub fn start(client: &Host, protocol: Protocol, to: SocketAddr) -> Self {
        eventually("the server answers", || matches!(client.ask(protocol, to), Outcome::Answered(_)));
        Self::of(client.flow(protocol, to))
    }

    pub fn of(flow: Flow) -> Self {
        let last = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let noted = last.clone();
        let background = Background::start(move |()| {
            let asked = Instant::now();
            let outcome = flow.ask();
            noted.lock().unwrap().insert(outcome.label(), asked);
            // Leaves the cores to the agent.
            thread::sleep(Duration::from_micros(500));
        });
        background.advance(20);
        Self { background, last }
    }

    /// Waits for twenty more questions.
    pub fn advance(&self) {
        self.background.advance(20);
    }

    /// Waits until a question after `since` has the outcome `next`. Returns for how long after `since` the questions
    /// still had the outcome `old`.
    #[track_caller]
    pub fn lag(&self, since: Instant, old: &str, next: &str) -> Duration {
        let last = |label: &str| self.last.lock().unwrap().get(label).copied();
        eventually(&format!("the flow gets {next}"), || last(next) > last(old).max(Some(since)));
        last(old).expect("an earlier answer").saturating_duration_since(since)
    }

    /// Every outcome so far, by its label.
    pub fn outcomes(&self) -> Vec<String> {
        self.last.lock().unwrap().keys().cloned().collect()
    }
}
