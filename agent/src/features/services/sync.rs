//! Turns changes of Services and their endpoints into commits.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::services::ServiceTable;
use nodeweir_link::{Change, Netlink, packet_path};
use nodeweir_model::Family;
use nodeweir_model::services::{Conflict, Name, ServiceChanges};
use tracing::{debug, info, warn};

use super::health_checks::HealthChecks;
use super::localhost::Localhost;
use super::memory::Memory;
use super::metrics::{ServiceMetrics, SyncKind};
use super::served::ServedPublisher;
use super::tables::{TABLE, Tables};
use super::takeover::Takeover;
use super::view::ClusterView;
use crate::options::Options;
use crate::runtime::metrics::{Sample, by_family};
use crate::runtime::proxy_health::ProxyHealth;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::{Refusals, RefusedKind, queries};
use crate::sources::nodes::Nodes;

const KIND: RefusedKind = RefusedKind {
    api_version: "v1",
    name: "Service",
    part: None,
    action: "ProgramService",
    effect: "keeps its last good rules",
    metric: ("nodeweir_service_refusals", "Changes of Services that the kernel or a limit refused"),
};

const SCHEDULER: RefusedKind = RefusedKind {
    effect: "is served at random",
    part: Some("Scheduler"),
    metric: ("nodeweir_scheduler_refusals", "Schedulers that a Service asked for and did not get"),
    ..KIND
};

const EXTERNAL_IP: RefusedKind = RefusedKind {
    effect: "is served without the external IPs in such ranges",
    part: Some("ExternalIP"),
    metric: ("nodeweir_external_ip_refusals", "Times that a Service had an external IP among pods or ClusterIPs"),
    ..KIND
};

pub struct Syncer {
    pub view: ClusterView,
    pub tables: Tables,
    families: Arc<[Family]>,
    health_checks: HealthChecks,
    localhost: Localhost,
    netlink: Netlink,
    /// For each of the node's addresses, the first link that has it.
    holders: BTreeMap<IpAddr, u32>,
    health: ProxyHealth,
    metrics: Arc<ServiceMetrics>,
    refusals: Refusals,
    scheduler_refusals: Refusals,
    external_ip_refusals: Refusals,
    memory: Memory,
    served: ServedPublisher,
    /// It is called once, before the first plan.
    resolve_api_server: Option<Box<dyn FnOnce() -> Vec<SocketAddr> + Send>>,
    sweep_period: Duration,
    last_write: Instant,
    /// It runs once, after the first write.
    takeover: Option<Takeover>,
}

pub fn start(options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Worker<Syncer>> {
    let Options { flags, node_name, proxy, .. } = options;
    let families: Arc<[_]> = packet_path::families().collect();
    let health = runtime.proxy_health.clone();
    let metrics = Arc::new(ServiceMetrics::new(&runtime.metrics, &families));
    let nftables = runtime.nftables.clone();
    runtime.metrics.on_scrape(move || {
        let sample = |family: Family| {
            let count = ServiceTable::invalid_drops(&nftables, family).ok()?;
            let help = "Packets of translated connections that were dropped as invalid";
            Some(Sample::counter("invalid_packets", help, count).by("ip_family", family.name()))
        };
        packet_path::families().filter_map(sample).collect()
    });
    let (worker, pending) = runtime.worker("services");
    // Record a change when it is queued, not when the worker takes it, so that /livez detects a stuck worker.
    let counting = |count: fn(&ServiceMetrics)| {
        let health = health.clone();
        let metrics = metrics.clone();
        worker.observed(move || {
            count(&metrics);
            metrics.queued();
            health.queued();
        })
    };
    let services = counting(|it| it.service_changes.queued());
    let slices = counting(|it| it.endpoint_changes.queued());
    let others = counting(|_| ());
    sources.follow(queries::services(), &services, to_view(ClusterView::set_service));
    sources.follow_endpoints(&slices, |this, change| {
        this.view.set_slice(change);
        Due::NOW
    });
    sources.follow(queries::service_ranges(), &others, to_view(ClusterView::set_service_ranges));
    sources.follow(queries::own_node(node_name), &others, to_view(ClusterView::set_own_node));
    // Another pod network may not use the Nodes' ranges.
    let nodes = sources.facts.pod_network.is_published().then(|| sources.nodes.clone());
    if nodes.is_some() {
        sources.follow_nodes(&worker, |this: &mut Syncer, change| {
            if !change.affects(|node| &node.peer.pod_ranges) {
                return Due::Never;
            }
            let ranges = change.old.iter().chain(&change.new).flat_map(|node| &node.peer.pod_ranges);
            this.view.note_pod_ranges(&Vec::from_iter(ranges.copied()))
        });
    }
    let pod_ranges = move || nodes.as_ref().map(Nodes::pod_ranges).unwrap_or_default();
    let managed = runtime.table(TABLE, &others, |this: &mut Syncer| &mut this.tables.managed);
    sources.on_link_change(move |change| {
        let address = match change {
            &Change::Address(address) if is_listed(address.net.addr()) => Some(address),
            Change::Unknown => None,
            _ => return,
        };
        others.tell(move |this| {
            // Every pod's link has the gateway's address, and one link is enough for the node to have it.
            if address.is_some_and(|it| this.holders.get(&it.net.addr()).is_some_and(|&link| link != it.link)) {
                return Due::Never;
            }
            this.view.addresses = None;
            Due::NOW
        });
    });
    pending.start(Syncer {
        tables: Tables { managed, flows: runtime.stale_flows("services-conntrack")? },
        health_checks: HealthChecks::new(health.clone(), runtime.firewall.clone()),
        localhost: Localhost::new(proxy, &families, metrics.clone()),
        netlink: Netlink::open()?,
        holders: BTreeMap::new(),
        refusals: Refusals::new(KIND, runtime, sources.api.events.clone()),
        scheduler_refusals: Refusals::new(SCHEDULER, runtime, sources.api.events.clone()),
        external_ip_refusals: Refusals::new(EXTERNAL_IP, runtime, sources.api.events.clone()),
        resolve_api_server: Some(Box::new(sources.api.resolver())),
        sweep_period: runtime.sync_period,
        last_write: Instant::now(),
        takeover: Some(Takeover::prepare(runtime)?),
        view: ClusterView::new(proxy.clone(), &sources.facts, pod_ranges),
        memory: Memory::start(&flags.folders.state_dir, runtime)?,
        served: ServedPublisher::new(sources.facts.clone()),
        families,
        health,
        metrics,
    })?;
    Ok(worker)
}

fn to_view<T>(set: fn(&mut ClusterView, Name, Option<T>)) -> impl Fn(&mut Syncer, Name, Option<T>) -> Due + Clone {
    move |syncer, name, object| {
        set(&mut syncer.view, name, object);
        Due::NOW
    }
}

impl Reconciler for Syncer {
    const RETRIES_SLOWLY: bool = true;

    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        self.health.sync_began(self.families.iter().copied());
        self.metrics.sync_began();
        for family in self.tables.managed.sweep(self.sweep_period, ServiceTable::sweep) {
            self.metrics.cleanup_failures.get_or_create(&by_family(family)).inc();
        }
        let started = Instant::now();
        let changes = self.plan();
        let planning = started.elapsed();
        self.served.give_notice(&changes);
        // One family's failure does not stop the other.
        let outcomes: Vec<_> =
            self.families.clone().iter().map(|&family| self.write(family, &changes, planning)).collect();

        // Both families' tables may refuse one Service.
        let mut refused = BTreeMap::new();
        for family in Family::ALL {
            let Some(table) = self.tables.managed.get_mut(family) else { continue };
            for refusal in table.take_refusals() {
                refused.insert(refusal.object.clone(), refusal);
            }
        }
        refused.into_values().for_each(|refusal| self.view.planner.revert_refused(refusal));
        self.memory.update(&self.view.planner);
        self.view.triggers.clear();
        self.localhost.update(&changes.routes);
        self.health_checks.update(changes.health_checks, &self.families, &self.view);

        if outcomes.into_iter().collect::<Result<Vec<_>>>()?.iter().any(Option::is_some) {
            self.last_write = started;
        }
        self.served.publish();
        if let Some(takeover) = self.takeover.take() {
            takeover.run();
        }
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        match self.view.has_planned {
            false => Pace::Usual,
            true if self.view.planner.has_more() => Pace::AgainIn(Duration::ZERO),
            true => Pace::RestUntil(self.last_write + self.view.options.min_sync_period),
        }
    }
}

fn is_listed(ip: IpAddr) -> bool {
    !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Syncer {
    fn plan(&mut self) -> ServiceChanges {
        if self.view.addresses.is_none() {
            self.view.addresses = self.addresses().inspect_err(|error| warn!("{error}")).ok();
        }
        if let Some(resolve) = self.resolve_api_server.take() {
            self.view.api_server = resolve();
        }
        self.memory.hand_over(&mut self.view.planner);
        let changes = self.view.plan();
        self.metrics.conflicts.inc_by(changes.conflicts.len() as u64);
        // Two Services can clash on thousands of addresses and ports, and are reported once.
        let mut reported = HashSet::new();
        for Conflict { frontend, owner, loser } in
            changes.conflicts.iter().filter(|it| reported.insert((&it.owner, &it.loser)))
        {
            warn!(%frontend, %owner, %loser, "two Services claim one address and port; the owner keeps it");
            let note = format!("{frontend} belongs to Service {owner}; this Service's other addresses are unaffected");
            self.refusals.events.warning((KIND.api_version, KIND.name, loser), "AddressConflict", KIND.action, note);
        }
        self.refusals.report(&changes.refusals, self.view.planner.refusals());
        self.scheduler_refusals.report(&changes.fallbacks, self.view.planner.fallbacks());
        self.external_ip_refusals.report(&changes.refused_ips, self.view.planner.refused_ips());
        changes
    }

    fn write(&mut self, family: Family, changes: &ServiceChanges, planning: Duration) -> Result<Option<SyncKind>> {
        let started = Instant::now();
        let outcome = self.tables.sync(family, &self.view, &changes.routes);
        let kind = outcome.inspect_err(|_| _ = self.metrics.sync_failures.get_or_create(&by_family(family)).inc())?;
        let elapsed = planning + started.elapsed();
        match kind {
            Some(SyncKind::Full) => info!(%family, ?elapsed, "wrote all Services"),
            Some(SyncKind::Partial) => debug!(%family, ?elapsed, "wrote changed Services"),
            None => {}
        }
        self.health.synced(family);
        self.metrics.synced(family, kind.map(|kind| (kind, elapsed)), self.view.planner.no_local_endpoints(family));
        for &(_, triggered) in self.view.triggers.iter().filter(|(of, _)| *of == family) {
            self.metrics.programmed(family, Timestamp::now().duration_since(triggered).as_secs_f64().max(0.0));
        }
        Ok(kind)
    }

    /// The node's addresses, except loopback and IPv6 link-local ones. Link-local addresses change with every pod.
    fn addresses(&mut self) -> Result<Vec<IpAddr>, nodeweir_link::Error> {
        let addresses = self.netlink.addresses()?.into_iter().filter(|it| is_listed(it.net.addr()));
        self.holders = addresses.rev().map(|it| (it.net.addr(), it.link)).collect();
        Ok(self.holders.keys().copied().collect())
    }
}
