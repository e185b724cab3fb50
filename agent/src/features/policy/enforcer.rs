//! Keeps the policy tables in line with the plan, and lets new pods start once they have their rules.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nodeweir_kernel::Error;
use nodeweir_kernel::policy::{self as table, Inheritance, PolicyTable, Settings};
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::policy::{Planner, PolicyChanges, UpdateScope};
use tokio::sync::oneshot;
use tracing::info;

use super::forwarder::Lesson;
use super::reports::Reports;
use super::steering::Steering;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, TableSpec};
use crate::sources::local_pods::Reading;

/// Repaired before all other tables, since without it no pod is isolated.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(2) };

/// How often we drop expired addresses from memory, at most.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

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
    settings: Settings,
    /// How long a learnt address outlasts its TTL.
    grace: Duration,
    swept: Instant,
    /// As of the last sync.
    inputs: Inputs,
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
    ) -> Self {
        let (planner, lease_fault, has_inherited, arrivals) = Default::default();
        let (swept, inputs) = (Instant::now(), Inputs::Incomplete);
        Self { planner, table, steering, reports, settings, grace, swept, inputs, lease_fault, has_inherited, arrivals }
    }

    pub fn set_local_pods(&mut self, reading: Reading) -> Due {
        if let Ok(snapshot) = &reading {
            let named = snapshot.live_pods().filter_map(|(_, pod)| Some((&pod.addresses, pod.holder.as_ref()?)));
            self.planner
                .set_leases(named.flat_map(|(all, holder)| all.iter().map(|&ip| (ip, holder.clone()))).collect());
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
        let records = self.planner.learn(lesson.asker, &lesson.answer, Instant::now(), self.grace);
        let mut commit = |family| {
            let table = self.table.get_mut(family).ok_or_else(|| anyhow!("the policy table waits to be loaded"))?;
            table.learn(&self.planner, &records).inspect_err(|_| self.table.forget(family)).map_err(Into::into)
        };
        // Go on after a failure, or the other family would never get its records.
        let outcome = packet_path::families().map(&mut commit).fold(Ok(()), Result::and);
        let due = Due::soon_if(outcome.is_err());
        let _ = lesson.learnt.send(outcome);
        self.reports.count(&self.planner.learnt);
        due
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

    fn inherit(&mut self) -> Result<(), Error> {
        for family in packet_path::families() {
            let Inheritance { isolated, judged, records } = PolicyTable::inheritance(&self.table.nftables, family)?;
            self.planner.inherit(isolated);
            self.planner.presume_local(judged.into_iter().filter(|_| self.lease_fault.is_some()));
            records.into_iter().for_each(|(record, expires)| self.planner.learnt.insert(record, expires));
        }
        self.has_inherited = true;
        Ok(())
    }

    /// Returns the problems that have not stopped it.
    fn write(&mut self) -> Result<Vec<String>, Error> {
        let (nftables, settings) = (self.table.nftables.clone(), self.settings);
        if !self.has_inherited {
            self.inherit()?;
        }
        // The rules may be gone. A table that only denies isolated pods' traffic is much quicker to write, so do that
        // first.
        for family in packet_path::families() {
            if self.table.is_damaged(family)
                && let Some(closed) = PolicyTable::deny_all_if_flushed(&nftables, family, settings, &self.planner)?
            {
                self.table.write(family, |_| Ok(closed), |_| Ok(()))?;
            }
        }

        let (started, changes) = (Instant::now(), self.planner.plan());
        self.reports.update(&self.planner, &changes.refusals);
        // First, so that no pod is under a rule with names before its queries can teach us their addresses.
        let problems = self.steering.sync(&self.planner);
        // Small changes go first, so that a tenant's large ones delay nobody else's pods.
        for (changes, scope) in [(changes, UpdateScope::Small), (PolicyChanges::default(), UpdateScope::All)] {
            for family in packet_path::families() {
                let load = |nftables| {
                    PolicyTable::load(nftables, family, settings, &self.planner)
                        .inspect(|_| info!(%family, elapsed = ?started.elapsed(), "wrote all policies"))
                };
                self.table.write(family, load, |table| table.update(&self.planner, &changes, scope))?;
            }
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
        if self.swept.elapsed() > SWEEP_PERIOD {
            self.swept = Instant::now();
            self.planner.learnt.forget_expired(self.swept);
        }
        let problems = self.write().inspect_err(|error| {
            // The other family's table may have missed these changes.
            Family::ALL.into_iter().for_each(|family| self.table.forget(family));
            self.arrivals.drain(..).for_each(|arrival| _ = arrival.admitted.send(Err(anyhow!("{error}"))));
        })?;
        let leases = self.lease_fault.iter().map(|it| format!("going on with the leases that it knows: {it}"));
        Ok(Progress::Done(leases.chain(problems).collect()))
    }
}

#[test]
fn a_pod_that_the_api_server_does_not_show_waits_while_the_data_is_current() {
    use nodeweir_model::policy::LeaseHolder;
    use nodeweir_model::services::Name;

    let (_lab, runtime) = crate::runtime::Runtime::in_lab();
    let (worker, dns) =
        (runtime.worker("test").0, crate::options::Options::from_flags("--network-policy").unwrap().flags.dns);
    let table = runtime.table(TABLE, &worker, |it: &mut Enforcer| &mut it.table);
    let steering = runtime.table(super::steering::TABLE, &worker, |it| &mut it.steering.table);
    let steering =
        Steering::new(dns, steering, super::forwarder::Relay::new(&runtime.metrics, drop), Default::default());
    let reports = Reports::new(&runtime, Default::default());
    let mut enforcer = Enforcer::new(Settings::default(), Duration::ZERO, table, steering, reports);
    let (ip, (admitted, mut outcome)) = (IpAddr::from([10, 0, 0, 2]), oneshot::channel());
    enforcer.planner.set_leases([(ip, LeaseHolder { pod: Name::new("default", "new"), uid: None })].into());
    enforcer.expect(Arrival { addresses: vec![ip], admitted });
    for (inputs, isolated_directions) in [(Inputs::Current, 2), (Inputs::Stale, 0)] {
        enforcer.sync(inputs).unwrap();
        let in_kernel = PolicyTable::inheritance(&enforcer.table.nftables, Family::V4).unwrap();
        assert_eq!(in_kernel.isolated.len(), isolated_directions);
        assert_eq!(outcome.try_recv().is_ok(), inputs == Inputs::Stale);
    }
}
