//! Threads for blocking work, which the async side feeds through a channel.

mod reconciler;

use std::sync::mpsc::Receiver;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use reconciler::{Due, Progress, Reconciler, Worker};

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work)?;
    Ok(())
}

/// A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a message until `deadline`, and then takes all that are queued, so that bursts coalesce.
pub fn receive<T>(inbox: &Receiver<T>, deadline: Instant) -> impl Iterator<Item = T> {
    inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).into_iter().chain(inbox.try_iter())
}

/// Waits that double after each failure.
pub struct Backoff {
    failures: u32,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { failures: 0, longest }
    }

    pub fn fail(&mut self) -> Duration {
        self.failures += 1;
        (Duration::from_millis(25) * (1 << self.failures.min(16))).min(self.longest)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

/// Keeps a lasting problem to one line in the log.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Whether `problem` differs from the last one.
    pub fn is_new(&mut self, problem: &str) -> bool {
        self.0.replace(problem.to_owned()).as_deref() != Some(problem)
    }

    /// Whether there was a problem.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}

/// Workers live as long as the process, so an answer that does not come is one that nobody waits for.
pub async fn answer<T>(receiver: tokio::sync::oneshot::Receiver<T>) -> T {
    match receiver.await {
        Ok(answer) => answer,
        Err(_) => std::future::pending().await,
    }
}

/// Runs `work` off the async thread.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
}
