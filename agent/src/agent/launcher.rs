//! Starts the features that are on, tries again those that have failed, and stops them all.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use crate::declaration::{Feature, Running, RunningFeatures};
use crate::options::Options;
use crate::runtime::threads::{self, lock};
use crate::runtime::{Backoff, Runtime, Scope, remedy};
use crate::sources::Sources;

/// A start may load eBPF programs, so on a kernel that refuses them the attempts must become rare.
const LONGEST_PAUSE: Duration = Duration::from_mins(2);

#[derive(Clone)]
pub struct Launcher {
    options: Arc<Options>,
    features: Arc<[Box<dyn Feature>]>,
    runtime: Runtime,
    sources: Sources,
    pub running: RunningFeatures,
    /// Those of the features that run.
    scopes: Arc<Mutex<Vec<Scope>>>,
}

/// A feature whose workers wait for their launch.
struct Built {
    slot: usize,
    running: Box<dyn Running>,
    scope: Scope,
}

impl Launcher {
    pub fn new(options: Arc<Options>, features: Arc<[Box<dyn Feature>]>, runtime: Runtime, sources: Sources) -> Self {
        let running = RunningFeatures::with_slots(features.len());
        Self { options, features, runtime, sources, running, scopes: Arc::default() }
    }

    /// If an essential feature cannot start, this fails before any feature has done anything.
    pub fn start_all(&self) -> Result<()> {
        let mut all_built = Vec::new();
        for slot in self.missing() {
            match self.build(slot) {
                Ok(built) => all_built.push(built),
                Err(error) if self.features[slot].declaration().is_essential => return Err(error),
                Err(error) => self.report(slot, &error),
            }
        }
        for built in all_built {
            self.launch(built);
        }
        Ok(())
    }

    pub async fn keep_retrying(&self) -> Infallible {
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        while !self.missing().is_empty() {
            tokio::time::sleep(Duration::from_secs(1) + backoff.next_delay()).await;
            for slot in self.missing() {
                let this = self.clone();
                match threads::blocking(move || this.build(slot)).await {
                    Ok(built) => self.launch_late(built),
                    Err(error) => self.report(slot, &error),
                }
            }
        }
        std::future::pending().await
    }

    pub async fn stop_all(&self) {
        for feature in self.running.iter() {
            feature.stop().await;
        }
        for scope in lock(&self.scopes).drain(..) {
            scope.stop();
        }
    }

    /// The slots of the features that are on, and do not run.
    fn missing(&self) -> Vec<usize> {
        let is_missing =
            |&slot: &usize| self.features[slot].is_on(&self.options.flags) && self.running.get(slot).is_none();
        (0..self.features.len()).filter(is_missing).collect()
    }

    fn build(&self, slot: usize) -> Result<Built> {
        let scope = Scope::default();
        let started =
            self.features[slot].start(&self.options, &self.runtime.within(&scope), &self.sources.within(&scope));
        let running = started.inspect_err(|_| scope.stop())?;
        Ok(Built { slot, running, scope })
    }

    fn launch(&self, Built { slot, running, scope }: Built) {
        self.features[slot].open_firewall(&self.options, &self.runtime.firewall);
        scope.launch();
        self.running.fill(slot, running);
        lock(&self.scopes).push(scope);
    }

    fn launch_late(&self, built: Built) {
        let name = self.features[built.slot].declaration().name;
        self.runtime.health.forget(name);
        self.launch(built);
        self.sources.start_watches();
        info!(feature = name, "the feature has started after all");
    }

    /// Logs a problem only once, however many attempts it stops.
    fn report(&self, slot: usize, error: &anyhow::Error) {
        let name = self.features[slot].declaration().name;
        let problem = format!("{error:#}");
        let last_problem = self.runtime.health.features().remove(name).and_then(|status| status.last_error);
        if last_problem.as_ref() != Some(&problem) {
            warn!(feature = name, "{problem}; will retry");
        }
        self.runtime.health.set_unavailable(name, problem, remedy::of(error));
    }
}
