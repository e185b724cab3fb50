//! Deletes stale UDP flows on a worker of its own, so that no commit waits for a conntrack dump.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_link::packet_path;
use nodeweir_model::flows::{Allowed, Review};
use nodeweir_model::{Family, Frontend, Protocol};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use tracing::debug;

use super::metrics::{By, Metrics, by_family, sync_histogram};
use super::threads::lock;
use super::verdicts::Verdicts;
use super::worker::{Due, Inputs, Pace, PendingWorker, Progress, Reconciler, Worker};

#[derive(Default)]
struct Reviews {
    running: Review,
    queued: Review,
}

pub struct UdpFlows {
    reviews: Arc<Mutex<Reviews>>,
    worker: Worker<Reviewer>,
    /// The frontends whose flows need a review after the next commit that succeeds.
    suspended: HashSet<Frontend>,
}

impl UdpFlows {
    pub(super) fn start(
        (worker, pending): (Worker<Reviewer>, PendingWorker<Reviewer>),
        metrics: FlowMetrics,
        verdicts: Verdicts,
    ) -> Result<Self> {
        let reviews = Arc::<Mutex<Reviews>>::default();
        pending.start(Reviewer {
            reviews: reviews.clone(),
            conntrack: Conntrack::open()?,
            metrics,
            verdicts,
            rest_until: Instant::now(),
        })?;
        Ok(Self { reviews, worker, suspended: HashSet::new() })
    }

    /// Call before a commit that changes these frontends. Otherwise a review that still has their old endpoints would
    /// delete their new flows.
    pub fn suspend(&mut self, frontends: impl Iterator<Item = Frontend>) {
        let Reviews { running, queued } = &mut *lock(&self.reviews);
        for frontend in frontends.filter(|frontend| frontend.protocol() == Protocol::Udp) {
            running.frontends.remove(&frontend);
            queued.frontends.remove(&frontend);
            self.suspended.insert(frontend);
        }
    }

    /// Call after a family's commit. `allowed` says where the flows of each suspended frontend may go now.
    pub fn review(&mut self, family: Family, allowed: impl Fn(Frontend) -> Allowed, node_addresses: &[IpAddr]) {
        let (queued, committed) =
            (&mut lock(&self.reviews).queued, self.suspended.extract_if(|it| it.family() == family));
        queued.frontends.extend(committed.map(|frontend| (frontend, allowed(frontend))));
        if !queued.frontends.is_empty() {
            queued.node_addresses = node_addresses.to_vec();
            self.worker.tell(|_| Due::NOW);
        }
    }
}

pub(super) struct Reviewer {
    reviews: Arc<Mutex<Reviews>>,
    conntrack: Conntrack,
    metrics: FlowMetrics,
    verdicts: Verdicts,
    rest_until: Instant,
}

impl Reconciler for Reviewer {
    const RETRIES_SLOWLY: bool = true;

    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let sync_started = Instant::now();
        let ports = {
            let Reviews { running, queued } = &mut *lock(&self.reviews);
            running.frontends.extend(std::mem::take(&mut queued.frontends));
            running.node_addresses.clone_from(&queued.node_addresses);
            Family::ALL.map(|family| (family, running.ports(family)))
        };
        for (family, ports) in ports.into_iter().filter(|(_, ports)| !ports.is_empty()) {
            let (started, mut deleted) = (Instant::now(), 0);
            // Each dump walks the whole conntrack table, so for more than two ports we do one unfiltered dump.
            for port in if ports.len() > 2 { vec![None] } else { ports.into_iter().map(Some).collect() } {
                deleted +=
                    self.conntrack.delete_udp(family, port, 0, |flow| lock(&self.reviews).running.is_stale(flow))?;
            }
            if deleted > 0 {
                self.verdicts.changed();
            }
            debug!(%family, deleted, elapsed = ?started.elapsed(), "reconciled UDP flows");
            self.metrics.deleted.get_or_create(&by_family(family)).inc_by(deleted);
            self.metrics.duration.get_or_create(&by_family(family)).observe(started.elapsed().as_secs_f64());
        }
        lock(&self.reviews).running = Review::default();
        // Pause for as long as the sync took. That batches a burst of changes, and uses at most half a core.
        self.rest_until =
            Instant::now() + sync_started.elapsed().clamp(Duration::from_millis(20), Duration::from_secs(1));
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        Pace::RestUntil(self.rest_until)
    }
}

#[derive(Clone)]
pub(super) struct FlowMetrics {
    duration: By<1, Histogram>,
    deleted: By<1, Counter>,
}

impl FlowMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let name = |suffix| format!("kubeproxy_conntrack_reconciler_{suffix}");
        let this = Self {
            duration: metrics.add_histograms(
                &name("sync_duration_seconds"),
                "Time of each check of UDP flows",
                sync_histogram,
            ),
            deleted: metrics.add(&name("deleted_entries"), "Stale UDP flows deleted"),
        };
        // Export the counters at zero, so that `rate()` sees their first increase.
        for label in packet_path::families().map(by_family) {
            let _ = (this.duration.get_or_create(&label), this.deleted.get_or_create(&label));
        }
        this
    }
}
