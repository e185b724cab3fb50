//! Traffic that runs while a test does something else.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use crate::background::Background;
use crate::{Host, Outcome, Protocol};

#[derive(Debug, Default)]
pub struct Tally {
    pub answered: u32,
    pub failed: u32,
    /// By [`Outcome::label`].
    pub outcomes: BTreeMap<String, u32>,
}

/// It stops when dropped.
pub struct Traffic(Background<Tally>);

impl Traffic {
    /// A new connection to each target in turn, about every millisecond.
    pub fn start(client: &Host, protocol: Protocol, targets: &[SocketAddr]) -> Self {
        let client = client.clone();
        let targets = targets.to_vec();
        Self::of(move || targets.iter().map(|&to| client.ask(protocol, to)).collect())
    }

    pub fn of(round: impl Fn() -> Vec<Outcome> + Send + 'static) -> Self {
        let traffic = Self(Background::start(move |tally: &mut Tally| {
            for outcome in round() {
                *if matches!(outcome, Outcome::Answered(_)) { &mut tally.answered } else { &mut tally.failed } += 1;
                *tally.outcomes.entry(outcome.label()).or_default() += 1;
            }
            thread::sleep(Duration::from_millis(1));
        }));
        traffic.advance();
        traffic
    }

    /// Waits for a round that began after this call.
    pub fn advance(&self) {
        self.0.advance(1);
    }

    pub fn finish(self) -> Tally {
        self.advance();
        self.0.finish()
    }

    #[track_caller]
    pub fn finish_unharmed(self) -> Tally {
        let tally = self.finish();
        assert_eq!(tally.failed, 0, "{tally:?}");
        tally
    }
}
