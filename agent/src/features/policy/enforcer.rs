//! Keeps the policy tables in line with the plan, and lets new pods start once they have their rules.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nodeweir_kernel::Error;
use nodeweir_kernel::policy::{self as table, InstalledPolicy, PolicyTable, Settings};
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::policy::{Planner, PolicyChanges, Prospect, UpdateScope};
use tokio::sync::oneshot;
use tracing::info;

use super::backstop::PolicyBackstop;
use super::memory::Memory;
use super::name_watch::NameWatch;
use super::open_connections;
use super::peers::Peers;
use super::reports::Reports;
use super::steering::Steering;
use crate::runtime::{Due, Inputs, ManagedTable, Pace, Progress, Reconciler, TableSpec};
use crate::sources::Readiness;
use crate::sources::facts::PodNetwork;
use crate::sources::local_pods::Reading;

/// Repaired before all other tables, since without it no pod is isolated.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(2) };

/// A new pod, whose ADD waits until these addresses have their rules.
pub struct WaitingPod {
    pub addresses: Vec<IpAddr>,
    pub admitted: oneshot::Sender<Result<()>>,
}

/// A change of the enforcer's inputs.
pub type Change = Box<dyn FnOnce(&mut Enforcer) + Send>;

pub struct Enforcer {
    pub planner: Planner,
    pub peers: Peers<Change>,
    pub table: ManagedTable<PolicyTable>,
    pub steering: Steering,
    pub names: NameWatch,
    pub reports: Reports,
    pub memory: Memory,
    /// `None` if eBPF cannot load.
    pub backstop: Option<PolicyBackstop>,
    settings: Settings,
    /// As of the last sync.
    inputs: Inputs,
    /// Why the lease store cannot be read. Policy goes on with the leases that it knows.
    lease_fault: Option<String>,
    has_inherited: bool,
    waiting_pods: Vec<WaitingPod>,
}

impl Enforcer {
    pub fn new(
        (mut planner, peers): (Planner, Peers<Change>),
        settings: Settings,
        table: ManagedTable<PolicyTable>,
        (steering, names): (Steering, NameWatch),
        reports: Reports,
        memory: Memory,
        backstop: Option<PolicyBackstop>,
    ) -> Self {
        planner.cluster_dns.caches = settings.dns_caches;
        planner.remember(memory.earlier.identities());
        Self {
            planner,
            peers,
            table,
            steering,
            names,
            reports,
            memory,
            backstop,
            settings,
            inputs: Inputs::Incomplete,
            lease_fault: None,
            has_inherited: false,
            waiting_pods: Vec::new(),
        }
    }

    pub fn set_local_pods(&mut self, reading: Reading) -> Due {
        if let Ok(snapshot) = &reading {
            let mut leases = HashMap::new();
            for (_, pod) in snapshot.live_pods() {
                // A lease that was rebuilt has lost the name of its pod.
                let holder = |ip| if pod.is_rebuilt { self.planner.last_holder(ip) } else { pod.holder.clone() };
                leases.extend(pod.addresses.iter().filter_map(|&ip| Some((ip, holder(ip)?))));
            }
            // A pod that has outlived its object needs its peers until its lease ends.
            for namespace in self.planner.set_leases(leases) {
                self.peers.backlog.touch(Some(&namespace));
            }
            if let Some(backstop) = &mut self.backstop {
                backstop.set_local_pods(snapshot);
            }
        }
        self.lease_fault = reading.err();
        Due::NOW
    }

    /// Applies the change once the pods that it may need have been listed.
    pub fn stage(&mut self, prospect: Prospect, change: impl FnOnce(&mut Self) + Send + 'static) -> Due {
        if self.has_inherited {
            self.peers.backlog.hold(prospect, Box::new(change), Instant::now());
        } else {
            // The first write waits for all lists.
            self.peers.backlog.touch(None);
            change(self);
        }
        Due::NOW
    }

    fn apply_staged_changes(&mut self) {
        loop {
            let changes = self.peers.release(&self.planner);
            if changes.is_empty() {
                return;
            }
            changes.into_iter().for_each(|change| change(self));
        }
    }

    pub fn hold(&mut self, waiting_pod: WaitingPod) -> Due {
        self.waiting_pods.retain(|waiting| !waiting.admitted.is_closed());
        self.waiting_pods.push(waiting_pod);
        Due::NOW
    }

    /// Until the pod network's table checks our plugin's pods' sources, the policy table must.
    pub fn set_pod_network(&mut self, _: PodNetwork, readiness: Readiness) -> Due {
        let is_ready = readiness == Readiness::Ready;
        self.steering.has_pod_network = is_ready;
        self.settings.checks_sources = !is_ready;
        self.reload_tables()
    }

    pub fn reload_tables(&mut self) -> Due {
        for family in Family::ALL {
            self.table.forget(family);
        }
        Due::SOON
    }

    pub fn why_pods_wait(&self) -> &'static str {
        match self.inputs {
            Inputs::Current | Inputs::Stale if !self.peers.backlog.has_all_pods() => {
                "the API server has not listed the pods that this node's policies match yet; see `nodeweir status`"
            }
            Inputs::Incomplete => "the agent has not heard of the cluster's policies from the API server yet",
            Inputs::Stale => {
                "the agent's data from the API server is stale and lacks the pod, which a cluster policy or a \
                 NetworkPolicy in its namespace may select; see `nodeweir status`"
            }
            Inputs::Current => {
                "the API server does not show the pod on this node or its namespace, so its policies are unknown"
            }
        }
    }

    /// Returns the families whose open connections have labels in the place of records.
    fn inherit(&mut self) -> Result<Vec<Family>, Error> {
        let mut labelled = Vec::new();
        for family in packet_path::families() {
            let InstalledPolicy { isolated, judged, records, has_labels } =
                PolicyTable::installed(&self.table.nftables, family)?;
            if has_labels {
                labelled.push(family);
            }
            self.planner.inherit(isolated);
            self.planner.presume_local(judged.into_iter().filter(|_| self.lease_fault.is_some()));
            for (record, expires) in records {
                self.planner.learnt.lock().insert(record, expires);
            }
        }
        // The table may have been flushed.
        self.planner.inherit(self.memory.earlier.isolated());
        self.has_inherited = true;
        Ok(labelled)
    }

    /// Returns the problems that have not stopped it.
    fn write(&mut self) -> Result<Vec<String>> {
        let nftables = self.table.nftables.clone();
        let settings = self.settings;
        let labelled = if self.has_inherited { Vec::new() } else { self.inherit()? };
        // The rules may be gone. A table that only denies isolated pods' traffic is much quicker to write, so do that
        // first.
        for family in packet_path::families() {
            if self.table.is_damaged(family)
                && let Some(closed) = PolicyTable::deny_all_if_flushed(&nftables, family, settings, &self.planner)?
            {
                self.table.write(family, |_| Ok(closed), |_| Ok(()))?;
            }
        }

        let started = Instant::now();
        let changes = self.planner.plan();
        self.reports.update(&self.planner, &changes.refusals);
        self.memory.update(&self.planner);
        for family in labelled {
            open_connections::adopt_labelled(&mut self.planner, family)?;
        }
        // First, so that no pod is under a rule with names before its queries can show us their addresses.
        let mut problems = self.steering.sync(&self.planner);
        problems.extend(self.names.sync(&self.planner).err().map(|it| format!("flows lack domain names: {it:#}")));
        // Small changes go first, so that a tenant's large ones delay nobody else's pods.
        for (changes, scope) in [(changes, UpdateScope::Small), (PolicyChanges::default(), UpdateScope::All)] {
            if let Some(backstop) = &mut self.backstop {
                backstop.narrow_to(&self.planner)?;
            }
            for family in packet_path::families() {
                let load = |nftables| {
                    PolicyTable::load(nftables, family, settings, &self.planner)
                        .inspect(|_| info!(%family, elapsed = ?started.elapsed(), "wrote all policies"))
                };
                self.table.write(family, load, |table| table.update(&self.planner, &changes, scope))?;
            }
            if let Some(backstop) = &mut self.backstop {
                let tables = Vec::from_iter(Family::ALL.into_iter().filter_map(|family| self.table.get(family)));
                backstop.set(&self.planner, &tables)?;
            }
            let has_rules = |&ip: &IpAddr| {
                let pod = self.planner.last_holder(ip).map(|it| it.pod).or_else(|| self.planner.owner(ip).cloned());
                pod.is_none_or(|pod| self.peers.backlog.is_settled(pod.namespace()))
                    && self.planner.has_planned(ip)
                    && (scope == UpdateScope::All || !self.planner.has_large_policies(ip))
            };
            let admitted = self.waiting_pods.extract_if(.., |waiting_pod| waiting_pod.addresses.iter().all(has_rules));
            admitted.for_each(|waiting_pod| _ = waiting_pod.admitted.send(Ok(())));
        }
        if let Some(backstop) = &mut self.backstop {
            backstop.note_written(&self.planner);
        }
        Ok(problems)
    }
}

impl Reconciler for Enforcer {
    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        self.inputs = inputs;
        self.apply_staged_changes();
        // An earlier agent's rules stay until ours can be complete.
        if !self.has_inherited && !self.peers.backlog.has_all_pods() {
            return Ok(Progress::Waiting);
        }
        // A policy that waits may select such a pod.
        if inputs == Inputs::Stale && self.peers.backlog.is_empty() {
            self.waiting_pods
                .iter()
                .flat_map(|waiting_pod| &waiting_pod.addresses)
                .for_each(|&ip| self.planner.allow_unseen_pod(ip));
        }
        let problems = self.write().inspect_err(|error| {
            // The other family's table may have missed these changes.
            self.reload_tables();
            self.waiting_pods.drain(..).for_each(|waiting_pod| _ = waiting_pod.admitted.send(Err(anyhow!("{error}"))));
        })?;
        let leases = self.lease_fault.iter().map(|it| format!("going on with the leases that it knows: {it}"));
        Ok(Progress::Done(leases.chain(problems).chain(self.peers.problem()).collect()))
    }

    fn pace(&self) -> Pace {
        let now = Instant::now();
        let usual = self.backstop.as_ref().map_or(Pace::Usual, PolicyBackstop::pace);
        match (usual, self.peers.backlog.next_deadline(now)) {
            (Pace::Usual, Some(time)) => Pace::NoLaterThan(time),
            (pace, _) => pace,
        }
    }
}

#[cfg(test)]
impl Enforcer {
    pub fn in_lab(runtime: &crate::runtime::Runtime, worker: &crate::runtime::Worker<Self>) -> Self {
        use super::forwarder::Relay;

        let planner = Planner::default();
        let flags = crate::options::Options::from_flags("").unwrap().flags.cluster_dns;
        let table = runtime.table(TABLE, worker, |it| &mut it.table);
        let steering = runtime.table(super::steering::TABLE, worker, |it| &mut it.steering.table);
        let steering = Steering::new(flags, None, steering, Relay::new(&runtime.metrics, drop), Default::default());
        let names = NameWatch::new(runtime.table(super::name_watch::TABLE, worker, |it| &mut it.names.table));
        let reports = Reports::new(runtime, Default::default(), planner.learnt.clone(), Default::default());
        let memory = Memory::start("/run/lab/state".as_ref(), super::memory::Stored::default(), runtime).unwrap();
        let peers = Peers::new(nodeweir_model::policy::AddressSource::OurPlugin, None);
        Self::new((planner, peers), Settings::default(), table, (steering, names), reports, memory, None)
    }
}

#[test]
fn a_pod_that_the_api_server_does_not_show_waits_while_the_data_is_current() {
    use nodeweir_model::directory::LeaseHolder;
    use nodeweir_model::services::Name;

    let (_lab, runtime) = crate::runtime::Runtime::in_lab();
    let mut enforcer = Enforcer::in_lab(&runtime, &runtime.worker("test").0);
    let ip = IpAddr::from([10, 0, 0, 2]);
    let (admitted, mut outcome) = oneshot::channel();
    enforcer.planner.set_leases([(ip, LeaseHolder { pod: Name::new("default", "new"), uid: None })].into());
    enforcer.hold(WaitingPod { addresses: vec![ip], admitted });
    for (inputs, isolated_directions) in [(Inputs::Current, 2), (Inputs::Stale, 0)] {
        enforcer.sync(inputs).unwrap();
        let in_kernel = PolicyTable::installed(&enforcer.table.nftables, Family::V4).unwrap();
        assert_eq!(in_kernel.isolated.len(), isolated_directions);
        assert_eq!(outcome.try_recv().is_ok(), inputs == Inputs::Stale);
    }
}
