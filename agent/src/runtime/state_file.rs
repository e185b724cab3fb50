//! A JSON file in the state directory, which a worker of its own writes, so that no rule waits for the disk.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::files::{self, Existing};
use super::shared::Runtime;
use super::worker::{Due, Inputs, Progress, Reconciler, Worker};

/// A file that is missing counts as empty. So does one that cannot be read, after a warning.
pub fn read<T: DeserializeOwned + Default>(path: &Path) -> T {
    let read = || match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        bytes => anyhow::Ok(serde_json::from_slice(&bytes?)?),
    };
    read().with_context(|| format!("cannot read {}", path.display())).unwrap_or_else(|error| {
        warn!("{error:#}");
        T::default()
    })
}

pub struct StateWriter<T>(Worker<Writer<T>>);

type Write<T> = Box<dyn Fn(&T) -> Result<()> + Send>;

struct Writer<T> {
    unwritten: Option<T>,
    write: Write<T>,
}

impl<T: Send + 'static> StateWriter<T> {
    pub fn start(
        name: &'static str,
        runtime: &Runtime,
        write: impl Fn(&T) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (worker, pending) = runtime.worker(name);
        pending.start(Writer { unwritten: None, write: Box::new(write) })?;
        Ok(Self(worker))
    }

    /// The worker tries until it has written this content, or a later one.
    pub fn set(&self, content: T) {
        self.0.tell(|writer| {
            writer.unwritten = Some(content);
            Due::NOW
        });
    }

    /// Ends when the worker has tried to write the last content.
    pub fn written(&self) -> impl Future<Output = ()> + Send + use<T> {
        let worker = self.0.clone();
        async move { _ = worker.synced().await }
    }
}

impl<T: Send + 'static> Reconciler for Writer<T> {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let outcome = self.unwritten.as_ref().map_or(Ok(()), &self.write);
        if outcome.is_ok() {
            self.unwritten = None;
        }
        Ok(Progress::of([outcome]))
    }
}

/// With no `content` it removes the file. Only root may read it.
pub fn write(folder: &Path, name: &str, content: Option<&impl Serialize>) -> Result<()> {
    let Some(content) = content else {
        let path = folder.join(name);
        return match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
        };
    };
    files::write(folder, name, 0o600, &serde_json::to_vec(content)?[..], Existing::Replace)
}
