//! The async thread of a program that runs until it is told to stop.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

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
