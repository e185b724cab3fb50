//! Writes ResourceSlices and claims' status, so that no attach waits for the API server.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use tokio::runtime::Handle;

use super::api::{self, Client};
use super::claim::Prepared;
use super::inventory::Device;
use super::state::State;
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;

pub const NAME: &str = "dra-publisher";
/// The most that a slice may hold when a device has a taint.
const SLICE: usize = 64;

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
    claims: Vec<Prepared>,
    reported: HashMap<String, Prepared>,
}

pub fn start(api: Client, runtime: &Runtime, sources: &mut Sources) -> Result<Worker<Publisher>> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(api::own_slices(&api.node_name), &worker, |this: &mut Publisher, name, slice| {
        Due::soon_if(if slice.is_some() {
            this.slices.insert(name.name().into())
        } else {
            this.slices.remove(name.name())
        })
    });
    let (inventory, published, slices, claims, reported) = Default::default();
    pending
        .start(Publisher { api, tasks: Handle::current(), inventory, published, slices, claims, reported })
        .map(|()| worker)
}

impl Publisher {
    pub fn set_devices(&mut self, node_uid: String, devices: Vec<Device>) {
        self.inventory = Some(Inventory { node_uid, devices });
    }

    pub fn set_claims(&mut self, claims: Vec<Prepared>) -> Due {
        self.claims = claims;
        Due::SOON
    }

    async fn publish(&mut self, inventory: Inventory) -> Result<()> {
        let (api, parts) = (&self.api, inventory.devices.chunks(SLICE));
        let names: Vec<_> = (0..parts.len()).map(|number| format!("nodeweir-{number}-{}", api.node_name)).collect();
        if self.published.as_ref() != Some(&inventory) || !names.iter().all(|name| self.slices.contains(name)) {
            // The generation must rise even across a restart. Using the time ensures that without storing a counter.
            let generation = Timestamp::now().as_millisecond();
            for (name, devices) in names.iter().zip(parts) {
                api.write_resource_slice(name, &inventory.node_uid, (generation, names.len()), devices).await?;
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

impl Reconciler for Publisher {
    /// Without the DRA API the first list never completes, which must not keep the agent from being ready.
    const WAITS_FOR_LISTS: bool = false;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
        let Some(inventory) = self.inventory.clone().filter(|_| inputs != Inputs::Incomplete) else {
            return Ok(Progress::DONE);
        };
        let mut outcomes = vec![self.tasks.clone().block_on(self.publish(inventory))];
        self.reported.retain(|uid, _| self.claims.iter().any(|claim| claim.uid == *uid));
        for claim in self.claims.iter().filter(|claim| claim.state != State::Leasing) {
            if self.reported.get(&claim.uid) != Some(claim) {
                let outcome = self.tasks.block_on(self.api.write_claim_status(claim));
                outcomes.push(outcome.map(|()| _ = self.reported.insert(claim.uid.clone(), claim.clone())));
            }
        }
        Ok(Progress::Done(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()))
    }
}
