//! The driver's steps from a claim's plan to its end, apart from sandboxes.

use anyhow::{Context, Result};
use nodeweir_model::dra::dhcp::Lease;
use nodeweir_model::dra::{Claim, ClaimState, Parameters, Prepared, plan};

use super::Driver;
use crate::features::dra::dhcp::Client;
use crate::features::dra::nic_facts;

impl Driver {
    pub fn reserve(&mut self, claim: &Claim, parameters: &[Parameters]) -> Result<Prepared> {
        let devices = self.devices()?;
        let mut nics = Vec::new();
        for (allocation, parameters) in claim.allocations.iter().zip(parameters) {
            nics.push(match devices.iter().find(|device| device.name == allocation.device) {
                Some(device) => Some(nic_facts::read(device, parameters, &mut self.netlink)?),
                None => None,
            });
        }
        let stored: Vec<_> = self.store.claims().collect();
        let prepared = plan(claim, parameters, &nics, &stored)?;
        self.attacher.cluster_ranges = self.cluster_ranges.all();
        self.save(prepared.clone())?;
        Ok(prepared)
    }

    /// `claim` is a reserved one, with all its addresses.
    pub fn complete(&mut self, claim: Prepared) -> Result<Prepared> {
        self.attacher.rehearse(&claim)?;
        let waiting_pods = self.stored(&claim.uid)?.waiting_pods;
        let claim = Prepared { state: ClaimState::Prepared, waiting_pods, ..claim };
        self.save(claim.clone())?;
        Ok(claim)
    }

    /// The claim, if its preparation is complete.
    pub fn completed(&mut self, uid: &str) -> Result<Option<Prepared>> {
        // The last attempt may have stored the claim, and then failed to close its gates.
        self.gates.update(self.store.claims())?;
        Ok(self.store.get(uid).filter(|claim| claim.state != ClaimState::Leasing).cloned())
    }

    /// Forgets a claim that is released, and removes what it had on the node.
    pub fn retire(&mut self, uid: &str) -> Result<()> {
        let Some(claim) = self.store.get(uid) else { return Ok(()) };
        let others = self.store.claims().filter(|other| other.uid != uid).flat_map(|other| &other.attachments);
        self.attacher.retire(claim, &Vec::from_iter(others))?;
        self.store.remove(uid)?;
        self.after_change()
    }

    fn stored(&self, uid: &str) -> Result<Prepared> {
        self.store.get(uid).cloned().context("the claim is no longer prepared")
    }

    /// `index` counts the claim's attachments.
    pub fn dhcp_client(&mut self, uid: &str, index: usize) -> Result<Client> {
        let claim = self.stored(uid)?;
        if !claim.state.is_attached() {
            self.confirm(&claim)?;
        }
        self.attacher.dhcp_client(&claim, &claim.attachments[index])
    }

    pub fn set_lease(&mut self, uid: &str, index: usize, lease: Option<Lease>) -> Result<()> {
        let mut claim = self.stored(uid)?;
        let old = claim.attachments[index].clone();
        claim.attachments[index].set_lease(lease);
        let new = &claim.attachments[index];
        let differs =
            old.all_addresses() != new.all_addresses() || old.all_routes() != new.all_routes() || old.mtu != new.mtu;
        // Change the pod before the store. After a crash in between, the change is repeated, which is harmless.
        if differs && claim.state.is_attached() {
            self.attacher.readdress(&claim, &old, new)?;
        }
        self.save(claim)
    }
}
