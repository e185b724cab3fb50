//! kube-proxy's metrics under their own names, and ours.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use nodeweir_model::services::Starved;
use nodeweir_model::{Family, Protocol};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::sample::{Sample, Sources};

type By<const N: usize, M> = Labelled<[(&'static str, &'static str); N], M>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    Full,
    Partial,
}

pub struct Changes {
    pending: Gauge,
    total: Counter,
}

impl Changes {
    pub fn queued(&self) {
        self.pending.inc();
        self.total.inc();
    }
}

pub struct Metrics {
    registry: Registry,
    pub service_changes: Changes,
    pub endpoint_changes: Changes,
    sync_duration: By<1, Histogram>,
    full_sync_duration: By<1, Histogram>,
    partial_sync_duration: By<1, Histogram>,
    programming_duration: By<1, Histogram>,
    last_sync: By<1, Gauge<f64, AtomicU64>>,
    last_queued: By<1, Gauge<f64, AtomicU64>>,
    no_local_endpoints: By<2, Gauge>,
    sync_failures: By<1, Counter>,
    cleanup_failures: By<1, Counter>,
    conntrack_duration: By<1, Histogram>,
    conntrack_deleted: By<1, Counter>,
    healthz: By<1, Counter>,
    livez: By<1, Counter>,
    listeners: By<1, Gauge>,
    listener_failures: By<1, Counter>,
    rejected_sessions: By<2, Counter>,
    repairs: By<1, Counter>,
    pub conflicts: Counter,
    pub service_refusals: Counter,
    pub policy_refusals: Counter,
    dns_failovers: By<2, Counter>,
    sources: Sources,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn histograms(registry: &mut Registry, name: &str, help: &str, new: fn() -> Histogram) -> By<1, Histogram> {
    let metric = By::new_with_constructor(new);
    registry.register(name, help, metric.clone());
    metric
}

fn label(family: Family) -> [(&'static str, &'static str); 1] {
    [("ip_family", family.name())]
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Metrics {
    pub fn new() -> Self {
        let short = || Histogram::new(exponential_buckets(0.001, 2.0, 15));
        let long = || {
            let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
            Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
        };
        let mut registry = Registry::default();
        registry.register_collector(Box::new(super::process::ProcessMetrics));
        let r = registry.sub_registry_with_prefix("nodeweir");
        let repairs: By<1, Counter> =
            add(r, "table_repairs", "Times that another program changed one of our nftables tables");
        nodeweir_kernel::TABLES.iter().for_each(|&table| drop(repairs.get_or_create(&[("table", table)])));
        let conflicts = add(r, "service_conflicts", "Frontends that a Service asked for and another owns");
        let service_refusals = add(r, "service_refusals", "Changes of Services that the kernel or a limit refused");
        let policy_refusals = add(r, "policy_refusals", "Times that a limit refused a NetworkPolicy");
        let dns_failovers = add(r, "dns_failovers", "Times that queries left the DNS cache");
        let sources = Sources::default();
        r.register_collector(Box::new(sources.clone()));
        let r = registry.sub_registry_with_prefix("kubeproxy");
        let mut changes = |of: &str| Changes {
            pending: add(r, &format!("sync_proxy_rules_{of}_changes_pending"), "Changes that wait for a sync"),
            total: add(r, &format!("sync_proxy_rules_{of}_changes"), "Changes received"),
        };
        Self {
            service_changes: changes("service"),
            endpoint_changes: changes("endpoint"),
            sync_duration: histograms(r, "sync_proxy_rules_duration_seconds", "Time of each sync", short),
            full_sync_duration: histograms(
                r,
                "sync_full_proxy_rules_duration_seconds",
                "Time of each full sync",
                short,
            ),
            partial_sync_duration: histograms(
                r,
                "sync_partial_proxy_rules_duration_seconds",
                "Time of each partial sync",
                short,
            ),
            programming_duration: histograms(
                r,
                "network_programming_duration_seconds",
                "Time from a change to its rules",
                long,
            ),
            last_sync: add(r, "sync_proxy_rules_last_timestamp_seconds", "When the last sync succeeded"),
            last_queued: add(r, "sync_proxy_rules_last_queued_timestamp_seconds", "When the last change arrived"),
            no_local_endpoints: add(
                r,
                "sync_proxy_rules_no_local_endpoints_total",
                "Local Service ports with no endpoint here",
            ),
            sync_failures: add(r, "sync_proxy_rules_nftables_sync_failures", "Syncs that the kernel refused"),
            cleanup_failures: add(r, "sync_proxy_rules_nftables_cleanup_failures", "Failures to delete unused chains"),
            conntrack_duration: histograms(
                r,
                "conntrack_reconciler_sync_duration_seconds",
                "Time of each check of UDP flows",
                short,
            ),
            conntrack_deleted: add(r, "conntrack_reconciler_deleted_entries", "Stale UDP flows deleted"),
            healthz: add(r, "proxy_healthz", "Answers of /healthz"),
            livez: add(r, "proxy_livez", "Answers of /livez"),
            listeners: add(r, "nftables_localhost_nodeport_listeners", "Open localhost NodePorts"),
            listener_failures: add(r, "nftables_localhost_nodeport_listener_creation_failures", "Failures to open one"),
            rejected_sessions: add(
                r,
                "nftables_localhost_nodeport_rejected_packets",
                "Clients refused at the session limit",
            ),
            repairs,
            conflicts,
            service_refusals,
            policy_refusals,
            dns_failovers,
            sources,
            registry,
        }
    }

    /// Makes the family's series exist, since a rate needs a zero to start from.
    pub fn announce(&self, family: Family) {
        for counters in [&self.sync_failures, &self.cleanup_failures, &self.conntrack_deleted, &self.listener_failures]
        {
            counters.get_or_create_owned(&label(family));
        }
        let syncs = [&self.sync_duration, &self.full_sync_duration, &self.partial_sync_duration];
        for histograms in syncs.into_iter().chain([&self.programming_duration, &self.conntrack_duration]) {
            histograms.get_or_create_owned(&label(family));
        }
        self.listeners(family);
    }

    /// Its names get the prefix `nodeweir_`.
    pub fn add_source(&self, source: impl Fn() -> Vec<Sample> + Send + 'static) {
        self.sources.add(source);
    }

    pub fn dns_failovers(&self, family: Family, cause: &'static str) -> Counter {
        self.dns_failovers.get_or_create_owned(&[label(family)[0], ("cause", cause)])
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).map(|()| text).unwrap_or_default()
    }

    pub fn queued(&self, family: Family) {
        self.last_queued.get_or_create(&label(family)).set(now());
    }

    pub fn sync_began(&self) {
        self.service_changes.pending.set(0);
        self.endpoint_changes.pending.set(0);
    }

    /// `work` is `None` when there was nothing to write.
    pub fn synced(&self, family: Family, work: Option<(SyncKind, Duration)>, starved: Starved) {
        if let Some((kind, elapsed)) = work {
            let by_kind = if kind == SyncKind::Full { &self.full_sync_duration } else { &self.partial_sync_duration };
            for histograms in [&self.sync_duration, by_kind] {
                histograms.get_or_create(&label(family)).observe(elapsed.as_secs_f64());
            }
        }
        self.last_sync.get_or_create(&label(family)).set(now());
        for (policy, count) in [("internal", starved.internal), ("external", starved.external)] {
            self.no_local_endpoints.get_or_create(&[label(family)[0], ("traffic_policy", policy)]).set(count.into());
        }
    }

    pub fn programmed(&self, family: Family, seconds: f64) {
        self.programming_duration.get_or_create(&label(family)).observe(seconds);
    }

    pub fn sync_failed(&self, family: Family) {
        self.sync_failures.get_or_create(&label(family)).inc();
    }

    pub fn cleanup_failed(&self, family: Family) {
        self.cleanup_failures.get_or_create(&label(family)).inc();
    }

    pub fn repairing(&self, table: &'static str) {
        self.repairs.get_or_create(&[("table", table)]).inc();
    }

    pub fn flows_reconciled(&self, family: Family, deleted: u64, elapsed: Duration) {
        self.conntrack_deleted.get_or_create(&label(family)).inc_by(deleted);
        self.conntrack_duration.get_or_create(&label(family)).observe(elapsed.as_secs_f64());
    }

    pub fn probed(&self, healthz: bool, status: StatusCode) {
        let code = if status.is_success() { "200" } else { "503" };
        if healthz { &self.healthz } else { &self.livez }.get_or_create(&[("code", code)]).inc();
    }

    pub fn listeners(&self, family: Family) -> Gauge {
        self.listeners.get_or_create_owned(&label(family))
    }

    pub fn listener_failed(&self, family: Family) {
        self.listener_failures.get_or_create(&label(family)).inc();
    }

    pub fn session_rejected(&self, family: Family, protocol: Protocol) {
        self.rejected_sessions.get_or_create(&[label(family)[0], ("protocol", protocol.name())]).inc();
    }
}
