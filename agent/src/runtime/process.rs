//! The async thread of a program that runs until it is told to stop.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;

use super::scope::Scope;

pub fn block_on(serve: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve);
    // A name lookup in progress must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// The future ends at SIGTERM or SIGINT, even if the signal comes before it is awaited.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Tells the machine's shutdown from a restart of the container. systemd follows its SIGTERM with SIGCONT, and signals
/// a container only when the machine goes down. A container runtime sends SIGTERM alone.
pub struct ShutdownSensor(watch::Receiver<Option<Instant>>);

impl ShutdownSensor {
    pub fn start(scope: &Scope) -> Result<Self> {
        let mut signals = signal(SignalKind::from_raw(Signal::SIGCONT as i32))?;
        let (times, last_time) = watch::channel(None);
        scope.task(async move {
            while signals.recv().await.is_some() {
                times.send_replace(Some(Instant::now()));
            }
        });
        Ok(Self(last_time))
    }

    /// Call soon after the stop signal.
    pub async fn is_machine_stopping(&self) -> bool {
        const RECENT: Duration = Duration::from_secs(1);
        const PATIENCE: Duration = Duration::from_millis(50);
        let mut last_time = self.0.clone();
        let has_come = last_time.wait_for(|time| time.is_some_and(|time| time.elapsed() < RECENT));
        matches!(timeout(PATIENCE, has_come).await, Ok(Ok(_)))
    }
}
