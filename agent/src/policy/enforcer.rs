//! Keeps the policy tables in line with the plan.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::Error;
use nodeweir_kernel::policy::{PolicyTable, Settings, TABLE};
use nodeweir_link::sysctl;
use nodeweir_model::PerFamily;
use nodeweir_model::policy::{Changes, Lease, Planner, Reach};
use tokio::sync::oneshot;
use tracing::{error, info};

use super::sources::Source;
use crate::agent::Agent;
use crate::api::Kind;
use crate::worker::{Due, Progress, Reconciler};

/// A new pod, whose ADD waits until these addresses have their rules.
pub struct Arrival {
    pub addresses: Vec<IpAddr>,
    pub admitted: oneshot::Sender<Result<(), String>>,
}

pub struct Enforcer {
    agent: Arc<Agent>,
    settings: Settings,
    pub planner: Planner,
    /// Until all are listed, an earlier run's rules stand.
    pub(super) unlisted: Vec<Source>,
    /// How the last attempt to read the leases went, once there was one.
    leases: Option<Result<(), String>>,
    has_inherited: bool,
    tables: PerFamily<Option<PolicyTable>>,
    /// Another program has changed a table, so pods may be open.
    disturbed: bool,
    arrivals: Vec<Arrival>,
}

impl Enforcer {
    pub(super) fn new(agent: &Arc<Agent>, unlisted: Vec<Source>) -> Self {
        let flags = &agent.options.flags;
        Self {
            agent: agent.clone(),
            settings: Settings {
                dns_mark: flags.dns.is_on().then(|| flags.dns.mark()),
                checks_sources: !flags.pod_network.enabled,
            },
            planner: Planner::default(),
            unlisted,
            leases: (!flags.pod_network.enabled).then_some(Ok(())),
            has_inherited: false,
            tables: PerFamily::default(),
            disturbed: false,
            arrivals: Vec::new(),
        }
    }

    /// After a fault, policy goes on with the leases that it knows.
    pub(super) fn set_leases(&mut self, leases: Result<HashMap<IpAddr, Lease>, String>) -> Due {
        self.leases = Some(leases.map(|leases| self.planner.set_leases(leases)));
        Due::NOW
    }

    pub(super) fn expect(&mut self, arrival: Arrival) -> Due {
        self.arrivals.retain(|waiting| !waiting.admitted.is_closed());
        self.arrivals.push(arrival);
        Due::NOW
    }

    pub(super) fn distrust(&mut self) -> Due {
        self.tables = PerFamily::default();
        if self.has_inherited && !std::mem::replace(&mut self.disturbed, true) {
            self.agent.repairing(TABLE);
        }
        // Sooner than the other tables, since without this one pods are open.
        Due::after(Duration::from_millis(2))
    }

    fn write(&mut self) -> Result<(), Error> {
        let nftables = &self.agent.nftables;
        if !self.has_inherited {
            let isolated = sysctl::families().map(|family| PolicyTable::isolated(nftables, family));
            let leases_unknown = self.leases.as_ref().is_some_and(Result::is_err);
            self.planner.inherit(isolated.collect::<Result<Vec<_>, _>>()?.concat(), leases_unknown);
            self.has_inherited = true;
        }
        if self.disturbed {
            for family in sysctl::families() {
                self.tables[family] = PolicyTable::close_if_open(nftables, family, self.settings, &self.planner)?;
            }
            self.disturbed = false;
        }

        let (started, changes) = (Instant::now(), self.planner.plan());
        for refusal in &changes.refusals {
            error!(policy = %refusal.object, "{}; the policy isolates its pods and allows nothing", refusal.cause);
            self.agent.metrics.policy_refusals.inc();
            self.agent.api.report_refusal(Kind::NetworkPolicy, refusal);
        }
        self.agent.health.set_refused(Kind::NetworkPolicy.name(), self.planner.refusals());
        for family in sysctl::families() {
            self.tables[family] = Some(match self.tables[family].take() {
                Some(mut table) => table.update(&self.planner, &changes, Reach::Small).map(|()| table)?,
                None => PolicyTable::load(nftables.clone(), family, self.settings, &self.planner)
                    .inspect(|_| info!(%family, elapsed = ?started.elapsed(), "wrote all policies"))?,
            });
        }
        self.admit_arrivals(Reach::Small);
        for family in sysctl::families() {
            if let Some(table) = &mut self.tables[family] {
                table.update(&self.planner, &Changes::default(), Reach::All)?;
            }
        }
        self.admit_arrivals(Reach::All);
        Ok(())
    }

    fn admit_arrivals(&mut self, written: Reach) {
        let has_rules = |&ip: &IpAddr| {
            let is_known = self.planner.is_local(ip) && self.planner.owner(ip).is_some();
            is_known && (written == Reach::All || !self.planner.has_large_policies(ip))
        };
        let admitted = self.arrivals.extract_if(.., |arrival| arrival.addresses.iter().all(has_rules));
        admitted.for_each(|arrival| _ = arrival.admitted.send(Ok(())));
    }
}

impl Reconciler for Enforcer {
    const NAME: &str = "network-policy";

    fn sync(&mut self) -> Result<Progress> {
        let Some(leases) = self.leases.clone().filter(|_| self.unlisted.is_empty()) else {
            return Ok(Progress::Waiting);
        };
        if let Err(error) = self.write() {
            // None may be left that missed these changes.
            self.tables = PerFamily::default();
            self.arrivals.drain(..).for_each(|arrival| _ = arrival.admitted.send(Err(error.to_string())));
            return Err(error.into());
        }
        let fault = leases.err().map(|fault| format!("going on with the leases that it knows: {fault}"));
        Ok(Progress::Done(Vec::from_iter(fault)))
    }
}
