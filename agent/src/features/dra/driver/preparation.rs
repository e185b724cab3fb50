//! The driver's steps from a claim's plan to its end, apart from sandboxes.

use anyhow::{Context, Result, ensure};
use nodeweir_model::dra::dhcp::Lease;
use nodeweir_model::dra::{Claim, ClaimCondition, ClaimState, Parameters, Prepared, plan};

use super::Driver;
use crate::features::dra::attach::virtual_function;
use crate::features::dra::dhcp::Client;
use crate::features::dra::nic_facts;
use crate::features::dra::wire::Prober;

impl Driver {
    pub fn reserve(&mut self, claim: &Claim, parameters: &[Parameters]) -> Result<Prepared> {
        ensure!(self.node.is_some(), "the Node is not known yet");
        let asks_for_rdma = parameters.iter().any(|it| it.rdma == Some(true));
        ensure!(self.gates.uses_cdi() || !asks_for_rdma, "rdma: its files need --cdi-dir (the chart's dra.cdiDir)");
        // An earlier attempt's settings must not pass for the node's own.
        for attachment in self.store.get(&claim.uid).iter().flat_map(|earlier| &earlier.attachments) {
            virtual_function::restore(attachment, &mut self.netlink)?;
        }
        let devices = self.offered()?;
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
        // Now, since probes and DHCP need the function's VLAN.
        for attachment in &prepared.attachments {
            if let Err(error) = virtual_function::apply(attachment, &mut self.netlink) {
                virtual_function::restore(attachment, &mut self.netlink)?;
                return Err(error);
            }
        }
        Ok(prepared)
    }

    /// `claim` is a reserved one, with all its addresses.
    pub fn complete(&mut self, claim: Prepared) -> Result<Prepared> {
        self.attacher.rehearse(&claim)?;
        let waiting_pods = self.stored(&claim.uid)?.waiting_pods;
        let mut claim = Prepared { state: ClaimState::Prepared, waiting_pods, ..claim };
        self.add_claiming_pods(&mut claim);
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

    /// The claim, if we may speak through its devices.
    fn confirmed(&mut self, uid: &str) -> Result<Prepared> {
        let mut claim = self.stored(uid)?;
        if !claim.state.is_attached() {
            self.confirm(&mut claim)?;
        }
        Ok(claim)
    }

    /// `index` counts the claim's attachments.
    pub fn dhcp_client(&mut self, uid: &str, index: usize) -> Result<Client> {
        let claim = self.confirmed(uid)?;
        self.attacher.dhcp_client(&claim, &claim.attachments[index])
    }

    /// `None` if the class wants no probes.
    pub fn prober(&mut self, uid: &str, index: usize) -> Result<Option<Prober>> {
        let claim = self.confirmed(uid)?;
        let attachment = &claim.attachments[index];
        (!attachment.skips_probes).then(|| self.attacher.prober(&claim, attachment)).transpose()
    }

    /// Takes the outcome of a probe in the pod, and announces the addresses if they are the device's alone.
    pub fn note_probe(&mut self, uid: &str, index: usize, conflict: Option<ClaimCondition>) -> Result<()> {
        let claim = self.stored(uid)?;
        let attachment = &claim.attachments[index];
        let Some(wire) = self.attacher.wire_in_pod(&claim, attachment)? else { return Ok(()) };
        let old = match conflict.clone() {
            Some(conflict) => self.conflicts.insert(attachment.id.clone(), conflict),
            None => self.conflicts.remove(&attachment.id),
        };
        if old != conflict {
            self.observe_all();
            self.announce();
        }
        if conflict.is_none() { wire.announce(&attachment.ips()) } else { Ok(()) }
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
        } else if claim.state.is_attached() {
            self.attacher.prolong(&claim, new)?;
        }
        self.save(claim)
    }
}
