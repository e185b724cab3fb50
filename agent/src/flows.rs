//! Deletes stale UDP flows on a thread of its own, so that no commit waits for a conntrack dump.

use std::net::IpAddr;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_model::flows::{Allowed, Review};
use nodeweir_model::{Family, Frontend};
use tracing::{debug, error};

use crate::agent::Agent;
use crate::worker::{self, Backoff, lock};

#[derive(Default)]
struct Reviews {
    running: Review,
    queued: Review,
}

pub struct Flows {
    reviews: Arc<Mutex<Reviews>>,
    wake: SyncSender<()>,
}

impl Flows {
    pub fn start(agent: &Arc<Agent>) -> anyhow::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let this = Self { reviews: Arc::default(), wake };
        let (agent, reviews, mut conntrack) = (agent.clone(), this.reviews.clone(), Conntrack::open()?);
        worker::spawn("conntrack", move || {
            let mut backoff = Backoff::up_to(agent.options.sync_period);
            while woken.recv().is_ok() {
                let started = Instant::now();
                while let Err(error) = reconcile(&agent, &mut conntrack, &reviews) {
                    error!("{error}; will retry");
                    std::thread::sleep(backoff.fail());
                }
                backoff.reset();
                // Resting as long as the work took coalesces a burst and leaves half a core free.
                std::thread::sleep(started.elapsed().clamp(Duration::from_millis(20), Duration::from_secs(1)));
            }
        })?;
        Ok(this)
    }

    /// Call before a commit that changes these frontends: an older review would take their new flows for stale.
    pub fn suspend(&self, frontends: impl Iterator<Item = Frontend>) {
        let Reviews { running, queued } = &mut *lock(&self.reviews);
        for frontend in frontends {
            running.frontends.remove(&frontend);
            queued.frontends.remove(&frontend);
        }
    }

    /// Call after the commit.
    pub fn review(&self, frontends: impl Iterator<Item = (Frontend, Allowed)>, node_addresses: &[IpAddr]) {
        let queued = &mut lock(&self.reviews).queued;
        queued.frontends.extend(frontends);
        if !queued.frontends.is_empty() {
            queued.node_addresses = node_addresses.to_vec();
            let _ = self.wake.try_send(());
        }
    }
}

fn reconcile(agent: &Agent, conntrack: &mut Conntrack, reviews: &Mutex<Reviews>) -> Result<(), nodeweir_kernel::Error> {
    let ports = {
        let Reviews { running, queued } = &mut *lock(reviews);
        running.frontends.extend(std::mem::take(&mut queued.frontends));
        running.node_addresses.clone_from(&queued.node_addresses);
        Family::ALL.map(|family| (family, running.ports(family)))
    };
    for (family, ports) in ports.into_iter().filter(|(_, ports)| !ports.is_empty()) {
        let started = Instant::now();
        // Each dump walks the kernel's whole table, so only a few ports are worth one each.
        let filters = if ports.len() > 2 { vec![None] } else { ports.into_iter().map(Some).collect() };
        let mut deleted = 0;
        for port in filters {
            deleted += conntrack.delete_udp(family, port, 0, |flow| lock(reviews).running.is_stale(flow))?;
        }
        debug!(%family, deleted, elapsed = ?started.elapsed(), "reconciled UDP flows");
        agent.metrics.flows_reconciled(family, deleted, started.elapsed());
    }
    lock(reviews).running = Review::default();
    Ok(())
}
