//! Keeps the table of each claimed NIC in line with the plan.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nodeweir_kernel::policy::NicTables;
use nodeweir_link::Namespace;
use nodeweir_model::directory::LeaseHolder;
use nodeweir_model::dra::{Attachment, ClaimState, Prepared};
use nodeweir_model::policy::{ClassName, Direction, LocalNic, NicId, NicPlanner, PolicyChanges};
use nodeweir_model::services::Name;
use tokio::sync::oneshot;
use tracing::warn;

use super::api;
use super::peers::{Listing, Peers};
use crate::features::dra::attach::in_pod;
use crate::runtime::health::{Health, SourceState};
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler};
use crate::sources::api::Refusals;
use crate::sources::pods::Pods;

/// How often we look whether a pod has removed its table.
const CHECK_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    IfPossible,
    Never,
}

/// A new pod, whose NICs wait until they have their rules.
pub struct WaitingPod {
    pub uid: String,
    pub planned: oneshot::Sender<()>,
}

pub struct ProtectedNic {
    pub tables: NicTables,
    /// As [`NicTables::unlogged`] has last said.
    pub unlogged: u64,
}

pub struct Enforcer {
    pub planner: NicPlanner,
    pub peers: Peers,
    pub claims: Vec<Prepared>,
    /// The NICs in pods that we have looked at. They have no tables in a cluster without the kind.
    pub nics: BTreeMap<NicId, Option<ProtectedNic>>,
    pub has_tables: Arc<AtomicBool>,
    pods: Pods,
    health: Health,
    refusals: Refusals,
    state_dir: PathBuf,
    locking: Locking,
    waiting_pods: Vec<WaitingPod>,
    /// As of the last sync.
    inputs: Inputs,
    has_planned: bool,
    checked: Instant,
}

impl Enforcer {
    pub fn new(
        pods: Pods,
        health: Health,
        peers: Peers,
        refusals: Refusals,
        state_dir: PathBuf,
        locking: Locking,
    ) -> Self {
        Self {
            planner: NicPlanner::default(),
            peers,
            claims: Vec::new(),
            nics: BTreeMap::new(),
            has_tables: Arc::default(),
            pods,
            health,
            refusals,
            state_dir,
            locking,
            waiting_pods: Vec::new(),
            inputs: Inputs::Incomplete,
            has_planned: false,
            checked: Instant::now(),
        }
    }

    pub fn has_nics(&self) -> bool {
        self.claims.iter().any(|claim| !claim.attachments.is_empty())
    }

    pub fn set_claims(&mut self, claims: Vec<Prepared>) -> Due {
        if self.claims == claims {
            return Due::Never;
        }
        self.claims = claims;
        self.planner.set_local_nics(self.claims.iter().flat_map(local_nics).collect());
        // At once, since the NIC may be on its way into another sandbox.
        let in_pods = self.claims.iter().filter(|it| it.state.sandbox().is_some()).flat_map(|it| &it.attachments);
        for (_, nic) in self.nics.extract_if(.., |id, _| in_pods.clone().all(|it| it.id != *id)) {
            if let Some(Err(error)) = nic.map(|nic| nic.tables.remove()) {
                warn!("{error}");
            }
        }
        self.has_tables.store(self.nics.values().any(Option::is_some), Relaxed);
        Due::NOW
    }

    pub fn hold(&mut self, waiting_pod: WaitingPod) -> Due {
        self.waiting_pods.retain(|waiting| !waiting.planned.is_closed());
        self.waiting_pods.push(waiting_pod);
        Due::NOW
    }

    pub fn why_pods_wait(&self) -> &'static str {
        if self.inputs == Inputs::Incomplete {
            "the agent has not heard of the cluster's MultiNetworkPolicies from the API server yet"
        } else if !self.peers.is_complete() {
            "the API server has not listed the pods that this node's MultiNetworkPolicies match yet"
        } else {
            "the API server does not show the pod on this node, so its MultiNetworkPolicies are unknown"
        }
    }

    /// Writes the NIC's part of the last plan.
    pub fn protect(&mut self, id: &NicId, pod: Namespace, link: u32) -> Result<()> {
        ensure!(self.planner.has_planned(id), self.why_pods_wait());
        let nic = self.needs_tables(id).then(|| self.open(pod, link)).transpose()?;
        self.keep(id, nic);
        self.write(id, &BTreeMap::new())
    }

    /// Even an empty table turns on conntrack, from which a first policy learns who has opened each flow. A cluster
    /// that cannot have policies is spared that cost.
    fn needs_tables(&self, id: &NicId) -> bool {
        let is_served = self.health.sources().get(api::SOURCE).is_some_and(|it| it.state != SourceState::Absent);
        is_served || Direction::ALL.into_iter().any(|direction| self.planner.isolates(id, direction))
    }

    fn open(&self, pod: Namespace, link: u32) -> Result<ProtectedNic> {
        let tables = NicTables::open(pod, link)?;
        if self.locking == Locking::IfPossible {
            tables.lock();
        }
        Ok(ProtectedNic { tables, unlogged: 0 })
    }

    /// A NIC keeps its tables until it leaves the pod, so that conntrack goes on following its connections.
    fn keep(&mut self, id: &NicId, nic: Option<ProtectedNic>) {
        self.has_tables.fetch_or(nic.is_some(), Relaxed);
        self.nics.insert(id.clone(), nic);
    }

    /// Opens the tables of a NIC in a running pod, if an earlier agent has left some or a policy needs them now.
    fn look_at(&mut self, claim: &Prepared, attachment: &Attachment) -> Result<()> {
        let id = &attachment.id;
        let is_needed = self.needs_tables(id);
        if self.nics.get(id).is_some_and(|nic| nic.is_some() || !is_needed) {
            return Ok(());
        }
        // The claim's status reports a device that is gone.
        let Some((pod, link)) = in_pod::find(&self.state_dir, claim, attachment) else { return Ok(()) };
        let nic = self.open(pod.namespace, link.index)?;
        let exists = nic.tables.exist()?;
        if !self.has_planned {
            nic.tables.isolated()?.into_iter().for_each(|direction| self.planner.inherit(id, direction));
        }
        self.keep(id, (exists || is_needed).then_some(nic));
        Ok(())
    }

    fn look_at_all(&mut self) -> Vec<Result<()>> {
        let mut outcomes = Vec::new();
        for claim in self.claims.clone().iter().filter(|claim| claim.state.is_attached()) {
            for attachment in &claim.attachments {
                outcomes.push(self.look_at(claim, attachment).with_context(|| format!("claim {claim}")));
            }
        }
        outcomes
    }

    fn write(&mut self, id: &NicId, changes: &BTreeMap<ClassName, PolicyChanges>) -> Result<()> {
        let Some(Some(ProtectedNic { tables, .. })) = self.nics.get_mut(id) else { return Ok(()) };
        let Some((planner, nic, subject)) = self.planner.find(id) else { return Ok(()) };
        let outcome = tables.write(planner, subject, changes.get(&nic.class).unwrap_or(&PolicyChanges::default()));
        outcome.with_context(|| format!("cannot enforce the MultiNetworkPolicies of pod {}", nic.holder.pod))
    }

    fn plan_and_write(&mut self) -> Vec<Result<()>> {
        let mut outcomes = if self.has_planned { Vec::new() } else { self.look_at_all() };
        let changes = self.planner.plan();
        self.has_planned = true;
        let new_refusals: Vec<_> = changes.values().flat_map(|it| it.refusals.iter().cloned()).collect();
        self.refusals.report(&new_refusals, self.planner.refusals().into_iter());
        outcomes.extend(self.look_at_all());
        for id in Vec::from_iter(self.nics.keys().cloned()) {
            outcomes.push(self.write(&id, &changes));
        }
        outcomes
    }

    fn admit_waiting_pods(&mut self) {
        let is_planned = |pod: &mut WaitingPod| {
            let of_pod = self.claims.iter().filter(|claim| claim.pod_uid == pod.uid);
            of_pod.flat_map(|claim| &claim.attachments).all(|it| self.planner.has_planned(&it.id))
        };
        self.waiting_pods.extract_if(.., is_planned).for_each(|pod| _ = pod.planned.send(()));
    }
}

/// A record from the first release has no class until the driver has seen its claim.
fn local_nics(claim: &Prepared) -> impl Iterator<Item = LocalNic> {
    claim.attachments.iter().filter_map(|attachment| {
        let pod = Name::new(&claim.namespace, &claim.pod_name);
        let holder = LeaseHolder { pod, uid: Some(claim.pod_uid.as_str().into()) };
        let class = attachment.class.as_deref()?.into();
        // An address that is not leased yet may be another pod's.
        let addresses = if claim.state == ClaimState::Leasing { Vec::new() } else { attachment.ips() };
        Some(LocalNic { id: attachment.id.clone(), holder, class, addresses })
    })
}

impl Reconciler for Enforcer {
    /// A node without NICs lists no claims, which must not keep the agent from being ready.
    const WAITS_FOR_LISTS: bool = false;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        self.inputs = inputs;
        if self.checked.elapsed() >= CHECK_PERIOD {
            self.checked = Instant::now();
            self.nics.values_mut().flatten().for_each(|nic| nic.tables.check());
        }
        // An earlier agent's rules stay until ours can be complete.
        let incomplete = if self.has_nics() { Progress::Waiting } else { Progress::DONE };
        if inputs == Inputs::Incomplete {
            return Ok(incomplete);
        }
        self.planner.read_pods(|name| self.pods.get(name));
        let listing = self.peers.watch(&self.planner.needs());
        if listing == Listing::Awaited || listing == Listing::Overdue && !self.has_planned {
            return Ok(incomplete);
        }
        let outcomes = self.plan_and_write();
        self.admit_waiting_pods();
        Ok(Progress::of(outcomes))
    }

    fn pace(&self) -> Pace {
        let check = self.has_tables.load(Relaxed).then(|| self.checked + CHECK_PERIOD);
        check.into_iter().chain(self.peers.next_deadline()).min().map_or(Pace::Usual, Pace::NoLaterThan)
    }
}
