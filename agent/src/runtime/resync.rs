//! When a worker that follows events must read everything again.

use std::time::{Duration, Instant};

use super::worker::Pace;

/// It is due at the start, once in every sync period, and after lost events.
pub struct Resync {
    period: Duration,
    next: Option<Instant>,
}

impl Resync {
    pub fn every(period: Duration) -> Self {
        Self { period, next: None }
    }

    pub fn is_due(&self) -> bool {
        self.next.is_none_or(|next| Instant::now() >= next)
    }

    pub fn request(&mut self) {
        self.next = None;
    }

    pub fn note_done(&mut self) {
        self.next = Some(Instant::now() + self.period);
    }

    /// Keeps other syncs from putting it off.
    pub fn pace(&self) -> Pace {
        self.next.map_or(Pace::Usual, |next| Pace::AgainIn(next.saturating_duration_since(Instant::now())))
    }
}
