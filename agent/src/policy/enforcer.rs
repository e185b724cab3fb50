//! Keeps the policy tables in line with the plan.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_cni::store::Store;
use nodeweir_kernel::policy::{PolicyTable, TABLE};
use nodeweir_link::{Netlink, sysctl};
use nodeweir_model::policy::{Lease, Planner};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};
use tracing::info;

use super::sources::Source;
use crate::agent::Agent;
use crate::worker::{Due, Progress, Reconciler};

pub struct Enforcer {
    agent: Arc<Agent>,
    netlink: Netlink,
    pub planner: Planner,
    /// Until all are listed, an earlier run's rules stand.
    pub(super) unlisted: Vec<Source>,
    has_leases: bool,
    has_inherited: bool,
    tables: PerFamily<Option<PolicyTable>>,
    /// The addresses of known pods, as of the last sync that succeeded.
    written: HashSet<IpAddr>,
    swept: Instant,
}

impl Enforcer {
    pub(super) fn new(agent: &Arc<Agent>, unlisted: Vec<Source>) -> Result<Self> {
        Ok(Self {
            agent: agent.clone(),
            netlink: Netlink::open()?,
            planner: Planner::default(),
            unlisted,
            has_leases: false,
            has_inherited: false,
            tables: PerFamily::default(),
            written: HashSet::new(),
            swept: Instant::now(),
        })
    }

    pub(super) fn reread_leases(&mut self) -> Due {
        self.has_leases = false;
        Due::SOON
    }

    pub(super) fn distrust(&mut self) -> Due {
        if std::mem::take(&mut self.tables)[Family::V4].is_some() {
            self.agent.repairing(TABLE);
        }
        // Sooner than the other tables, since without this one pods are open.
        Due::after(Duration::from_millis(5))
    }

    pub(super) fn has_rules_for(&self, ip: IpAddr) -> bool {
        self.written.contains(&ip)
    }

    /// Of pods that have a link, and that the runtime has named.
    fn leases(&mut self) -> Result<HashMap<IpAddr, Lease>> {
        let mut leases = HashMap::new();
        for lease in Store::open(&self.agent.options.flags.state_dir, &mut self.netlink)?.leases()? {
            if let (Some(namespace), Some(name)) = (lease.pod.namespace, lease.pod.name)
                && self.netlink.link(&lease.link)?.is_some()
            {
                leases.insert(
                    lease.address,
                    Lease { pod: Name::new(&namespace, &name), uid: lease.pod.uid.map(Into::into) },
                );
            }
        }
        Ok(leases)
    }
}

impl Reconciler for Enforcer {
    const NAME: &str = "network-policy";

    fn sync(&mut self) -> Result<Progress> {
        if !self.unlisted.is_empty() {
            return Ok(Progress::Waiting);
        }
        self.written.clear();
        if self.agent.options.flags.pod_network.enabled && !self.has_leases {
            let leases = self.leases()?;
            self.planner.set_leases(leases);
            self.has_leases = true;
        }
        let (nftables, families) =
            (&self.agent.nftables, Family::ALL.into_iter().filter(|&family| sysctl::has_family(family)));
        if !self.has_inherited {
            let isolated = families
                .clone()
                .map(|family| PolicyTable::isolated(nftables, family))
                .collect::<Result<Vec<_>, _>>()?;
            self.planner.inherit(isolated.concat());
            self.has_inherited = true;
        }

        let (started, changes) = (Instant::now(), self.planner.plan());
        let sweep = self.swept.elapsed() >= self.agent.options.sync_period;
        let dns = &self.agent.options.flags.dns;
        // All are taken first, so that after a failure none is left that missed these changes.
        let mut tables = std::mem::take(&mut self.tables);
        for family in families {
            let mut table = match tables[family].take() {
                Some(mut table) => table.update(&self.planner, &changes).map(|()| table)?,
                None => PolicyTable::load(nftables.clone(), family, dns.is_on().then(|| dns.mark()), &self.planner)
                    .inspect(|_| info!(%family, elapsed = ?started.elapsed(), "wrote all policies"))?,
            };
            if sweep {
                table.sweep()?;
                self.swept = Instant::now();
            }
            self.tables[family] = Some(table);
        }
        self.written.extend(self.planner.local_pods());
        Ok(Progress::DONE)
    }
}
