//! Prepares and unprepares claims. All that is slow, or that can be refused, happens here and not at the sandbox.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nodeweir_model::dra::{Claim, ClaimState, Holder, Parameters, PlanError, Prepared};
use nodeweir_model::services::Name;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout_at};
use tracing::{debug, info, warn};

use super::addressing::Addressing;
use super::api::{Client, Standing};
use super::driver::Handle;
use super::snapshot::Observed;
use crate::runtime::threads;

/// The kubelet gives up on its call after 45 seconds.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Lifecycle {
    api: Client,
    pub driver: Handle,
    pub nri_connected: AtomicBool,
    /// By the claim's UID.
    claim_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Lifecycle {
    pub fn new(api: Client, driver: Handle) -> Arc<Self> {
        Arc::new(Self { api, driver, nri_connected: false.into(), claim_locks: Mutex::default() })
    }

    /// Serialises the steps of one claim, including their waits for servers. Other claims go on meanwhile.
    pub async fn lock_claim(&self, uid: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut claim_locks = threads::lock(&self.claim_locks);
            claim_locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = claim_locks.get(uid).and_then(Weak::upgrade).unwrap_or_default();
            claim_locks.insert(uid.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    pub async fn prepare(&self, namespace: &str, name: &str, uid: &str) -> Result<Prepared> {
        let _lock = self.lock_claim(uid).await;
        ensure!(
            self.nri_connected.load(Ordering::Relaxed),
            "the container runtime is not connected through NRI, so the pod would start without its NIC; \
             in containerd 1.7, set disable = false under [plugins.\"io.containerd.nri.v1.nri\"]"
        );
        let own = uid.to_owned();
        if let Some(done) = self.driver.worker.ask(move |driver| driver.completed(&own)).await? {
            return Ok(done);
        }
        let claim = self.api.claim(namespace, name).await?.filter(|claim| claim.uid == uid);
        let claim = claim.context("the claim is gone")?;
        let outcome = self.prepare_anew(claim.clone()).await;
        if let Err(error) = &outcome {
            // A write that fails is tried again when the kubelet repeats its call.
            if let Err(error) = self.api.write_claim_failure(&claim, format!("{error:#}")).await {
                debug!("{error:#}");
            }
        }
        outcome
    }

    async fn prepare_anew(&self, claim: Claim) -> Result<Prepared> {
        let mut parameters = Vec::new();
        for allocation in &claim.allocations {
            parameters.push(Parameters::merge(&allocation.of_class, &allocation.of_claim)?);
        }
        let mut claim = self.reserve(claim, &parameters).await?;
        for (index, parameters) in parameters.iter().enumerate() {
            self.addressing(&claim.uid, index).assign(&self.api, &mut claim, parameters).await?;
        }
        self.driver.worker.ask(|driver| driver.complete(claim)).await
    }

    /// The kubelet may prepare a NIC's next claim before it unprepares the last, and would need a minute to try again.
    /// So we end a claim that has lost its devices ourselves, as soon as its pod's sandbox has stopped.
    async fn reserve(&self, claim: Claim, parameters: &[Parameters]) -> Result<Prepared> {
        let deadline = Instant::now() + HAND_OVER_TIMEOUT;
        loop {
            let claim = claim.clone();
            let parameters = parameters.to_vec();
            let error = match self.driver.worker.ask(move |driver| driver.reserve(&claim, &parameters)).await {
                Ok(reserved) => return Ok(reserved),
                Err(error) => error,
            };
            let Some(Holder { claim: name, uid }) = error.downcast_ref().and_then(PlanError::holder) else {
                return Err(error);
            };
            if Instant::now() > deadline || self.api.standing(name, uid).await? == Standing::Here {
                return Err(error);
            }
            info!(claim = %name, "ending a claim that has lost its devices, since the next waits for them");
            let mut snapshot = self.driver.snapshot.clone();
            let is_in_pod = |it: &Observed| it.uid == *uid && it.state.sandbox().is_some();
            let has_left = snapshot.wait_for(|snapshot| !snapshot.claims.iter().any(is_in_pod));
            if timeout_at(deadline, has_left).await.is_err() {
                return Err(error);
            }
            timeout_at(deadline, self.end_unless_here(name, uid)).await.context("the last claim does not end")??;
        }
    }

    async fn end_unless_here(&self, name: &Name, uid: &str) -> Result<()> {
        let _lock = self.lock_claim(uid).await;
        // It may have been allocated again meanwhile.
        if self.api.standing(name, uid).await? == Standing::Here { Ok(()) } else { self.end(uid).await }
    }

    pub async fn unprepare(&self, uid: &str) -> Result<()> {
        let _lock = self.lock_claim(uid).await;
        self.end(uid).await
    }

    async fn end(&self, uid: &str) -> Result<()> {
        let released_uid = uid.to_owned();
        let Some(claim) = self.driver.worker.ask(move |driver| driver.release(&released_uid)).await? else {
            return Ok(());
        };
        for (index, attachment) in claim.attachments.iter().enumerate() {
            let Some(lease) = attachment.lease().cloned() else { continue };
            if let Err(error) = self.addressing(uid, index).exchange(move |client| client.release(&lease)).await {
                warn!(%claim, "cannot release the DHCP lease, which will expire: {error:#}");
            }
        }
        let retired_uid = uid.to_owned();
        self.driver.worker.ask(move |driver| driver.retire(&retired_uid)).await?;
        // Other claims keep their addresses for their next pod. The lease keeper frees all that are left.
        if claim.has_leases
            && claim.is_generated
            && let Err(error) = self.api.end_leases(uid).await
        {
            debug!("{error:#}");
        }
        Ok(())
    }

    /// `index` counts the claim's attachments.
    pub fn addressing(&self, uid: &str, index: usize) -> Addressing {
        Addressing { driver: self.driver.clone(), claim_uid: uid.into(), index }
    }

    /// Call before exiting. Stops preparing claims, and waits briefly for the prepared ones to be attached.
    pub async fn wind_down(&self) {
        self.nri_connected.store(false, Ordering::Relaxed);
        let mut snapshot = self.driver.snapshot.clone();
        let is_settled =
            |it: &Prepared| it.state.is_attached() || it.state == ClaimState::Leasing || it.attachments.is_empty();
        let settled = snapshot.wait_for(|it| it.claims.iter().all(|it| is_settled(it)));
        let _ = tokio::time::timeout(Duration::from_secs(3), settled).await;
    }
}
