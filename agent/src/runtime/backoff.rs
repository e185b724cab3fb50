//! Exponential backoff, which also keeps a persistent problem from being logged more than once.

use std::fmt::Display;
use std::time::Duration;

pub struct Backoff {
    longest: Duration,
    failures: u32,
    problem: Option<String>,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { longest, failures: 0, problem: None }
    }

    /// Doubles with each call. It has jitter, so that a cluster's nodes do not retry all at once.
    pub fn next_delay(&mut self) -> Duration {
        self.failures += 1;
        (Duration::from_millis(25) * (1 << self.failures.min(16)))
            .min(self.longest)
            .mul_f64(1.0 - fastrand::f64() / 2.0)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Whether `problem` differs from the last one, and so is worth logging.
    pub fn is_new(&mut self, problem: &str) -> bool {
        self.problem.replace(problem.to_owned()).as_deref() != Some(problem)
    }

    /// Call after a success. Returns whether there was a problem.
    pub fn reset(&mut self) -> bool {
        self.failures = 0;
        self.problem.take().is_some()
    }
}

/// Repeats `attempt` until it succeeds. `report` gets each problem that differs from the last.
pub async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    longest: Duration,
    mut attempt: impl FnMut() -> F,
    mut report: impl FnMut(&str),
) -> T {
    let mut backoff = Backoff::up_to(longest);
    loop {
        let problem = match attempt().await {
            Ok(value) => return value,
            Err(error) => format!("{error:#}"),
        };
        if backoff.is_new(&problem) {
            report(&problem);
        }
        backoff.wait().await;
    }
}
