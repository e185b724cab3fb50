//! Deletes stale conntrack entries on a worker of its own, so that no commit waits for a conntrack dump.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::HashSet;
use anyhow::Result;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::{Nftables, services};
use nodeweir_link::packet_path;
use nodeweir_model::flows::{Allowed, Review};
use nodeweir_model::{Family, Frontend, PerFamily, Protocol};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use tracing::debug;

use super::departures::Departures;
use super::metrics::{By, Metrics, by_family, sync_histogram};
use super::threads::lock;
use super::worker::{Due, Inputs, Pace, PendingWorker, Progress, Reconciler, Worker};

#[derive(Default)]
struct Reviews {
    running: Review,
    queued: Review,
    departures: Departures,
}

pub struct StaleFlows {
    reviews: Arc<Mutex<Reviews>>,
    worker: Worker<Reviewer>,
    /// The frontends whose flows need a review after the next commit that succeeds.
    suspended: HashSet<Frontend>,
}

impl StaleFlows {
    pub(super) fn start(
        (worker, pending): (Worker<Reviewer>, PendingWorker<Reviewer>),
        metrics: FlowMetrics,
        nftables: Nftables,
    ) -> Result<Self> {
        let reviews = Arc::<Mutex<Reviews>>::default();
        pending.start(Reviewer {
            reviews: reviews.clone(),
            worker: worker.clone(),
            has_spared: Cell::new(false),
            conntrack: Conntrack::open()?,
            metrics,
            nftables,
            uncounted: PerFamily::default(),
            rest_until: Instant::now(),
            handshakes_due: Instant::now(),
        })?;
        Ok(Self { reviews, worker, suspended: HashSet::default() })
    }

    /// Call before a commit that changes these frontends. Otherwise a review that still has their old endpoints would
    /// delete their new flows.
    pub fn suspend(&mut self, frontends: impl Iterator<Item = Frontend>) {
        let Reviews { running, queued, departures } = &mut *lock(&self.reviews);
        for frontend in frontends {
            departures.forget(frontend);
            running.frontends.remove(&frontend);
            queued.frontends.remove(&frontend);
            self.suspended.insert(frontend);
        }
    }

    /// As [`suspend`](Self::suspend), for TCP frontends of the Service table, each with the servers that leave it. They
    /// get a review only if they were waiting for one, or if one of those servers may owe an answer.
    pub fn suspend_tcp(&mut self, frontends: Vec<(Frontend, Vec<SocketAddr>)>) {
        let mut waiting = Vec::new();
        {
            let Reviews { running, queued, departures } = &mut *lock(&self.reviews);
            for (frontend, leaving) in frontends {
                match running.frontends.contains_key(&frontend) || queued.frontends.contains_key(&frontend) {
                    true => waiting.push(frontend),
                    false => departures.suspend(frontend, leaving),
                }
            }
        }
        self.suspend(waiting.into_iter());
    }

    /// Call after a load of the Service table, whose counts may lack the handshakes that began earlier.
    pub fn note_load(&self, family: Family) {
        self.worker.tell(move |reviewer| {
            reviewer.uncounted[family] = None;
            Due::Never
        });
    }

    /// Call after a family's commit. `allowed` says where the flows of each suspended frontend may go now.
    pub fn review(&mut self, family: Family, allowed: impl Fn(Frontend) -> Allowed, node_addresses: &[IpAddr]) {
        let committed: Vec<_> = self.suspended.extract_if(|it| it.family() == family).collect();
        self.suspended.shrink_to_fit();
        let Reviews { queued, departures, .. } = &mut *lock(&self.reviews);
        if departures.resume(family, &allowed) {
            queued.node_addresses = node_addresses.to_vec();
            self.worker.tell(|reviewer| reviewer.next_look());
        }
        if committed.is_empty() {
            return;
        }
        let is_urgent = committed.iter().any(|frontend| frontend.protocol() != Protocol::Tcp);
        queued.frontends.extend(committed.into_iter().map(|frontend| (frontend, allowed(frontend))));
        queued.node_addresses = node_addresses.to_vec();
        self.worker.tell(move |reviewer| match is_urgent {
            true => Due::NOW,
            false => Due::Within(reviewer.handshakes_due.saturating_duration_since(Instant::now())),
        });
    }
}

pub(super) struct Reviewer {
    reviews: Arc<Mutex<Reviews>>,
    worker: Worker<Self>,
    /// This sync has left an SCTP association with an endpoint that takes no new ones.
    has_spared: Cell<bool>,
    conntrack: Conntrack,
    metrics: FlowMetrics,
    nftables: Nftables,
    /// The servers that may owe an answer which the Service table does not count. `None` until a search after its load.
    uncounted: PerFamily<Option<BTreeSet<SocketAddr>>>,
    rest_until: Instant,
    /// TCP's retries are a second or more apart, so its reviews can rest for longer.
    handshakes_due: Instant,
}

impl Reconciler for Reviewer {
    const RETRIES_SLOWLY: bool = true;

    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let sync_started = Instant::now();
        self.queue_doubtful(sync_started)?;
        {
            let Reviews { running, queued, .. } = &mut *lock(&self.reviews);
            // What is still running is left over from a sync that failed, or that spared an association.
            queued.frontends.extend(std::mem::take(&mut running.frontends));
            *running = Review { frontends: std::mem::take(&mut queued.frontends), ..queued.clone() };
        }
        self.has_spared.set(false);
        Family::ALL.into_iter().try_for_each(|family| self.review(family))?;
        let took = sync_started.elapsed();
        // No commit follows when an association closes, and a client that comes back on its port would revive its entry.
        let is_unfinished =
            |allowed: &Allowed| self.has_spared.get() && matches!(allowed, Allowed::Associations { .. });
        lock(&self.reviews).running.frontends.retain(|_, allowed| is_unfinished(allowed));
        lock(&self.reviews).running.frontends.shrink_to_fit();
        if self.has_spared.get() {
            self.worker.tell(move |_| Due::Within((20 * took).max(Duration::from_secs(1))));
        }
        // Pause for as long as the sync took. That batches a burst of changes, and uses at most half a core.
        self.rest_until = Instant::now() + took.clamp(Duration::from_millis(20), Duration::from_secs(1));
        self.handshakes_due = Instant::now() + (20 * took).min(Duration::from_millis(500));
        self.worker.tell(|reviewer| reviewer.next_look());
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        Pace::RestUntil(self.rest_until)
    }
}

impl Reviewer {
    fn next_look(&self) -> Due {
        let next = lock(&self.reviews).departures.looks().map(|(due, _)| due).min();
        next.map_or(Due::Never, |due| {
            Due::Within(due.max(self.handshakes_due).saturating_duration_since(Instant::now()))
        })
    }

    /// Queues a review of each frontend for whose departed servers a handshake may be waiting.
    fn queue_doubtful(&mut self, now: Instant) -> Result<()> {
        for family in Family::ALL {
            let has_looks = lock(&self.reviews).departures.looks().any(|(_, server)| family.has(server.ip()));
            if has_looks && self.uncounted[family].is_none() {
                self.uncounted[family] = Some(self.conntrack.awaited_servers(family)?);
            }
        }
        let has_answered_all = |&server: &SocketAddr| {
            self.uncounted[Family::of(server.ip())].as_ref().is_some_and(|servers| !servers.contains(&server))
                && services::has_answered_all(&self.nftables, server).unwrap_or(false)
        };
        // The kernel is asked without the lock, which every commit needs.
        let mut settled = lock(&self.reviews).departures.worth_a_look(now);
        settled.retain(has_answered_all);
        let Reviews { queued, departures, .. } = &mut *lock(&self.reviews);
        queued.frontends.extend(departures.take_doubtful(now, |server| settled.contains(&server)));
        Ok(())
    }

    fn review(&mut self, family: Family) -> Result<()> {
        let dumps = |protocol| {
            let ports = lock(&self.reviews).running.ports(family, protocol);
            // Each dump walks the whole conntrack table, so for more than two ports we do one unfiltered dump.
            let ports = if ports.len() > 2 { vec![None] } else { ports.into_iter().map(Some).collect() };
            ports.into_iter().map(move |port| (protocol, port))
        };
        let dumps: Vec<_> = [Protocol::Udp, Protocol::Sctp, Protocol::Tcp].into_iter().flat_map(dumps).collect();
        let started = Instant::now();
        let label = by_family(family);
        for &(protocol, port) in &dumps {
            let is_stale = |flow| {
                let running = &lock(&self.reviews).running;
                self.has_spared.update(|before| before || running.is_spared(protocol, flow));
                running.is_stale(protocol, flow)
            };
            let deleted = self.conntrack.delete_stale(family, protocol, port, self.nftables.announcer(), is_stale)?;
            debug!(%family, %protocol, deleted, elapsed = ?started.elapsed(), "reviewed conntrack entries");
            self.metrics.deleted.get_or_create(&label).inc_by(deleted);
        }
        if !dumps.is_empty() {
            self.metrics.duration.get_or_create(&label).observe(started.elapsed().as_secs_f64());
        }
        Ok(())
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
                "Time of each check of conntrack entries",
                sync_histogram,
            ),
            deleted: metrics.add(&name("deleted_entries"), "Stale flows and unanswered handshakes deleted"),
        };
        // Export the counters at zero, so that `rate()` sees their first increase.
        for label in packet_path::families().map(by_family) {
            let _ = (this.duration.get_or_create(&label), this.deleted.get_or_create(&label));
        }
        this
    }
}
