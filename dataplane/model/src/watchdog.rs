//! Decides from probes whether the DNS cache should get traffic.

use std::time::Duration;

pub const PROBE_PERIOD: Duration = Duration::from_millis(100);
/// Together with the probe period, this detects a hang within 400 ms.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(300);
/// The consecutive answers needed before traffic returns, so that a flapping cache gets none.
const ANSWERS_TO_RECOVER: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing listens.
    Absent,
    Hung,
}

#[derive(Clone, Copy, Debug)]
pub struct Watchdog {
    answers: u32,
}

impl Watchdog {
    pub const TRUSTING: Self = Self { answers: ANSWERS_TO_RECOVER };
    pub const DISTRUSTING: Self = Self { answers: 0 };

    pub fn trusts(self) -> bool {
        self.answers == ANSWERS_TO_RECOVER
    }

    /// Says whether that changed [`trusts`](Self::trusts).
    pub fn observe(&mut self, probe: Result<(), Fault>) -> bool {
        let before = self.trusts();
        self.answers = if probe.is_ok() { ANSWERS_TO_RECOVER.min(self.answers + 1) } else { 0 };
        before != self.trusts()
    }
}
