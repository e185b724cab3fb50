//! kube-proxy's metrics under their own names, and ours about Services.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use nodeweir_model::Family;
use nodeweir_model::services::NoLocalEndpoints;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use crate::runtime::metrics::{By, Metrics, by_family, sync_histogram};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    Full,
    Partial,
}

pub struct ChangeCounters {
    pending: Gauge,
    total: Counter,
}

impl ChangeCounters {
    pub fn queued(&self) {
        self.pending.inc();
        self.total.inc();
    }
}

pub struct ServiceMetrics {
    pub service_changes: ChangeCounters,
    pub endpoint_changes: ChangeCounters,
    sync_duration: By<1, Histogram>,
    full_sync_duration: By<1, Histogram>,
    partial_sync_duration: By<1, Histogram>,
    programming_duration: By<1, Histogram>,
    last_sync: By<1, Gauge<f64, AtomicU64>>,
    /// One for each family.
    last_queued: Vec<Gauge<f64, AtomicU64>>,
    no_local_endpoints: By<2, Gauge>,
    pub sync_failures: By<1, Counter>,
    pub cleanup_failures: By<1, Counter>,
    pub listeners: By<1, Gauge>,
    pub listener_failures: By<1, Counter>,
    pub rejected_sessions: By<2, Counter>,
    pub conflicts: Counter,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn programming_histogram() -> Histogram {
    let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
    Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}

impl ServiceMetrics {
    pub fn new(metrics: &Metrics, families: &[Family]) -> Self {
        let rules = |suffix: &str| format!("kubeproxy_sync_proxy_rules_{suffix}");
        let localhost = |suffix: &str| format!("kubeproxy_nftables_localhost_nodeport_{suffix}");
        let changes = |of: &str| ChangeCounters {
            pending: metrics.add(&rules(&format!("{of}_changes_pending")), "Changes that wait for a sync"),
            total: metrics.add(&rules(&format!("{of}_changes")), "Changes received"),
        };
        let syncs = |kind, help| {
            metrics.add_histograms(&format!("kubeproxy_{kind}_proxy_rules_duration_seconds"), help, sync_histogram)
        };
        let last_queued: By<1, _> =
            metrics.add(&rules("last_queued_timestamp_seconds"), "When the last change arrived");
        let this = Self {
            service_changes: changes("service"),
            endpoint_changes: changes("endpoint"),
            sync_duration: syncs("sync", "Time of each sync"),
            full_sync_duration: syncs("sync_full", "Time of each full sync"),
            partial_sync_duration: syncs("sync_partial", "Time of each partial sync"),
            programming_duration: metrics.add_histograms(
                "kubeproxy_network_programming_duration_seconds",
                "Time from a change to its rules",
                programming_histogram,
            ),
            last_sync: metrics.add(&rules("last_timestamp_seconds"), "When the last sync succeeded"),
            last_queued: families.iter().map(|&family| last_queued.get_or_create_owned(&by_family(family))).collect(),
            no_local_endpoints: metrics
                .add(&rules("no_local_endpoints_total"), "Local Service ports with no endpoint here"),
            sync_failures: metrics.add(&rules("nftables_sync_failures"), "Syncs that the kernel refused"),
            cleanup_failures: metrics.add(&rules("nftables_cleanup_failures"), "Failures to delete unused chains"),
            listeners: metrics.add(&localhost("listeners"), "Open localhost NodePorts"),
            listener_failures: metrics.add(&localhost("listener_creation_failures"), "Failures to open one"),
            rejected_sessions: metrics.add(&localhost("rejected_packets"), "Clients refused at the session limit"),
            conflicts: metrics.add("nodeweir_service_conflicts", "Frontends that a Service asked for and another owns"),
        };
        // Export the counters at zero, so that `rate()` sees their first increase.
        for label in families.iter().copied().map(by_family) {
            let counters = [&this.sync_failures, &this.cleanup_failures, &this.listener_failures];
            let histograms = [
                &this.sync_duration,
                &this.full_sync_duration,
                &this.partial_sync_duration,
                &this.programming_duration,
            ];
            counters.iter().for_each(|it| drop(it.get_or_create(&label)));
            histograms.iter().for_each(|it| drop(it.get_or_create(&label)));
            drop(this.listeners.get_or_create(&label));
        }
        this
    }

    pub fn queued(&self) {
        let now = now();
        self.last_queued.iter().for_each(|gauge| _ = gauge.set(now));
    }

    pub fn sync_began(&self) {
        self.service_changes.pending.set(0);
        self.endpoint_changes.pending.set(0);
    }

    /// `work` is `None` when there was nothing to write.
    pub fn synced(&self, family: Family, work: Option<(SyncKind, Duration)>, no_local_endpoints: NoLocalEndpoints) {
        if let Some((kind, elapsed)) = work {
            let by_kind = if kind == SyncKind::Full { &self.full_sync_duration } else { &self.partial_sync_duration };
            for histograms in [&self.sync_duration, by_kind] {
                histograms.get_or_create(&by_family(family)).observe(elapsed.as_secs_f64());
            }
        }
        self.last_sync.get_or_create(&by_family(family)).set(now());
        for (policy, count) in [("internal", no_local_endpoints.internal), ("external", no_local_endpoints.external)] {
            self.no_local_endpoints
                .get_or_create(&[by_family(family)[0], ("traffic_policy", policy)])
                .set(count.into());
        }
    }

    pub fn programmed(&self, family: Family, seconds: f64) {
        self.programming_duration.get_or_create(&by_family(family)).observe(seconds);
    }
}
