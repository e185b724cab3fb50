//! Slows the writes to a Service that keeps needing them, as when a webhook refuses or another program undoes them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeweir_model::services::Name;

/// The writes in a row that need not wait.
const BURST: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A Service that needs no write for this long after its pause starts afresh.
const CALM: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Pacing(BTreeMap<Name, Streak>);

struct Streak {
    writes: u32,
    next: Instant,
}

impl Pacing {
    pub fn forget_calm(&mut self, now: Instant) {
        self.0.retain(|_, streak| now < streak.next + CALM);
    }

    /// Counts a write, or returns how long it must wait.
    pub fn admit(&mut self, service: &Name, now: Instant) -> Result<(), Duration> {
        let streak = self.0.entry(service.clone()).or_insert(Streak { writes: 0, next: now });
        if now < streak.next {
            return Err(streak.next - now);
        }
        streak.writes = streak.writes.saturating_add(1);
        let pause = |excess| FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(excess)).min(LONGEST_PAUSE);
        streak.next = now + streak.writes.checked_sub(BURST).map_or(Duration::ZERO, pause);
        Ok(())
    }
}

#[test]
fn a_service_that_is_fought_over_gets_a_write_a_minute_and_holds_up_no_other() {
    let [fought, other] = ["fought", "other"].map(|name| Name::new("default", name));
    let mut pacing = Pacing::default();
    let start = Instant::now();
    let mut admitted = |service, step: u32| {
        let now = start + step * Duration::from_millis(50);
        pacing.forget_calm(now);
        pacing.admit(service, now).is_ok()
    };
    assert_eq!((0..12_000).filter(|&step| admitted(&fought, step)).count(), 24);
    assert!(admitted(&other, 12_000));
}
