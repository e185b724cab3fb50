//! Prepares and unprepares claims. All that is slow, or that can be refused, happens here and not at the sandbox.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodeweir_model::dra::dhcp::Lease;
use nodeweir_model::dra::{Claim, ClaimState, Parameters, Prepared};
use tokio::sync::OwnedMutexGuard;
use tracing::{debug, warn};

use super::api::Client;
use super::dhcp;
use super::driver::Handle;
use crate::runtime::threads;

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
        let planned = parameters.clone();
        let mut claim = self.driver.worker.ask(move |driver| driver.reserve(&claim, &planned)).await?;
        for (index, parameters) in parameters.iter().enumerate() {
            for pinned in &parameters.interface.addresses {
                self.api.lease(pinned.addr(), &claim, &claim.attachments[index]).await?;
            }
            for range in parameters.open_ranges() {
                let address = self.api.lease_any(range, &claim, &claim.attachments[index]).await?;
                claim.attachments[index].addresses.push(IpNet::new_assert(address, range.cidr.prefix_len()));
            }
            if parameters.uses_dhcp() {
                let lease = self.run_dhcp_exchange(&claim.uid, index, dhcp::Client::acquire).await;
                let lease =
                    lease.with_context(|| format!("interface.dhcp: on {}", claim.attachments[index].device.link))?;
                // Stored at once, so that it is released even if a later step fails.
                self.set_lease(&claim.uid, index, Some(lease.clone())).await?;
                claim.attachments[index].set_lease(Some(lease));
            }
        }
        self.driver.worker.ask(|driver| driver.complete(claim)).await
    }

    pub async fn unprepare(&self, uid: &str) -> Result<()> {
        let _lock = self.lock_claim(uid).await;
        let released_uid = uid.to_owned();
        let Some(claim) = self.driver.worker.ask(move |driver| driver.release(&released_uid)).await? else {
            return Ok(());
        };
        for (index, attachment) in claim.attachments.iter().enumerate() {
            let Some(lease) = attachment.lease().cloned() else { continue };
            if let Err(error) = self.run_dhcp_exchange(uid, index, move |client| client.release(&lease)).await {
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

    /// Runs an exchange for one of the claim's attachments, on a thread of its own.
    pub async fn run_dhcp_exchange<T: Send + 'static>(
        &self,
        uid: &str,
        index: usize,
        exchange: impl FnOnce(dhcp::Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let uid = uid.to_owned();
        let client = self.driver.worker.ask(move |driver| driver.dhcp_client(&uid, index)).await?;
        threads::blocking(move || exchange(client)).await
    }

    pub async fn set_lease(&self, uid: &str, index: usize, lease: Option<Lease>) -> Result<()> {
        let uid = uid.to_owned();
        self.driver.worker.ask(move |driver| driver.set_lease(&uid, index, lease)).await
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
