//! Creates workers and managed tables. A feature borrows the `Runtime` at its start, and keeps only what it needs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::{Monitor, Nftables};
use prometheus_client::metrics::counter::Counter;

use super::firewall::{Firewall, Openings};
use super::health::Health;
use super::metrics::{By, Metrics};
use super::proxy_health::ProxyHealth;
use super::remedy;
use super::scope::Scope;
use super::stale_flows::{FlowMetrics, StaleFlows};
use super::subscribers::Subscribers;
use super::table::{ManagedTable, TableSpec};
use super::verdict_changes::VerdictChanges;
use super::worker::{PendingWorker, Reconciler, Worker};

#[derive(Clone)]
pub struct Runtime {
    /// It owns the workers and the metrics that are made through this `Runtime`.
    pub scope: Scope,
    pub nftables: Nftables,
    pub health: Health,
    pub proxy_health: ProxyHealth,
    pub metrics: Metrics,
    pub sync_period: Duration,
    pub firewall: Firewall,
    pub verdict_changes: VerdictChanges,
    /// They get the name of each table that another program has changed.
    damage_subscribers: Subscribers<Arc<str>>,
    repairs: By<1, Counter>,
    flow_metrics: FlowMetrics,
}

impl Runtime {
    pub fn new(nftables: Nftables, sync_period: Duration) -> Self {
        let health = Health::default();
        let metrics = Metrics::new();
        let measured = health.clone();
        metrics.on_scrape(move || measured.samples());
        let verdict_changes = VerdictChanges::default();
        let committed = verdict_changes.clone();
        nftables.after_commit(move |concerns| committed.announce(concerns));
        Self {
            scope: Scope::launched(),
            nftables,
            health,
            proxy_health: ProxyHealth::new(2 * sync_period),
            sync_period,
            firewall: Firewall::default(),
            verdict_changes,
            damage_subscribers: Subscribers::default(),
            repairs: metrics
                .add("nodeweir_table_repairs", "Times that another program changed one of our nftables tables"),
            flow_metrics: FlowMetrics::new(&metrics),
            metrics,
        }
    }

    /// The same runtime, for one start of a feature.
    pub fn within(&self, scope: &Scope) -> Self {
        Self { scope: scope.clone(), metrics: self.metrics.within(scope), ..self.clone() }
    }

    /// Starts the worker that keeps the features' openings in iptables.
    pub fn with_firewall(self, openings: Openings) -> Result<Self> {
        let firewall = Firewall::start(self.worker("firewall"), openings, self.nftables.clone(), &self.metrics)?;
        Ok(Self { firewall, ..self })
    }

    /// `name` appears in `status` and in metrics.
    pub fn worker<R: Reconciler>(&self, name: &'static str) -> (Worker<R>, PendingWorker<R>) {
        Worker::new(name, self.scope.clone(), self.health.clone(), self.sync_period)
    }

    /// For a part of a feature that the rest can do without. `status` says why it is missing.
    pub fn unless_unavailable<T>(&self, name: &'static str, started: Result<T>) -> Option<T> {
        let report = |error: &anyhow::Error| {
            tracing::warn!(feature = name, "{error:#}");
            self.health.set_unavailable(name, format!("{error:#}"), remedy::of(error));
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
        self.damage_subscribers.add(&self.scope, move |table| {
            if *table == *spec.name {
                worker.tell(move |reconciler| field(reconciler).note_damage());
            }
        });
        ManagedTable::new(spec, self.nftables.clone(), self.repairs.get_or_create_owned(&[("table", spec.name)]))
    }

    pub fn stale_flows(&self, name: &'static str) -> Result<StaleFlows> {
        StaleFlows::start(self.worker(name), self.flow_metrics.clone(), self.nftables.clone())
    }

    /// Call before any table is written, so that no other program's change is missed.
    pub fn monitor_tables(&self) -> Result<Monitor> {
        let subscribers = self.damage_subscribers.clone();
        Ok(self.nftables.monitor(move |table| subscribers.notify(table.into()))?)
    }
}

#[cfg(test)]
impl Runtime {
    /// Moves this thread into namespaces of its own, for a test of one feature.
    pub fn in_lab() -> (nodeweir_lab::Lab, Self) {
        (nodeweir_lab::Lab::enter(), Self::new(Nftables::open().unwrap(), Duration::from_secs(30)))
    }
}
