//! Writes ResourceSlices and claims' status, so that no attach waits for the API server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;

use super::{Device, Prepared};
use crate::agent::Agent;
use crate::api::Update;
use crate::worker::{Due, Progress, Reconciler, Worker};

/// The most that a slice may hold when a device has a taint.
const SLICE: usize = 64;

#[derive(Clone, PartialEq)]
struct Inventory {
    node_uid: String,
    devices: Vec<Device>,
}

pub struct Publisher {
    agent: Arc<Agent>,
    inventory: Option<Inventory>,
    /// What we sent, and not what came back, which lacks the fields of features that are off.
    published: Option<Inventory>,
    /// The names of our slices in the API server.
    slices: BTreeSet<String>,
    listed: bool,
    claims: Vec<Prepared>,
    reported: HashMap<String, Prepared>,
}

impl Publisher {
    pub fn start(agent: &Arc<Agent>) -> Result<Worker<Self>> {
        let this = Self {
            agent: agent.clone(),
            inventory: None,
            published: None,
            slices: BTreeSet::new(),
            listed: false,
            claims: Vec::new(),
            reported: HashMap::new(),
        };
        let worker = Worker::start(agent, this)?;
        let told = worker.clone();
        agent.api.watch_resource_slices(move |update| {
            told.tell(|this| {
                Due::when(match update {
                    Update::Set(name, Some(())) => this.slices.insert(name.name().into()),
                    Update::Set(name, None) => this.slices.remove(name.name()),
                    Update::Listed => !std::mem::replace(&mut this.listed, true),
                })
            });
        });
        Ok(worker)
    }

    pub fn set_devices(&mut self, node_uid: String, devices: Vec<Device>) {
        self.inventory = Some(Inventory { node_uid, devices });
    }

    pub fn set_claims(&mut self, claims: Vec<Prepared>) -> Due {
        self.claims = claims;
        Due::SOON
    }

    async fn publish(&mut self, inventory: Inventory) -> Result<()> {
        let (api, parts) = (&self.agent.api, inventory.devices.chunks(SLICE));
        let names: Vec<_> =
            (0..parts.len()).map(|number| format!("nodeweir-{number}-{}", self.agent.options.node_name)).collect();
        if self.published.as_ref() != Some(&inventory) || !names.iter().all(|name| self.slices.contains(name)) {
            // It must be higher than any before, and this needs no memory of them.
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
    const NAME: &str = "dra-publisher";

    fn sync(&mut self) -> Result<Progress> {
        // A cluster without the DRA API never lists, and must not keep the agent from being ready.
        let Some(inventory) = self.inventory.clone().filter(|_| self.listed) else { return Ok(Progress::DONE) };
        let agent = self.agent.clone();
        let mut outcomes = vec![agent.runtime.block_on(self.publish(inventory))];
        self.reported.retain(|uid, _| self.claims.iter().any(|claim| claim.uid == *uid));
        for claim in self.claims.iter().filter(|claim| !claim.leasing) {
            if self.reported.get(&claim.uid) != Some(claim) {
                let outcome = agent.runtime.block_on(agent.api.write_claim_status(claim));
                outcomes.push(outcome.map(|()| _ = self.reported.insert(claim.uid.clone(), claim.clone())));
            }
        }
        Ok(Progress::Done(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()))
    }
}
