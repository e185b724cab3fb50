//! A simulated API server, and controllers that plan from any of its earlier states and may stop after any write.

use std::collections::VecDeque;
use std::net::IpAddr;

use nodeweir_model::load_balancer::{Assignment, Cluster, Lease, LeaseWrite, PoolReport, Release, plan};
use nodeweir_model::services::Name;

#[derive(Default)]
pub struct Store {
    pub now: Cluster,
    history: Vec<Cluster>,
}

/// One request. A list of them ends at the first that fails.
pub enum Write {
    Pool(Name, u64, PoolReport),
    Lease(LeaseWrite),
    Status(Assignment),
    Release(Release),
}

pub type Job = VecDeque<Write>;

impl Store {
    /// Call before each change.
    pub fn next_version(&mut self) -> u64 {
        self.history.push(self.now.clone());
        self.history.len() as u64
    }

    /// Each kind's watch lags by its own number of changes.
    pub fn plan(&self, lags: [usize; 3]) -> Vec<Job> {
        let past = |lag: usize| self.history.get(self.history.len().saturating_sub(lag)).unwrap_or(&self.now);
        let [pools, services, leases] = lags.map(past);
        let view = Cluster {
            pools: pools.pools.clone(),
            services: services.services.clone(),
            leases: leases.leases.clone(),
            ..self.now.clone()
        };
        let plan = plan(&view);
        let reports = plan.pools.into_iter().filter(|(name, report)| !report.is_status_of(&view.pools[name]));
        let reports =
            reports.map(|(name, report)| [Write::Pool(name.clone(), view.pools[&name].version, report)].into());
        let assign =
            |it: Assignment| it.leases.clone().into_iter().map(Write::Lease).chain([Write::Status(it)]).collect();
        let releases = plan.releases.into_iter().map(|release| [Write::Release(release)].into());
        reports.chain(plan.assignments.into_iter().map(assign)).chain(releases).collect()
    }

    /// Runs one controller whose watches are current, until it has nothing to write.
    pub fn settle(&mut self) {
        for _ in 0..30 {
            let jobs = self.plan([0; 3]);
            if jobs.is_empty() {
                return;
            }
            for mut job in jobs {
                while self.step(&mut job) {}
            }
        }
        panic!("the controller keeps writing: {:#?}", plan(&self.now));
    }

    /// Says whether the job goes on.
    pub fn step(&mut self, job: &mut Job) -> bool {
        let version = self.next_version();
        let has_succeeded = job.pop_front().and_then(|write| self.write(write, version)).is_some();
        if !has_succeeded {
            job.clear();
        }
        has_succeeded
    }

    fn write(&mut self, write: Write, version: u64) -> Option<()> {
        match write {
            Write::Pool(name, expected, report) => {
                let pool = self.now.pools.get_mut(&name).filter(|pool| pool.version == expected)?;
                pool.version = version;
                pool.accepted = Some(report.accepted);
                pool.condition = Some(report.condition);
                pool.usage = report.usage;
            }
            Write::Lease(LeaseWrite { address, replaces, pool, holders }) => {
                (self.now.leases.get(&address).map(|lease| lease.version) == replaces).then_some(())?;
                self.now.leases.insert(address, Lease { version, pool, holders });
                self.now.leases.retain(|_, lease| !lease.holders.is_empty());
            }
            Write::Status(Assignment { service, version: expected, addresses, condition, .. }) => {
                let service = self.now.services.get_mut(&service).filter(|service| service.version == expected)?;
                service.version = version;
                service.condition = condition;
                service.addresses = addresses.unwrap_or(service.addresses.clone());
            }
            Write::Release(Release { write, unless_present }) => {
                if let Some(holder) = unless_present
                    && let Some(service) = self.now.services.get(&holder.service).filter(|it| it.uid == holder.uid)
                {
                    holder.has_let_go(write.address, service.version, &service.addresses).then_some(())?;
                }
                self.write(Write::Lease(write), version)?;
            }
        }
        Some(())
    }

    pub fn addresses(&self, service: &Name) -> &[IpAddr] {
        &self.now.services[service].addresses
    }
}
