//! Follows the pods' sandboxes with their claims' devices. Each state is stored before the step that it announces.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;
use nodeweir_cni::agent::Sandbox;
use nodeweir_link::Namespace;
use nodeweir_model::dra::{ClaimState, Consumer, Prepared};
use tracing::{info, warn};

use super::Driver;

impl Driver {
    fn set_state(&mut self, claim: &mut Prepared, state: ClaimState) -> Result<()> {
        if state.sandbox().is_none() {
            claim.network = None;
            self.conflicts.retain(|id, _| claim.attachments.iter().all(|attachment| attachment.id != *id));
        }
        claim.state = state;
        self.save(claim.clone())
    }

    /// Brings the claim's devices back to the node.
    pub fn release(&mut self, uid: &str) -> Result<Option<Prepared>> {
        let Some(mut claim) = self.store.get(uid).cloned() else { return Ok(None) };
        let after = match claim.state.clone() {
            ClaimState::Leasing | ClaimState::Prepared | ClaimState::Failed { .. } => return Ok(Some(claim)),
            ClaimState::Attached { sandbox } => {
                self.set_state(&mut claim, ClaimState::InTransit { sandbox })?;
                ClaimState::Prepared
            }
            ClaimState::InTransit { .. } => ClaimState::Prepared,
            ClaimState::RollingBack { cause, .. } => ClaimState::Failed { cause },
        };
        self.attacher.release(&claim)?;
        self.set_state(&mut claim, after)?;
        info!(%claim, "took back the claim's devices");
        Ok(Some(claim))
    }

    pub fn hand_over(&mut self, uid: &str, next_consumer: Consumer) -> Result<()> {
        let Consumer { uid: pod_uid, name: pod_name, .. } = next_consumer;
        if self.store.get(uid).is_some_and(|claim| claim.pod_uid == pod_uid) {
            return Ok(());
        }
        let Some(mut claim) = self.release(uid)? else { return Ok(()) };
        claim.waiting_pods.retain(|waiting| *waiting != pod_uid);
        self.save(Prepared { pod_uid, pod_name, ..claim })
    }

    pub fn sandbox_started(&mut self, sandbox: &Sandbox) -> Result<()> {
        let id = || sandbox.id.clone();
        // A request can come late, and must not take the devices from the pod's next sandbox.
        if let Some(path) = &sandbox.network {
            ensure!(path.exists(), "the sandbox has ended, or the agent cannot see {}", path.display());
        }
        for uid in self.uids(|claim| claim.is_missing_from(&sandbox.pod_uid, &sandbox.id)) {
            let Some(mut claim) = self.release(&uid)? else { continue };
            ensure!(claim.state != ClaimState::Leasing, "claim {claim}: its preparation is not complete");
            let lacks_lease = claim.attachments.iter().any(|it| it.lacks_lease(Timestamp::now()));
            ensure!(!lacks_lease, "claim {claim}: it has no DHCP lease");
            let confirmation = self.confirm(&mut claim);
            claim.network.clone_from(&sandbox.network);
            self.set_state(&mut claim, ClaimState::InTransit { sandbox: id() })?;
            if let Err(error) = confirmation.and_then(|()| self.attach(&mut claim, sandbox)) {
                self.set_state(&mut claim, ClaimState::RollingBack { sandbox: id(), cause: format!("{error:#}") })?;
                self.release(&uid)?;
                bail!("claim {claim}: {error:#}");
            }
            self.set_state(&mut claim, ClaimState::Attached { sandbox: id() })?;
            info!(%claim, "attached the claim's devices");
        }
        Ok(())
    }

    fn attach(&mut self, claim: &mut Prepared, sandbox: &Sandbox) -> Result<()> {
        let path = sandbox.network.as_ref().context("the pod uses the node's network")?;
        self.attacher.attach(claim, path, |attachment, link| match &self.policing {
            Some(policing) => policing.protect(attachment.id.clone(), Namespace::open(path)?, link),
            None => Ok(()),
        })
    }

    pub fn sandbox_stopped(&mut self, id: &str) -> Result<()> {
        for uid in self.uids(|claim| claim.state.sandbox() == Some(id)) {
            self.release(&uid)?;
        }
        Ok(())
    }

    /// Handles the sandboxes that stopped while NRI was disconnected.
    pub fn catch_up(&mut self, sandboxes: &[Sandbox]) {
        for outcome in self.release_strays(Some(sandboxes)) {
            if let Err(error) = outcome {
                warn!("{error:#}");
            }
        }
    }

    /// Takes back what was left half attached, and what is in a sandbox that has ended.
    pub(super) fn release_strays(&mut self, listed: Option<&[Sandbox]>) -> Vec<Result<()>> {
        let is_stray = |claim: &Prepared| {
            claim.state.sandbox().is_some() && (!claim.state.is_attached() || self.has_lost_sandbox(claim, listed))
        };
        self.uids(is_stray).iter().map(|uid| self.release(uid).map(drop)).collect()
    }

    /// The namespace that we hold decides, since a runtime can list a live sandbox without its path, or not yet at all.
    fn has_lost_sandbox(&self, claim: &Prepared, listed: Option<&[Sandbox]>) -> bool {
        let held = self.attacher.held(claim);
        match (&claim.network, listed) {
            (Some(path), _) => held.is_none_or(|held| !Namespace::open(path).is_ok_and(|it| it.is(&held))),
            // A record that the first release wrote has no path.
            (None, Some(listed)) => held.is_none() || !listed.iter().any(|sandbox| claim.is_in(&sandbox.id)),
            (None, None) => false,
        }
    }
}
