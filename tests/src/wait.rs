use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Generous, since it only ends a test that has failed.
const PATIENCE: Duration = Duration::from_secs(40);
const PAUSES: Range<Duration> = Duration::from_millis(20)..Duration::from_millis(200);

/// Stretches a deadline by `NODEWEIR_SLOWDOWN`, which `scripts/lab/guest` sets since emulation is slow.
pub(crate) fn stretched(patience: Duration) -> Duration {
    static SLOWDOWN: LazyLock<u32> = LazyLock::new(|| {
        std::env::var("NODEWEIR_SLOWDOWN").map_or(1, |text| text.parse().expect("NODEWEIR_SLOWDOWN is a whole number"))
    });
    patience * *SLOWDOWN
}

/// Polls until `check` is `Ok`, and fails with its last error.
#[track_caller]
pub fn within<T, E: Debug>(patience: Duration, check: impl FnMut() -> Result<T, E>) -> T {
    poll(patience, PAUSES, check)
}

/// Many checks start a program, so the pause between two grows with the wait.
#[track_caller]
pub(crate) fn poll<T, E: Debug>(
    patience: Duration,
    pauses: Range<Duration>,
    mut check: impl FnMut() -> Result<T, E>,
) -> T {
    let patience = stretched(patience);
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) => assert!(started.elapsed() < patience, "still after {patience:?}: {error:?}"),
        }
        std::thread::sleep((started.elapsed() / 10).clamp(stretched(pauses.start), stretched(pauses.end)));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    within(PATIENCE, || if holds() { Ok(()) } else { Err(format_args!("waiting until {what}").to_string()) });
}

/// Repeats a check that must go on passing for this long.
pub fn throughout(time: Duration, mut check: impl FnMut()) {
    let end = Instant::now() + time;
    check();
    while Instant::now() < end {
        check();
    }
}

#[track_caller]
pub fn eventually_eq<A: PartialEq<B> + Debug, B: Debug>(mut actual: impl FnMut() -> A, expected: B) {
    within(PATIENCE, || match actual() {
        actual if actual == expected => Ok(()),
        actual => Err(format!("{actual:?}, not {expected:?}")),
    });
}

/// Repeats `bind` until the address is free. A closed socket keeps its address for as long as a child that another test
/// has just forked holds a copy of it.
#[track_caller]
pub fn when_free<T>(bind: impl FnMut() -> io::Result<T>) -> T {
    within(PATIENCE, bind)
}
