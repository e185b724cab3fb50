//! Creates workers and managed tables. A feature borrows the `Runtime` at its start, and keeps only what it needs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::{Monitor, Nftables};
use prometheus_client::metrics::counter::Counter;

use super::firewall::Firewall;
use super::health::Health;
use super::metrics::{By, Metrics};
use super::proxy_health::ProxyHealth;
use super::stale_flows::{FlowMetrics, StaleFlows};
use super::table::{ManagedTable, TableSpec};
use super::threads::lock;
use super::verdicts::Verdicts;
use super::worker::{PendingWorker, Reconciler, Worker};

/// For each table, the callback that tells its worker that another program has changed it.
type Alarms = HashMap<&'static str, Box<dyn Fn() + Send>>;

pub struct Runtime {
    pub nftables: Nftables,
    pub health: Health,
    pub proxy_health: ProxyHealth,
    pub metrics: Metrics,
    pub sync_period: Duration,
    pub firewall: Firewall,
    pub verdicts: Verdicts,
    alarms: Arc<Mutex<Alarms>>,
    repairs: By<1, Counter>,
    flow_metrics: FlowMetrics,
}

impl Runtime {
    pub fn new(nftables: Nftables, sync_period: Duration) -> Self {
        let health = Health::default();
        let metrics = Metrics::new();
        let measured = health.clone();
        metrics.on_scrape(move || measured.samples());
        let verdicts = Verdicts::default();
        let committed = verdicts.clone();
        nftables.after_commit(move || committed.changed());
        Self {
            nftables,
            health,
            proxy_health: ProxyHealth::new(2 * sync_period),
            sync_period,
            firewall: Firewall::default(),
            verdicts,
            alarms: Arc::default(),
            repairs: metrics
                .add("nodeweir_table_repairs", "Times that another program changed one of our nftables tables"),
            flow_metrics: FlowMetrics::new(&metrics),
            metrics,
        }
    }

    /// Starts the worker that keeps features' openings in the firewall, or removes them if `is_on` is false.
    pub fn with_firewall(self, is_on: bool) -> Result<Self> {
        Ok(Self {
            firewall: Firewall::start(self.worker("firewall"), is_on, self.nftables.clone(), &self.metrics)?,
            ..self
        })
    }

    /// `name` appears in `status` and in metrics.
    pub fn worker<R: Reconciler>(&self, name: &'static str) -> (Worker<R>, PendingWorker<R>) {
        Worker::new(name, self.health.clone(), self.sync_period)
    }

    /// For a part of a feature that the rest can do without. `status` says why it is missing.
    pub fn unless_unavailable<T>(&self, name: &'static str, started: Result<T>) -> Option<T> {
        let report = |error: &anyhow::Error| {
            tracing::warn!(feature = name, "{error:#}");
            self.health.set_unavailable(name, format!("{error:#}"));
        };
        started.inspect_err(report).ok()
    }

    /// `field` finds the returned table in the worker's reconciler.
    pub fn table<R: Reconciler, T: 'static>(
        &self,
        spec: TableSpec,
        worker: &Worker<R>,
        field: fn(&mut R) -> &mut ManagedTable<T>,
    ) -> ManagedTable<T> {
        let worker = worker.clone();
        lock(&self.alarms).insert(spec.name, Box::new(move || worker.tell(move |it| field(it).note_damage())));
        ManagedTable::new(spec, self.nftables.clone(), self.repairs.get_or_create_owned(&[("table", spec.name)]))
    }

    pub fn stale_flows(&self, name: &'static str) -> Result<StaleFlows> {
        StaleFlows::start(self.worker(name), self.flow_metrics.clone(), self.verdicts.clone())
    }

    /// Call before any table is written, so that no other program's change is missed.
    pub fn monitor_tables(&self) -> Result<Monitor> {
        let alarms = self.alarms.clone();
        let verdicts = self.verdicts.clone();
        Ok(self.nftables.monitor(move |table| {
            verdicts.changed();
            lock(&alarms).get(table).into_iter().for_each(|alarm| alarm());
        })?)
    }
}

#[cfg(test)]
impl Runtime {
    /// Moves this thread into namespaces of its own, for a test of one feature.
    pub fn in_lab() -> (nodeweir_lab::Lab, Self) {
        (nodeweir_lab::Lab::enter(), Self::new(Nftables::open().unwrap(), Duration::from_secs(30)))
    }
}
