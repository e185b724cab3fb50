//! Opens the addresses of DNS answers for the pods that have asked.
//!
//! It has a thread of its own, since a pod waits for each answer, and the enforcer may be planning a large policy.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nodeweir_kernel::{Nftables, policy as table};
use nodeweir_link::packet_path;
use nodeweir_model::policy::{Learnt, Record, SharedLearnt};

use super::enforcer::Enforcer;
use super::forwarder::PendingDnsAnswer;
use super::open_connections::OpenConnections;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};

/// How often we look for expired records that nothing uses.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

pub struct Learner {
    learnt: SharedLearnt,
    /// How long a learnt address outlasts its TTL.
    grace: Duration,
    nftables: Nftables,
    enforcer: Worker<Enforcer>,
    open_connections: OpenConnections,
}

pub fn start(
    learnt: SharedLearnt,
    grace: Duration,
    enforcer: Worker<Enforcer>,
    runtime: &Runtime,
) -> Result<Worker<Learner>> {
    let (worker, pending) = runtime.worker("domain-names");
    let nftables = runtime.nftables.clone();
    pending.start(Learner { learnt, grace, nftables, enforcer, open_connections: OpenConnections::default() })?;
    Ok(worker)
}

impl Learner {
    /// Commits at once, and then lets the answer go to its pod.
    pub fn learn(&mut self, pending: PendingDnsAnswer) -> Due {
        let is_short_of_room = self.learnt.lock().is_short_of_room(pending.answer.len());
        if is_short_of_room {
            // Without a look, the limit may end an open connection. That is no reason to fail the answer.
            let _ = self.open_connections.look(&self.learnt);
        }
        let outcome = self.write(|learnt| learnt.learn(pending.asker, &pending.answer, Instant::now(), self.grace));
        let _ = pending.learnt.send(outcome);
        Due::Within(SWEEP_PERIOD)
    }

    fn write(&self, change: impl FnOnce(&mut Learnt) -> Vec<Record>) -> Result<()> {
        let are_tables_loaded = || packet_path::families().all(|family| self.learnt.lock_tables()[family].is_some());
        if !are_tables_loaded() {
            // The forwarder starts in the sync that first loads them.
            self.enforcer.ask_blocking(|_| ())?;
            ensure!(are_tables_loaded(), "the policy table waits to be loaded");
        }
        let outcome = table::change_learnt(&self.nftables, &self.learnt, change);
        if outcome.is_err() {
            self.enforcer.tell(Enforcer::reload_tables);
        }
        Ok(outcome?)
    }

    /// Drops the expired records that no connection uses.
    fn sweep(&mut self) -> Result<()> {
        let now = Instant::now();
        let has_expired = self.learnt.lock().expired(now).next().is_some();
        if has_expired && self.open_connections.look(&self.learnt)? {
            self.write(|learnt| learnt.forget_expired(now))?;
        }
        Ok(())
    }
}

impl Reconciler for Learner {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        Ok(Progress::of([self.sweep()]))
    }

    fn pace(&self) -> Pace {
        if self.learnt.lock().count() > 0 { Pace::AgainIn(SWEEP_PERIOD) } else { Pace::Usual }
    }
}
