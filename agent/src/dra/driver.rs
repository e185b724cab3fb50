//! The one owner of prepared claims and of their devices.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nodeweir_link::Netlink;
use tokio::sync::watch;
use tracing::{info, warn};

use super::attach::Site;
use super::nri::Sandbox;
use super::parameters::{Mode, Parameters};
use super::publisher::Publisher;
use super::store::Store;
use super::{Device, Prepared, Snapshot, inventory, prepare};
use crate::agent::Agent;
use crate::api::{Claim, Consumer, Node};
use crate::worker::{Progress, Reconciler, Worker};

pub struct Driver {
    agent: Arc<Agent>,
    site: Site,
    store: Store,
    netlink: Netlink,
    claims: BTreeMap<String, Prepared>,
    pub node: Option<Node>,
    snapshot: watch::Sender<Snapshot>,
    publisher: Worker<Publisher>,
}

impl Driver {
    /// Lets a new veth get the route that shows it to be a pod's.
    pub const SETTLE: Duration = Duration::from_millis(250);

    pub fn new(agent: &Arc<Agent>, snapshot: watch::Sender<Snapshot>, publisher: Worker<Publisher>) -> Result<Self> {
        let flags = &agent.options.flags;
        let (store, claims) = Store::open(&flags.state_dir)?;
        snapshot.send_replace(Snapshot { devices: Vec::new(), claims: claims.clone() });
        Ok(Self {
            agent: agent.clone(),
            site: Site { state_dir: flags.state_dir.clone(), bpf_dir: flags.bpf_dir.clone(), hook: flags.bpf_hook() },
            store,
            netlink: Netlink::open()?,
            claims: claims.into_iter().map(|claim| (claim.uid.clone(), claim)).collect(),
            node: None,
            snapshot,
            publisher,
        })
    }

    pub fn claim(&self, uid: &str) -> Option<&Prepared> {
        self.claims.get(uid)
    }

    pub fn reserve(&mut self, claim: &Claim, parameters: &[Parameters]) -> Result<Prepared> {
        let devices = self.devices()?;
        let others: Vec<_> = self.claims.values().filter(|other| other.uid != claim.uid).collect();
        let prepared = prepare::plan(claim, parameters, &devices, &others, &mut self.netlink)?;
        self.save(prepared.clone()).map(|()| prepared)
    }

    pub fn save(&mut self, claim: Prepared) -> Result<()> {
        self.store.save(&claim)?;
        self.claims.insert(claim.uid.clone(), claim);
        self.announce();
        Ok(())
    }

    pub fn forget(&mut self, uid: &str) -> Result<()> {
        self.store.remove(uid)?;
        self.claims.remove(uid);
        self.announce();
        Ok(())
    }

    /// Brings the claim's devices back to the node.
    pub fn release(&mut self, uid: &str) -> Result<Option<Prepared>> {
        let Some(mut claim) = self.claims.get(uid).cloned() else { return Ok(None) };
        if claim.sandbox.is_some() {
            claim.attached = false;
            self.save(claim.clone())?;
            self.site.release(&claim)?;
            claim.sandbox = None;
            self.save(claim.clone())?;
            info!(claim = format!("{}/{}", claim.namespace, claim.name), "took back the claim's devices");
        }
        Ok(Some(claim))
    }

    pub fn hand_over(&mut self, uid: &str, heir: Consumer) -> Result<()> {
        self.release(uid)?
            .map_or(Ok(()), |claim| self.save(Prepared { pod_uid: heir.uid, pod_name: heir.name, ..claim }))
    }

    fn uids(&self, wanted: impl Fn(&Prepared) -> bool) -> Vec<String> {
        self.claims.values().filter(|claim| wanted(claim)).map(|claim| claim.uid.clone()).collect()
    }

    pub fn sandbox_started(&mut self, sandbox: &Sandbox) -> Result<()> {
        let there = |claim: &Prepared| claim.attached && claim.sandbox.as_ref() == Some(&sandbox.id);
        for uid in self.uids(|claim| claim.pod_uid == sandbox.pod_uid && !there(claim) && !claim.attachments.is_empty())
        {
            let Some(claim) = self.release(&uid)? else { continue };
            let (name, claim) = (
                format!("{}/{}", claim.namespace, claim.name),
                Prepared { sandbox: Some(sandbox.id.clone()), ..claim },
            );
            self.save(claim.clone())?;
            let outcome = match &sandbox.network {
                _ if claim.leasing => Err(anyhow::anyhow!("its addresses are not leased yet")),
                Some(path) => self.confirm(&claim).and_then(|()| self.site.attach(&claim, path)),
                None => Err(anyhow::anyhow!("the pod uses the node's network")),
            };
            let failure = outcome.err().map(|error| format!("{error:#}"));
            self.save(Prepared { attached: failure.is_none(), failure: failure.clone(), ..claim })?;
            if let Some(failure) = failure {
                self.release(&uid)?;
                bail!("claim {name}: {failure}");
            }
            info!(claim = name, "attached the claim's devices");
        }
        Ok(())
    }

    /// After a reboot a name may be another NIC's, even the uplink's.
    fn confirm(&mut self, claim: &Prepared) -> Result<()> {
        let offered = self.offered()?;
        for device in claim.attachments.iter().map(|attachment| &attachment.device) {
            let is_it = |it: &Device| it.link == device.link && it.pci_bus_id == device.pci_bus_id;
            ensure!(offered.iter().any(is_it), "{} is no longer the spare NIC that was prepared", device.link);
        }
        Ok(())
    }

    fn offered(&mut self) -> Result<Vec<Device>> {
        let addresses = self.node.as_ref().map_or(&[][..], |node| &node.peer.addresses);
        Ok(inventory::offered(&mut self.netlink, addresses, &self.agent.options.flags.dra.dra_links)?)
    }

    pub fn sandbox_stopped(&mut self, id: &str) -> Result<()> {
        self.uids(|claim| claim.sandbox.as_deref() == Some(id)).iter().try_for_each(|uid| self.release(uid).map(drop))
    }

    /// Makes up for what the runtime did while we were not connected.
    pub fn catch_up(&mut self, sandboxes: &[Sandbox]) {
        let live: Vec<_> = sandboxes.iter().filter(|it| it.is_alive()).collect();
        let vanished = self.uids(|claim| claim.sandbox.as_ref().is_some_and(|id| live.iter().all(|it| it.id != *id)));
        let mut outcomes: Vec<_> = vanished.iter().map(|uid| self.release(uid).map(drop)).collect();
        outcomes.extend(live.into_iter().map(|sandbox| self.sandbox_started(sandbox)));
        outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
    }

    /// A NIC that a claim holds whole stays as it was offered, but for its carrier.
    fn devices(&mut self) -> Result<Vec<Device>> {
        ensure!(self.node.is_some(), "the Node is not known yet");
        let offered = self.offered()?;
        let mut devices: BTreeMap<_, _> = offered.into_iter().map(|device| (device.name.clone(), device)).collect();
        for claim in self.claims.values().filter(|claim| claim.sandbox.is_some()) {
            for attachment in claim.attachments.iter().filter(|attachment| attachment.mode == Mode::Move) {
                let lost_carrier =
                    claim.attached && self.site.inside(claim, attachment).is_none_or(|link| link.up && !link.carrier);
                devices.insert(attachment.device.name.clone(), Device { lost_carrier, ..attachment.device.clone() });
            }
        }
        Ok(devices.into_values().collect())
    }

    fn announce(&mut self) {
        let claims: Vec<_> = self.claims.values().cloned().collect();
        self.snapshot.send_modify(|snapshot| snapshot.claims.clone_from(&claims));
        self.publisher.tell(|publisher| publisher.set_claims(claims));
    }
}

impl Reconciler for Driver {
    const NAME: &str = "dra";

    fn sync(&mut self) -> Result<Progress> {
        let Some(node_uid) = self.node.as_ref().map(|node| node.uid.clone()) else { return Ok(Progress::Waiting) };
        let unfinished = self.uids(|claim| claim.sandbox.is_some() && !claim.attached);
        let problems =
            unfinished.iter().filter_map(|uid| self.release(uid).err()).map(|error| format!("{error:#}")).collect();
        let devices = self.devices()?;
        self.snapshot.send_if_modified(|snapshot| std::mem::replace(&mut snapshot.devices, devices.clone()) != devices);
        let claims = self.claims.values().cloned().collect();
        self.publisher.tell(|publisher| {
            publisher.set_devices(node_uid, devices);
            publisher.set_claims(claims)
        });
        Ok(Progress::Done(problems))
    }
}
