//! Exponential backoff, which also keeps a persistent problem from being logged more than once.

use std::fmt::Display;
use std::time::Duration;

pub struct Backoff {
    /// The least that the first delay can be.
    first: Duration,
    /// The least that a delay can be once it has stopped growing.
    last: Duration,
    failures: u32,
    problem: Option<String>,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self::between(Duration::from_millis(25), longest)
    }

    pub fn between(shortest: Duration, longest: Duration) -> Self {
        Self { first: shortest, last: longest / 2, failures: 0, problem: None }
    }

    /// client-go's delays, for whatever all of a cluster's nodes may retry at once.
    pub fn of_api_server() -> Self {
        Self { first: Duration::from_millis(800), last: Duration::from_secs(30), failures: 0, problem: None }
    }

    /// Doubles with each call. Jitter adds up to as much again.
    pub fn next_delay(&mut self) -> Duration {
        let least = (self.first * (1 << self.failures.min(16))).min(self.last);
        self.failures += 1;
        least.mul_f64(1.0 + fastrand::f64())
    }

    /// Whether there has been a delay since the last success.
    pub fn has_waited(&self) -> bool {
        self.failures > 0
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Whether `problem` differs from the last one, and so is worth logging.
    pub fn is_new(&mut self, problem: &str) -> bool {
        self.problem.replace(problem.to_owned()).as_deref() != Some(problem)
    }

    /// Goes back to the first delay, although the problem may last.
    pub fn restart(&mut self) {
        self.failures = 0;
    }

    /// Call after a success. Returns whether there was a problem.
    pub fn reset(&mut self) -> bool {
        self.restart();
        self.end_problem()
    }

    /// As [`reset`](Self::reset), but the delays go on growing.
    pub fn end_problem(&mut self) -> bool {
        self.problem.take().is_some()
    }
}

/// Repeats `attempt` until it succeeds. `report` gets each problem that differs from the last.
pub async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    mut backoff: Backoff,
    mut attempt: impl FnMut() -> F,
    mut report: impl FnMut(&str),
) -> T {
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

#[test]
fn the_api_server_gets_the_delays_of_client_go() {
    let mut backoff = Backoff::of_api_server();
    for least in [800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000].map(Duration::from_millis) {
        assert!((least..=2 * least).contains(&backoff.next_delay()));
    }
    let firsts = std::collections::HashSet::<_>::from_iter((0..10).map(|_| Backoff::of_api_server().next_delay()));
    assert!(firsts.len() > 1);
}
