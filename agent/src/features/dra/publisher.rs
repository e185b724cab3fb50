//! Writes ResourceSlices and claims' status, so that no attach waits for the API server.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::dra::{Attachment, ClaimCondition, ClaimState, Device};
use tokio::runtime::Handle;

use super::api::{self, Client, SlicePool};
use super::snapshot::{Observed, Snapshot};
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;

pub const NAME: &str = "dra-publisher";
/// The most that a slice may hold when a device has a taint.
const DEVICES_PER_SLICE: usize = 64;

#[derive(Clone, PartialEq)]
struct Inventory {
    node_uid: String,
    devices: Vec<Device>,
}

pub struct Publisher {
    api: Client,
    tasks: Handle,
    inventory: Option<Inventory>,
    /// The inventory as we sent it. The API server's copy lacks the fields whose feature gates are off.
    published: Option<Inventory>,
    /// The names of our slices in the API server.
    slices: BTreeSet<String>,
    claims: Vec<Observed>,
    reported: HashMap<String, Observed>,
}

pub fn start(api: Client, runtime: &Runtime, sources: &Sources) -> Result<Worker<Publisher>> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(api::own_slices(&api.node_name), &worker, |this: &mut Publisher, name, slice| {
        let has_changed = match slice {
            Some(()) => this.slices.insert(name.name().into()),
            None => this.slices.remove(name.name()),
        };
        Due::soon_if(has_changed)
    });
    pending.start(Publisher {
        api,
        tasks: Handle::current(),
        inventory: None,
        published: None,
        slices: BTreeSet::new(),
        claims: Vec::new(),
        reported: HashMap::new(),
    })?;
    Ok(worker)
}

impl Publisher {
    pub fn set(&mut self, Snapshot { node_uid, devices, claims }: Snapshot) -> Due {
        self.inventory = node_uid.map(|node_uid| Inventory { node_uid, devices });
        self.claims = claims;
        Due::SOON
    }

    async fn report(&mut self) -> Vec<Result<()>> {
        let is_gone = |uid: &String, _: &mut _| self.claims.iter().all(|claim| claim.uid != *uid);
        for (_, last) in
            self.reported.extract_if(is_gone).filter(|(_, it)| it.conditions.iter().any(ClaimCondition::is_ready))
        {
            // One attempt only, since the claim may be another node's by now.
            let _ = self.api.write_claim_status(&last, &vec![ClaimCondition::Released; last.conditions.len()]).await;
        }
        let mut outcomes = Vec::new();
        for claim in self.claims.iter().filter(|claim| claim.state != ClaimState::Leasing) {
            if self.reported.get(&claim.uid).is_none_or(|last| !has_same_status(last, claim)) {
                let outcome = self.api.write_claim_status(claim, &claim.conditions).await;
                if outcome.is_ok() {
                    self.reported.insert(claim.uid.clone(), claim.clone());
                }
                outcomes.push(outcome);
            }
        }
        outcomes
    }

    async fn publish(&mut self, inventory: Inventory) -> Result<()> {
        let api = &self.api;
        let parts = inventory.devices.chunks(DEVICES_PER_SLICE);
        let names: Vec<_> = (0..parts.len()).map(|number| format!("nodeweir-{number}-{}", api.node_name)).collect();
        if self.published.as_ref() != Some(&inventory) || !names.iter().all(|name| self.slices.contains(name)) {
            // The generation must rise even across a restart. Using the time ensures that without storing a counter.
            let pool = SlicePool { generation: Timestamp::now().as_millisecond(), slice_count: names.len() };
            for (name, devices) in names.iter().zip(parts) {
                api.write_resource_slice(name, &inventory.node_uid, pool, devices).await?;
                self.slices.insert(name.clone());
            }
            self.published = Some(inventory);
        }
        for stale in self.slices.clone().into_iter().filter(|name| !names.contains(name)) {
            api.delete_resource_slice(&stale).await?;
            self.slices.remove(&stale);
        }
        Ok(())
    }
}

/// Compares only what a claim's status shows, so that a renewed DHCP lease causes no write.
fn has_same_status(one: &Observed, other: &Observed) -> bool {
    let addresses = |claim: &Observed| claim.attachments.iter().map(Attachment::all_addresses).collect::<Vec<_>>();
    one.pod_uid == other.pod_uid && one.conditions == other.conditions && addresses(one) == addresses(other)
}

impl Reconciler for Publisher {
    /// Without the DRA API the first list never completes, which must not keep the agent from being ready.
    const WAITS_FOR_LISTS: bool = false;
    const CALLS_API_SERVER: bool = true;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        let Some(inventory) = self.inventory.clone().filter(|_| inputs != Inputs::Incomplete) else {
            return Ok(Progress::DONE);
        };
        let tasks = self.tasks.clone();
        let mut outcomes = vec![tasks.block_on(self.publish(inventory))];
        outcomes.extend(tasks.block_on(self.report()));
        Ok(Progress::of(outcomes))
    }
}
