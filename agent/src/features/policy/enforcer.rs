//! Keeps the policy tables in line with the plan, and lets new pods start once they have their rules.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nodeweir_kernel::Error;
use nodeweir_kernel::policy::{self as table, Inheritance, PolicyTable, Settings};
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::policy::{Planner, PolicyChanges, Record, UpdateScope};
use tokio::sync::oneshot;
use tracing::info;

use super::backstop::{PolicyBackstop, Subjects};
use super::forwarder::Lesson;
use super::memory::Memory;
use super::open_connections::{self, OpenConnections};
use super::reports::Reports;
use super::steering::Steering;
use crate::runtime::{Due, Inputs, ManagedTable, Pace, Progress, Reconciler, TableSpec};
use crate::sources::local_pods::Reading;

/// Repaired before all other tables, since without it no pod is isolated.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(2) };

/// A new pod, whose ADD waits until these addresses have their rules.
pub struct Arrival {
    pub addresses: Vec<IpAddr>,
    pub admitted: oneshot::Sender<Result<()>>,
}

pub struct Enforcer {
    pub planner: Planner,
    pub table: ManagedTable<PolicyTable>,
    pub steering: Steering,
    pub reports: Reports,
    pub memory: Memory,
    /// `None` if eBPF cannot load.
    pub backstop: Option<PolicyBackstop>,
    settings: Settings,
    /// How long a learnt address outlasts its TTL.
    grace: Duration,
    open_connections: OpenConnections,
    swept: Instant,
    /// As of the last sync.
    pub inputs: Inputs,
    /// Why the lease store cannot be read. Policy goes on with the leases that it knows.
    lease_fault: Option<String>,
    has_inherited: bool,
    arrivals: Vec<Arrival>,
}

impl Enforcer {
    pub fn new(
        settings: Settings,
        grace: Duration,
        table: ManagedTable<PolicyTable>,
        steering: Steering,
        reports: Reports,
        memory: Memory,
        backstop: Option<PolicyBackstop>,
    ) -> Self {
        let mut planner = Planner::default();
        planner.cluster_dns.caches = settings.dns_caches;
        Self {
            planner,
            table,
            steering,
            reports,
            memory,
            backstop,
            settings,
            grace,
            open_connections: OpenConnections::default(),
            swept: Instant::now(),
            inputs: Inputs::Incomplete,
            lease_fault: None,
            has_inherited: false,
            arrivals: Vec::new(),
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
            self.planner.set_leases(leases);
            self.backstop.iter_mut().for_each(|backstop| backstop.set_local_pods(snapshot));
        }
        self.lease_fault = reading.err();
        Due::NOW
    }

    pub fn expect(&mut self, arrival: Arrival) -> Due {
        self.arrivals.retain(|waiting| !waiting.admitted.is_closed());
        self.arrivals.push(arrival);
        Due::NOW
    }

    /// Commits at once, without a plan, since the pod waits for its answer.
    pub fn learn(&mut self, lesson: Lesson) -> Due {
        if self.planner.learnt.is_short_of_room(lesson.answer.len()) {
            // Without a look, the limit may end an open connection. That is no reason to fail the answer.
            let _ = self.open_connections.look(&mut self.planner.learnt);
        }
        let records = self.planner.learn(lesson.asker, &lesson.answer, Instant::now(), self.grace);
        let outcome = self.write_records(&records);
        let due = Due::soon_if(outcome.is_err());
        let _ = lesson.learnt.send(outcome);
        due
    }

    fn write_records(&mut self, records: &[Record]) -> Result<()> {
        self.reports.count(&self.planner.learnt);
        let mut commit = |family| {
            let table = self.table.get_mut(family).ok_or_else(|| anyhow!("the policy table waits to be loaded"))?;
            table.learn(&self.planner, records).inspect_err(|_| self.table.forget(family)).map_err(Into::into)
        };
        // Go on after a failure, or the other family would never get its records.
        packet_path::families().map(&mut commit).fold(Ok(()), Result::and)
    }

    /// Drops the expired records that no connection uses.
    fn sweep(&mut self) -> Result<()> {
        if self.swept.elapsed() < open_connections::PERIOD {
            return Ok(());
        }
        self.swept = Instant::now();
        let learnt = &mut self.planner.learnt;
        if learnt.expired(self.swept).next().is_none() || !self.open_connections.look(learnt)? {
            return Ok(());
        }
        let unused = learnt.forget_expired(self.swept);
        self.write_records(&unused)
    }

    pub fn why_pods_wait(&self) -> &'static str {
        match self.inputs {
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
            let Inheritance { isolated, judged, records, has_labels } =
                PolicyTable::inheritance(&self.table.nftables, family)?;
            labelled.extend(has_labels.then_some(family));
            self.planner.inherit(isolated);
            self.planner.presume_local(judged.into_iter().filter(|_| self.lease_fault.is_some()));
            records.into_iter().for_each(|(record, expires)| self.planner.learnt.insert(record, expires));
        }
        // The table may have been flushed.
        self.planner.inherit(self.memory.earlier.isolated());
        self.has_inherited = true;
        Ok(labelled)
    }

    fn subjects_in_tables(&self) -> Subjects {
        Family::ALL.into_iter().filter_map(|family| self.table.get(family)).flat_map(PolicyTable::subjects).collect()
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
        // First, so that no pod is under a rule with names before its queries can teach us their addresses.
        let problems = self.steering.sync(&self.planner);
        // Small changes go first, so that a tenant's large ones delay nobody else's pods.
        for (changes, scope) in [(changes, UpdateScope::Small), (PolicyChanges::default(), UpdateScope::All)] {
            if let Some(backstop) = &mut self.backstop {
                backstop.narrow_to(&self.planner.subjects().collect())?;
            }
            for family in packet_path::families() {
                let load = |nftables| {
                    PolicyTable::load(nftables, family, settings, &self.planner)
                        .inspect(|_| info!(%family, elapsed = ?started.elapsed(), "wrote all policies"))
                };
                self.table.write(family, load, |table| table.update(&self.planner, &changes, scope))?;
            }
            let subjects = self.subjects_in_tables();
            self.backstop.iter_mut().try_for_each(|backstop| backstop.set(&subjects))?;
            let has_rules = |&ip: &IpAddr| {
                self.planner.has_planned(ip) && (scope == UpdateScope::All || !self.planner.has_large_policies(ip))
            };
            let admitted = self.arrivals.extract_if(.., |arrival| arrival.addresses.iter().all(has_rules));
            admitted.for_each(|arrival| _ = arrival.admitted.send(Ok(())));
        }
        Ok(problems)
    }
}

impl Reconciler for Enforcer {
    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        self.inputs = inputs;
        if inputs == Inputs::Stale {
            self.arrivals
                .iter()
                .flat_map(|arrival| &arrival.addresses)
                .for_each(|&ip| self.planner.allow_unseen_pod(ip));
        }
        let mut problems = self.write().inspect_err(|error| {
            // The other family's table may have missed these changes.
            Family::ALL.into_iter().for_each(|family| self.table.forget(family));
            self.arrivals.drain(..).for_each(|arrival| _ = arrival.admitted.send(Err(anyhow!("{error}"))));
        })?;
        problems.extend(self.sweep().err().map(|error| format!("{error:#}")));
        let leases = self.lease_fault.iter().map(|it| format!("going on with the leases that it knows: {it}"));
        Ok(Progress::Done(leases.chain(problems).collect()))
    }

    fn pace(&self) -> Pace {
        self.backstop.as_ref().map_or(Pace::Usual, PolicyBackstop::pace)
    }
}

#[test]
fn a_pod_that_the_api_server_does_not_show_waits_while_the_data_is_current() {
    use nodeweir_model::policy::LeaseHolder;
    use nodeweir_model::services::Name;

    let (_lab, runtime) = crate::runtime::Runtime::in_lab();
    let worker = runtime.worker("test").0;
    let dns = crate::options::Options::from_flags("--network-policy").unwrap().flags.dns;
    let table = runtime.table(TABLE, &worker, |it: &mut Enforcer| &mut it.table);
    let steering = runtime.table(super::steering::TABLE, &worker, |it| &mut it.steering.table);
    let steering =
        Steering::new(dns, steering, super::forwarder::Relay::new(&runtime.metrics, drop), Default::default());
    let reports = Reports::new(&runtime, Default::default());
    let memory = Memory::start("/run/lab/state".as_ref(), super::memory::Stored::default(), &runtime).unwrap();
    let mut enforcer = Enforcer::new(Settings::default(), Duration::ZERO, table, steering, reports, memory, None);
    let ip = IpAddr::from([10, 0, 0, 2]);
    let (admitted, mut outcome) = oneshot::channel();
    enforcer.planner.set_leases([(ip, LeaseHolder { pod: Name::new("default", "new"), uid: None })].into());
    enforcer.expect(Arrival { addresses: vec![ip], admitted });
    for (inputs, isolated_directions) in [(Inputs::Current, 2), (Inputs::Stale, 0)] {
        enforcer.sync(inputs).unwrap();
        let in_kernel = PolicyTable::inheritance(&enforcer.table.nftables, Family::V4).unwrap();
        assert_eq!(in_kernel.isolated.len(), isolated_directions);
        assert_eq!(outcome.try_recv().is_ok(), inputs == Inputs::Stale);
    }
}
