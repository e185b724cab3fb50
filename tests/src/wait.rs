use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Generous, since it only ends a test that has failed.
const PATIENCE: Duration = Duration::from_secs(40);

/// Polls until `check` is `Ok`, and fails with its last error.
#[track_caller]
pub fn within<T, E: Debug>(patience: Duration, mut check: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + patience;
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "still after {patience:?}: {error:?}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    within(PATIENCE, || if holds() { Ok(()) } else { Err(format_args!("waiting until {what}").to_string()) });
}

#[track_caller]
pub fn eventually_eq<A: PartialEq<B> + Debug, B: Debug>(mut actual: impl FnMut() -> A, expected: B) {
    within(PATIENCE, || match actual() {
        actual if actual == expected => Ok(()),
        actual => Err(format!("{actual:?}, not {expected:?}")),
    });
}
