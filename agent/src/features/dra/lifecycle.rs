//! The steps of a claim's life that need both the API server and the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use tokio::sync::{Mutex, watch};

use super::api::{Allocation, Client};
use super::claim::{Prepared, Sandbox};
use super::driver::{Driver, Snapshot};
use super::parameters::Parameters;
use super::state::State;
use crate::runtime::{Backoff, Due, Worker};

pub struct Lifecycle {
    api: Client,
    pub driver: Worker<Driver>,
    pub snapshot: watch::Receiver<Snapshot>,
    pub nri_connected: AtomicBool,
    /// Serialises prepare and unprepare calls, including their requests to the API server.
    turn: Mutex<()>,
}

impl Lifecycle {
    pub fn new(api: Client, driver: Worker<Driver>, snapshot: watch::Receiver<Snapshot>) -> Arc<Self> {
        Arc::new(Self { api, driver, snapshot, nri_connected: false.into(), turn: Mutex::new(()) })
    }

    pub fn all(&self) -> Vec<Prepared> {
        self.snapshot.borrow().claims.clone()
    }

    pub async fn prepare(&self, namespace: &str, name: &str, uid: &str) -> Result<Prepared> {
        let _turn = self.turn.lock().await;
        ensure!(
            self.nri_connected.load(Ordering::Relaxed),
            "the container runtime is not connected through NRI, so the pod would start without its NIC; \
             in containerd 1.7, set disable = false under [plugins.\"io.containerd.nri.v1.nri\"]"
        );
        let own = uid.to_owned();
        if let Some(done) = self
            .driver
            .ask(move |driver| driver.store.get(&own).filter(|claim| claim.state != State::Leasing).cloned())
            .await
        {
            return Ok(done);
        }
        let claim = self.api.claim(namespace, name).await?.filter(|claim| claim.uid == uid);
        let claim = claim.context("the claim is gone")?;
        let merge =
            |it: &Allocation| Parameters::merge(it.of_class.iter(), it.of_claim.iter()).map_err(anyhow::Error::msg);
        let parameters: Vec<_> = claim.allocations.iter().map(merge).collect::<Result<_>>()?;

        let planned = parameters.clone();
        let mut prepared = self.driver.ask(move |driver| driver.reserve(&claim, &planned)).await?;
        if prepared.state == State::Leasing {
            let node_uid =
                self.driver.ask(|driver| driver.node.as_ref().map(|node| node.uid.clone())).await.unwrap_or_default();
            let claim = prepared.clone();
            for (attachment, parameters) in prepared.attachments.iter_mut().zip(parameters) {
                for pool in parameters.ranges {
                    let address = self.api.lease(pool, &claim, &attachment.id, &node_uid).await?;
                    attachment.addresses.push(IpNet::new_assert(address, pool.range().prefix_len()));
                }
            }
            prepared.state = State::Prepared;
            let leased = prepared.clone();
            self.driver.ask(|driver| driver.save(leased)).await?;
        }
        Ok(prepared)
    }

    pub async fn unprepare(&self, uid: &str) -> Result<()> {
        let _turn = self.turn.lock().await;
        let [first, second] = [uid.to_owned(), uid.to_owned()];
        if self.driver.ask(move |driver| driver.release(&first)).await?.is_some_and(|claim| claim.has_leases) {
            self.api.end_leases(uid).await?;
        }
        self.driver.ask(move |driver| driver.forget(&second)).await
    }

    /// Hands over prepared claims that are now reserved for this sandbox's pod, since the kubelet does not prepare a
    /// claim again for a later pod. Returns `false` if a claim that the pod might use could not be read.
    pub async fn check_new_sandbox(&self, sandbox: &Sandbox) -> Result<bool> {
        let Sandbox { namespace, pod_uid, .. } = sandbox;
        let candidates = self.all().into_iter().filter(|it| it.namespace == *namespace && it.pod_uid != *pod_uid);
        let fetch = async |prepared: Prepared| (self.api.claim(namespace, &prepared.name).await, prepared);
        let mut complete = true;
        for (claim, prepared) in futures_util::future::join_all(candidates.map(fetch)).await {
            complete &= claim.is_ok();
            let Some(claim) = claim.ok().flatten().filter(|claim| claim.uid == prepared.uid) else { continue };
            let Some(next_consumer) = claim.consumers.iter().find(|pod| pod.uid == *pod_uid).cloned() else { continue };
            if claim.consumers.iter().any(|pod| pod.uid == prepared.pod_uid) {
                bail!("claim {} is in use by pod {}, and a NIC can be in one pod only", claim.name, prepared.pod_name);
            }
            self.driver.ask(move |driver| driver.hand_over(&prepared.uid, next_consumer)).await?;
        }
        Ok(complete)
    }

    /// Retries an incomplete `check_new_sandbox`, since the pod may be the next consumer of a claim whose NIC is idle.
    pub async fn check_later(self: Arc<Self>, sandbox: Sandbox) {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        let is_idle = |claim: &Prepared| claim.namespace == sandbox.namespace && !claim.state.is_attached();
        loop {
            backoff.wait().await;
            if !self.all().iter().any(is_idle) || !sandbox.is_alive() {
                return;
            }
            let outcome = match self.check_new_sandbox(&sandbox).await {
                Ok(false) => continue,
                Ok(true) => self.attach(sandbox).await,
                Err(error) => Err(error),
            };
            return outcome.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }

    pub async fn attach(&self, sandbox: Sandbox) -> Result<()> {
        let outcome = self.driver.ask(move |driver| driver.sandbox_started(&sandbox)).await;
        // Ask for a sync, which starts polling the devices' carrier.
        self.driver.tell(|_| Due::SOON);
        outcome
    }

    /// Call before exiting. Stops preparing claims, and waits briefly for the prepared ones to be attached.
    pub async fn wind_down(&self) {
        self.nri_connected.store(false, Ordering::Relaxed);
        let mut snapshot = self.snapshot.clone();
        let settled =
            snapshot.wait_for(|it| it.claims.iter().all(|it| it.state.is_attached() || it.attachments.is_empty()));
        let _ = tokio::time::timeout(Duration::from_secs(3), settled).await;
    }
}
