//! Keeps the policy tables in line with the plan, and lets new pods start once they have their rules.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nodeweir_kernel::Error;
use nodeweir_kernel::policy::{self as table, PolicyTable, Settings};
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::policy::{Planner, PolicyChanges, UpdateScope};
use tokio::sync::oneshot;
use tracing::info;

use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, TableSpec};
use crate::sources::api::{Refusals, RefusedKind};
use crate::sources::local_pods::Reading;

/// Repaired before all other tables, since without it no pod is isolated.
pub const TABLE: TableSpec =
    TableSpec { name: table::TABLE, standby: Some(table::STANDBY), repair_delay: Duration::from_millis(2) };

pub const KIND: RefusedKind = RefusedKind {
    api_version: "networking.k8s.io/v1",
    name: "NetworkPolicy",
    action: "ProgramPolicy",
    effect: "isolates its pods and allows nothing",
    metric: ("nodeweir_policy_refusals", "Times that a limit refused a NetworkPolicy"),
};

/// A new pod, whose ADD waits until these addresses have their rules.
pub struct Arrival {
    pub addresses: Vec<IpAddr>,
    pub admitted: oneshot::Sender<Result<()>>,
}

pub struct Enforcer {
    pub planner: Planner,
    pub table: ManagedTable<PolicyTable>,
    settings: Settings,
    refusals: Refusals,
    /// As of the last sync.
    inputs: Inputs,
    /// Why the lease store cannot be read. Policy goes on with the leases that it knows.
    lease_fault: Option<String>,
    has_inherited: bool,
    arrivals: Vec<Arrival>,
}

impl Enforcer {
    pub fn new(settings: Settings, table: ManagedTable<PolicyTable>, refusals: Refusals) -> Self {
        let (planner, inputs, arrivals) = (Planner::default(), Inputs::Incomplete, Vec::new());
        Self { planner, table, settings, refusals, inputs, lease_fault: None, has_inherited: false, arrivals }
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

    pub fn why_pods_wait(&self) -> &'static str {
        match self.inputs {
            Inputs::Incomplete => "the agent has not heard of the cluster's policies from the API server yet",
            Inputs::Stale => {
                "the agent's data from the API server is stale and lacks the pod, which a NetworkPolicy in its \
                 namespace may select; see `nodeweir status`"
            }
            Inputs::Current => "the API server does not show the pod on this node, so its policies are unknown",
        }
    }

    fn write(&mut self) -> Result<(), Error> {
        let (nftables, settings) = (self.table.nftables.clone(), self.settings);
        if !self.has_inherited {
            let isolated = packet_path::families().map(|family| PolicyTable::isolated(&nftables, family));
            self.planner.inherit(isolated.collect::<Result<Vec<_>, _>>()?.concat(), self.lease_fault.is_some());
            self.has_inherited = true;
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
        self.refusals.report(&changes.refusals, self.planner.refusals());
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
        Ok(())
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
        if let Err(error) = self.write() {
            // The other family's table may have missed these changes.
            Family::ALL.into_iter().for_each(|family| self.table.forget(family));
            self.arrivals.drain(..).for_each(|arrival| _ = arrival.admitted.send(Err(anyhow!("{error}"))));
            return Err(error.into());
        }
        Ok(Progress::Done(
            self.lease_fault.iter().map(|it| format!("going on with the leases that it knows: {it}")).collect(),
        ))
    }
}

#[test]
fn a_pod_that_the_api_server_does_not_show_waits_while_the_data_is_current() {
    use nodeweir_model::policy::LeaseHolder;
    use nodeweir_model::services::Name;

    let (_lab, runtime) = crate::runtime::Runtime::in_lab();
    let table = runtime.table(TABLE, &runtime.worker("test").0, |it: &mut Enforcer| &mut it.table);
    let mut enforcer = Enforcer::new(Settings::default(), table, Refusals::new(KIND, &runtime, Default::default()));
    let (ip, (admitted, mut outcome)) = (IpAddr::from([10, 0, 0, 2]), oneshot::channel());
    enforcer.planner.set_leases([(ip, LeaseHolder { pod: Name::new("default", "new"), uid: None })].into());
    enforcer.expect(Arrival { addresses: vec![ip], admitted });
    for (inputs, isolated_directions) in [(Inputs::Current, 2), (Inputs::Stale, 0)] {
        enforcer.sync(inputs).unwrap();
        assert_eq!(PolicyTable::isolated(&enforcer.table.nftables, Family::V4).unwrap().len(), isolated_directions);
        assert_eq!(outcome.try_recv().is_ok(), inputs == Inputs::Stale);
    }
}
