//! Decides whether a sandbox may run containers, which it may once its pod's NICs are inside.

use std::time::Duration;

use anyhow::{Result, bail};
use nodeweir_cni::agent::Sandbox;
use nodeweir_model::services::Name;
use tokio::time::timeout;
use tracing::warn;

use super::api::Client;
use super::driver::Handle;
use super::policy::Policing;
use super::snapshot::Observed;
use crate::runtime::{Backoff, Due};
use crate::sources::api::Events;

/// Pods with no claims must start even when the API server is slow.
const API_DEADLINE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Admission {
    pub api: Client,
    pub driver: Handle,
    pub events: Events,
    pub policing: Option<Policing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admitted {
    Certainly,
    /// A claim that the pod might use could not be read.
    Presumably,
}

impl Admission {
    /// Attaches what the sandbox lacks.
    pub async fn admit(&self, sandbox: &Sandbox) -> Result<Admitted> {
        let admitted = timeout(API_DEADLINE, self.take_over(sandbox)).await.unwrap_or(Ok(Admitted::Presumably))?;
        if let Some(claim) =
            self.driver.snapshot.borrow().claims.iter().find(|claim| claim.is_awaited_by(&sandbox.pod_uid))
        {
            bail!(in_use_message(claim));
        }
        if self.lacks_nics(sandbox) {
            if let Some(policing) = self.policing.as_ref().filter(|_| sandbox.network.is_some()) {
                policing.await_plan(&sandbox.pod_uid).await?;
            }
            let sandbox = sandbox.clone();
            // The sync that follows starts the polling of the devices.
            self.driver.worker.tell(|_| Due::SOON);
            self.driver.worker.ask(move |driver| driver.sandbox_started(&sandbox)).await?;
        }
        Ok(admitted)
    }

    pub fn lacks_nics(&self, sandbox: &Sandbox) -> bool {
        let claims = &self.driver.snapshot.borrow().claims;
        claims
            .iter()
            .any(|claim| claim.is_missing_from(&sandbox.pod_uid, &sandbox.id) || claim.is_awaited_by(&sandbox.pod_uid))
    }

    /// Whether the sandbox's pod could be the one that a claim's NICs wait for.
    pub fn may_be_awaited(&self, sandbox: &Sandbox) -> bool {
        let is_idle = |claim: &Observed| claim.namespace == sandbox.namespace && !claim.state.is_attached();
        self.driver.snapshot.borrow().claims.iter().any(is_idle) || self.lacks_nics(sandbox)
    }

    /// Hands over prepared claims that are now reserved for this sandbox's pod, since the kubelet does not prepare a
    /// claim again for a later pod.
    async fn take_over(&self, Sandbox { namespace, pod_uid, .. }: &Sandbox) -> Result<Admitted> {
        let is_candidate =
            |it: &Observed| it.namespace == *namespace && it.pod_uid != *pod_uid && !it.attachments.is_empty();
        let candidates = self.driver.claims().into_iter().filter(is_candidate);
        let fetch = async |prepared: Observed| (self.api.claim(namespace, &prepared.name).await, prepared);
        let mut admitted = Admitted::Certainly;
        for (claim, prepared) in futures_util::future::join_all(candidates.map(fetch)).await {
            let Ok(claim) = claim else {
                admitted = Admitted::Presumably;
                continue;
            };
            let Some(claim) = claim.filter(|claim| claim.uid == prepared.uid) else { continue };
            let Some(next_consumer) = claim.consumers.iter().find(|pod| pod.uid == *pod_uid).cloned() else { continue };
            if claim.consumers.iter().any(|pod| pod.uid == prepared.pod_uid) {
                bail!(in_use_message(&prepared));
            }
            self.driver.worker.ask(move |driver| driver.hand_over(&prepared.uid, next_consumer)).await?;
        }
        Ok(admitted)
    }

    /// Repeats [`admit`](Self::admit) until the outcome is sure or the sandbox has ended, since a runtime that waits
    /// for a CDI device does not ask us again. The pod gets an Event for each new reason.
    pub async fn admit_until_certain(self, sandbox: Sandbox) {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        // A sandbox with no path gets one attempt, for the Event.
        while sandbox.network.as_ref().is_none_or(|path| path.exists()) {
            match self.admit(&sandbox).await.map_err(|error| format!("{error:#}")) {
                Ok(Admitted::Presumably) if self.may_be_awaited(&sandbox) => {}
                Ok(_) => return,
                Err(problem) if backoff.is_new(&problem) => {
                    let pod = Name::new(&sandbox.namespace, &sandbox.pod_name);
                    warn!(%pod, "{problem}");
                    self.events.warn_pod(&pod, &sandbox.pod_uid, "NicNotAttached", "AttachNic", problem);
                }
                Err(_) => {}
            }
            if sandbox.network.is_none() {
                return;
            }
            backoff.wait().await;
        }
    }
}

fn in_use_message(claim: &Observed) -> String {
    format!("claim {} is in use by pod {}, and a NIC can be in one pod only", claim.name, claim.pod_name)
}
