//! Keeps the IPAddress objects in step with the claims, whichever nodes come and go.
//!
//! An IPAddress is cluster-scoped, so a namespaced claim cannot own it, and Kubernetes does not collect it. Every agent
//! that has a NIC to offer therefore watches both kinds, and ends the leases of claims that are gone.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nodeweir_model::dra::ClaimState;
use nodeweir_model::services::Name;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::api::{self, Client, Holder, Standing};
use super::snapshot::Observed;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::{Events, Need};

pub const NAME: &str = "dra-leases";
/// The node that has prepared a claim ends its leases at once. The others wait for a random part of this, so that few
/// of them send the same request.
const ORPHAN_DELAY: Duration = Duration::from_secs(10);

pub struct LeaseKeeper {
    api: Client,
    events: Events,
    tasks: Handle,
    leases: HashMap<IpAddr, Holder>,
    claim_uids: HashMap<Name, String>,
    prepared: Vec<Observed>,
    /// The UIDs of claims that are or were prepared here.
    prepared_here: HashSet<String>,
    /// When we end the leases of each claim that is gone.
    orphans: HashMap<Holder, Instant>,
    /// What we have told the pods of their addresses that other claims have leased.
    conflicts: HashSet<String>,
}

pub fn start(
    api: Client,
    need: watch::Receiver<Need>,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<LeaseKeeper>> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(api::leases().once_needed(need.clone()), &worker, |this: &mut LeaseKeeper, name, holder| {
        let Ok(ip) = name.name().parse() else { return Due::Never };
        match holder {
            Some(holder) => this.leases.insert(ip, holder),
            None => this.leases.remove(&ip),
        };
        Due::SOON
    });
    sources.follow(api::reservations().once_needed(need), &worker, |this: &mut LeaseKeeper, name, reservation| {
        let uid = reservation.map(|it| it.claim_uid);
        let has_ended = this.claim_uids.remove(&name).is_some_and(|old| Some(old) != uid);
        if let Some(uid) = uid {
            this.claim_uids.insert(name, uid);
        }
        Due::soon_if(has_ended)
    });
    pending.start(LeaseKeeper {
        api,
        events: sources.api.events.clone(),
        conflicts: HashSet::new(),
        tasks: Handle::current(),
        leases: HashMap::new(),
        claim_uids: HashMap::new(),
        prepared: Vec::new(),
        prepared_here: HashSet::new(),
        orphans: HashMap::new(),
    })?;
    Ok(worker)
}

impl LeaseKeeper {
    pub fn set_claims(&mut self, claims: Vec<Observed>) -> Due {
        self.prepared_here.extend(claims.iter().map(|claim| claim.uid.clone()));
        let has_changed = self.prepared != claims;
        self.prepared = claims;
        Due::soon_if(has_changed)
    }

    fn exists(&self, name: &Name, uid: &str) -> bool {
        self.claim_uids.get(name).is_some_and(|it| it == uid)
    }

    fn find_orphans(&mut self) {
        let is_in_use = |uid: &String| self.prepared.iter().any(|claim| claim.uid == *uid);
        let orphans = self.leases.values().filter(|it| !self.exists(&it.name, &it.uid) && !is_in_use(&it.uid));
        let time = |holder: &Holder| {
            let share = if self.prepared_here.contains(&holder.uid) { 0.0 } else { fastrand::f64().sqrt() };
            self.orphans.get(holder).copied().unwrap_or_else(|| Instant::now() + ORPHAN_DELAY.mul_f64(share))
        };
        self.orphans = orphans.map(|holder| (holder.clone(), time(holder))).collect();
        let leased: HashSet<_> = self.leases.values().map(|holder| &holder.uid).collect();
        self.prepared_here.retain(|uid| leased.contains(uid) || is_in_use(uid));
    }

    async fn end_orphans(&mut self) -> Vec<Result<()>> {
        let mut outcomes = Vec::new();
        for (Holder { name, uid }, time) in self.orphans.iter_mut().filter(|(_, time)| **time <= Instant::now()) {
            *time = Instant::now() + ORPHAN_DELAY;
            // The watch of claims may be behind that of leases.
            outcomes.push(match self.api.standing(name, uid).await {
                Ok(Standing::Gone) => self.api.end_leases(uid).await,
                outcome => outcome.map(drop),
            });
        }
        outcomes
    }

    /// Leases again each address in use that has no IPAddress object, as after someone has deleted it.
    async fn lease_unleased_addresses(&self) -> Vec<Result<()>> {
        let mut outcomes = Vec::new();
        let is_live = |it: &&Observed| {
            it.state != ClaimState::Leasing && self.exists(&Name::new(&it.namespace, &it.name), &it.uid)
        };
        for claim in self.prepared.iter().filter(is_live) {
            for attachment in &claim.attachments {
                for ip in attachment.addresses.iter().map(|it| it.addr()).filter(|ip| !self.leases.contains_key(ip)) {
                    outcomes.push(self.api.try_lease(ip, claim, attachment).await.map(drop));
                }
            }
        }
        outcomes
    }

    /// Once a lease is lost, another claim can take it. We cannot tell which of the two should give way.
    fn report_conflicts(&mut self) -> Vec<Result<()>> {
        let told = std::mem::take(&mut self.conflicts);
        for claim in self.prepared.iter().filter(|claim| claim.state != ClaimState::Leasing) {
            for ip in claim.attachments.iter().flat_map(|it| &it.addresses).map(|it| it.addr()) {
                let Some(Holder { name, .. }) = self.leases.get(&ip).filter(|it| it.uid != claim.uid) else { continue };
                let problem =
                    format!("claim {} uses {ip}, but claim {name} has its lease; delete one of them", **claim);
                if !told.contains(&problem) {
                    let pod = Name::new(&claim.namespace, &claim.pod_name);
                    self.events.warn_pod(&pod, &claim.pod_uid, "AddressConflict", "LeaseAddress", problem.clone());
                }
                self.conflicts.insert(problem);
            }
        }
        self.conflicts.iter().map(|problem| Err(anyhow!("{problem}"))).collect()
    }
}

impl Reconciler for LeaseKeeper {
    /// A cluster may lack either kind, which must not keep the agent from being ready.
    const WAITS_FOR_LISTS: bool = false;
    const CALLS_API_SERVER: bool = true;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        if inputs != Inputs::Current {
            self.orphans.clear();
            return Ok(Progress::DONE);
        }
        self.find_orphans();
        let tasks = self.tasks.clone();
        let outcomes = [
            tasks.block_on(self.end_orphans()),
            tasks.block_on(self.lease_unleased_addresses()),
            self.report_conflicts(),
        ];
        Ok(Progress::of(outcomes.into_iter().flatten()))
    }

    fn pace(&self) -> Pace {
        let next = self.orphans.values().min().map(|time| time.saturating_duration_since(Instant::now()));
        next.map_or(Pace::Usual, |delay| Pace::AgainIn(delay.max(Duration::from_millis(50))))
    }
}
