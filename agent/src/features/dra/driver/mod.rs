//! The one owner of prepared claims and of their devices.

mod cluster_ranges;
mod preparation;
mod sandboxes;
#[cfg(test)]
mod tests;
mod waiting_pods;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::pod_network::ROUTE_PROTOCOL;
use nodeweir_link::{Change, Netlink, Target};
use nodeweir_model::POD_LINK_PREFIX;
use nodeweir_model::dra::{Attachment, ClaimCondition, Device, Prepared};
use nodeweir_model::services::Name;
use tokio::sync::watch;
use tracing::warn;

use self::cluster_ranges::ClusterRanges;
use super::api::ClaimingPod;
use super::attach::Attacher;
use super::gates::Gates;
use super::inventory::{self, Selection};
use super::policy::Policing;
use super::snapshot::{Observed, Snapshot};
use super::store::Store;
use crate::options::Options;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::{Need, Node, queries};

pub const NAME: &str = "dra";
/// Gives a new veth time to get the host route by which we recognise it as a pod's.
const LINK_SETTLE_TIME: Duration = Duration::from_millis(250);
/// How often we look at the NICs inside pods, for which we get no link events.
const POLL_PERIOD: Duration = Duration::from_secs(5);
/// The period while a NIC is not ready, which is usual for some seconds after its move.
const EAGER_POLL_PERIOD: Duration = Duration::from_secs(2);

/// Gets each new snapshot, on the driver's thread.
pub type Subscriber = Box<dyn Fn(&Snapshot) + Send>;

pub struct Driver {
    attacher: Attacher,
    /// `None` without `--dra-policy`.
    policing: Option<Policing>,
    store: Store,
    gates: Gates,
    netlink: Netlink,
    selection: Selection,
    node: Option<Node>,
    claiming_pods: HashMap<Name, ClaimingPod>,
    cluster_ranges: ClusterRanges,
    /// The cluster ranges for which the running pods have routes.
    routed_ranges: Vec<IpNet>,
    /// By the claim's UID.
    conditions: HashMap<String, Vec<ClaimCondition>>,
    /// What probes have found, by the id of the attachment.
    conflicts: HashMap<String, ClaimCondition>,
    snapshot: watch::Sender<Snapshot>,
    subscriber: Subscriber,
}

#[derive(Clone)]
pub struct Handle {
    pub worker: Worker<Driver>,
    pub snapshot: watch::Receiver<Snapshot>,
}

impl Handle {
    pub fn claims(&self) -> Vec<Observed> {
        self.snapshot.borrow().claims.clone()
    }
}

/// What the driver works with.
pub struct Parts {
    pub store: Store,
    pub selection: Selection,
    pub policing: Option<Policing>,
    pub subscriber: Subscriber,
}

pub fn start(
    options: &Options,
    parts: Parts,
    claims_need: watch::Receiver<Need>,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Handle> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(queries::own_node(&options.node_name), &worker, |this: &mut Driver, _, node| {
        let has_changed = node.is_some() && node != this.node;
        if has_changed {
            this.node = node;
        }
        Due::soon_if(has_changed)
    });
    Driver::follow_waiting_pods(&options.node_name, claims_need, &worker, sources);
    let told = worker.clone();
    sources.on_link_change(move |change| {
        let change = change.clone();
        told.tell(move |this| if this.is_affected_by(&change) { Due::Within(LINK_SETTLE_TIME) } else { Due::Never });
    });
    let cluster_ranges = ClusterRanges::follow(options, &worker, sources);
    let driver = Driver::new(options, parts, cluster_ranges)?;
    let snapshot = driver.snapshot.subscribe();
    pending.start(driver)?;
    Ok(Handle { worker, snapshot })
}

impl Driver {
    fn new(options: &Options, parts: Parts, cluster_ranges: ClusterRanges) -> Result<Self> {
        let Parts { store, selection, policing, subscriber } = parts;
        let mut this = Self {
            attacher: Attacher::new(options.flags.folders.clone(), options.flags.bpf_hook()),
            policing,
            store,
            gates: Gates::open(&options.flags.folders, &options.node_name),
            netlink: Netlink::open()?,
            selection,
            node: None,
            claiming_pods: HashMap::new(),
            cluster_ranges,
            routed_ranges: Vec::new(),
            conditions: HashMap::new(),
            conflicts: HashMap::new(),
            snapshot: watch::Sender::default(),
            subscriber,
        };
        this.attacher.cluster_ranges = this.cluster_ranges.all();
        this.limit_leased_addresses();
        this.observe_all();
        this.announce();
        Ok(this)
    }

    /// Before version 3 of the store, a leased address had no lifetime in the kernel.
    fn limit_leased_addresses(&self) {
        for claim in self.store.claims().filter(|claim| claim.state.is_attached()) {
            for attachment in claim.attachments.iter().filter(|it| !it.lacks_lease(Timestamp::now())) {
                if let Err(error) = self.attacher.prolong(claim, attachment) {
                    warn!(%claim, "{error:#}");
                }
            }
        }
    }

    fn save(&mut self, claim: Prepared) -> Result<()> {
        let uid = claim.uid.clone();
        let conditions = self.observe(&claim);
        self.store.save(claim)?;
        self.conditions.insert(uid, conditions);
        self.after_change()
    }

    fn after_change(&mut self) -> Result<()> {
        let outcome = self.gates.update(self.store.claims());
        self.announce();
        outcome
    }

    fn announce(&mut self) {
        let observed = |claim: &Prepared| Observed {
            claim: claim.clone(),
            conditions: self.conditions.get(&claim.uid).cloned().unwrap_or_default(),
        };
        self.snapshot.send_modify(|snapshot| snapshot.claims = self.store.claims().map(observed).collect());
        (self.subscriber)(&self.snapshot.borrow());
    }

    fn uids(&self, wanted: impl Fn(&Prepared) -> bool) -> Vec<String> {
        self.store.claims().filter(|claim| wanted(claim)).map(|claim| claim.uid.clone()).collect()
    }

    fn observe(&self, claim: &Prepared) -> Vec<ClaimCondition> {
        let condition = |attachment: &Attachment| {
            if claim.state.is_attached() {
                let found = self.attacher.observe(claim, attachment);
                self.conflicts.get(&attachment.id).filter(|_| found.is_ready()).cloned().unwrap_or(found)
            } else {
                ClaimCondition::of_unattached(attachment, &claim.state, Timestamp::now())
            }
        };
        claim.attachments.iter().map(condition).collect()
    }

    fn observe_all(&mut self) {
        self.conditions = self.store.claims().map(|claim| (claim.uid.clone(), self.observe(claim))).collect();
    }

    /// Gives running pods routes for new ranges. Those for old ranges stay, since our lists may not be complete yet.
    fn reroute(&mut self) -> Result<()> {
        self.attacher.cluster_ranges = self.cluster_ranges.all();
        if self.routed_ranges != self.attacher.cluster_ranges {
            let attached = self.store.claims().filter(|claim| claim.state.is_attached());
            // Collected first, so that one pod's failure does not stop the rest.
            let reroute = |claim| self.attacher.reroute(claim).with_context(|| format!("claim {claim}"));
            let outcomes: Vec<_> = attached.map(reroute).collect();
            outcomes.into_iter().collect::<Result<()>>()?;
            self.routed_ranges.clone_from(&self.attacher.cluster_ranges);
        }
        Ok(())
    }

    /// Each sync lists all links and routes. Those of our pods, and the routes to other Nodes, change no device.
    fn is_affected_by(&mut self, change: &Change) -> bool {
        let index = match change {
            Change::Link(link) => return !link.name.starts_with(POD_LINK_PREFIX),
            Change::Address(address) => address.link,
            Change::Route(route) => match route.target {
                _ if route.destination.prefix_len() == 0 => return true,
                Target::Link(link) if route.protocol != ROUTE_PROTOCOL => link,
                _ => return false,
            },
            Change::Unknown => return true,
        };
        // A link that has gone has an event of its own.
        !self.netlink.link_at(index).is_ok_and(|link| link.is_none_or(|link| link.name.starts_with(POD_LINK_PREFIX)))
    }

    fn offered(&mut self) -> Result<Vec<Device>> {
        let addresses = self.node.as_ref().map_or(&[][..], |node| &node.peer.addresses);
        let mut devices = inventory::offered(&mut self.netlink, addresses, &self.selection)?;
        // An RDMA device may have moved into a pod without its NIC.
        let in_pods = self.store.claims().filter(|it| it.state.sandbox().is_some()).flat_map(|it| &it.attachments);
        for attachment in in_pods.filter(|it| it.rdma.is_some()) {
            for device in devices.iter_mut().filter(|it| it.name == attachment.device.name && it.rdma.is_none()) {
                device.rdma.clone_from(&attachment.device.rdma);
            }
        }
        Ok(devices)
    }

    /// Checks that each device is still the prepared NIC. After a reboot its name may be another's, even the uplink's.
    /// The names of RDMA devices change too, and the claim gets the present ones.
    fn confirm(&mut self, claim: &mut Prepared) -> Result<()> {
        let offered = self.offered()?;
        for attachment in &mut claim.attachments {
            let Device { link, pci_bus_id, .. } = &attachment.device;
            let now = offered.iter().find(|it| it.link == *link && it.pci_bus_id == *pci_bus_id);
            let now = now.with_context(|| format!("{link} is no longer the spare NIC that was prepared"))?;
            if attachment.moves_nic() {
                now.ensure_movable()?;
            }
            if attachment.rdma.is_some() {
                attachment.device.rdma.clone_from(&now.rdma);
            }
        }
        Ok(())
    }

    /// A NIC that has moved into a pod is still offered as it was, except for its carrier.
    fn devices(&mut self) -> Result<Vec<Device>> {
        ensure!(self.node.is_some(), "the Node is not known yet");
        let offered = self.offered()?;
        let mut devices: BTreeMap<_, _> = offered.into_iter().map(|device| (device.name.clone(), device)).collect();
        for claim in self.store.claims().filter(|claim| claim.state.sandbox().is_some()) {
            let Some(conditions) = self.conditions.get(&claim.uid) else { continue };
            for (attachment, condition) in claim.attachments.iter().zip(conditions).filter(|(it, _)| it.moves_nic()) {
                let lost_carrier = matches!(condition, ClaimCondition::NoCarrier | ClaimCondition::DeviceMissing);
                devices.insert(attachment.device.name.clone(), Device { lost_carrier, ..attachment.device.clone() });
            }
        }
        Ok(devices.into_values().collect())
    }
}

impl AsMut<ClusterRanges> for Driver {
    fn as_mut(&mut self) -> &mut ClusterRanges {
        &mut self.cluster_ranges
    }
}

impl AsRef<Store> for Driver {
    fn as_ref(&self) -> &Store {
        &self.store
    }
}

impl Reconciler for Driver {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let Some(node_uid) = self.node.as_ref().map(|node| node.uid.clone()) else { return Ok(Progress::Waiting) };
        let mut outcomes = self.release_strays(None);
        outcomes.push(self.reroute());
        self.observe_all();
        let devices = self.devices()?;
        self.snapshot.send_modify(|snapshot| {
            snapshot.node_uid = Some(node_uid);
            snapshot.devices = devices;
        });
        outcomes.push(self.after_change());
        Ok(Progress::of(outcomes))
    }

    fn pace(&self) -> Pace {
        let snapshot = self.snapshot.borrow();
        let attached = snapshot.claims.iter().filter(|claim| claim.state.is_attached()).flat_map(|it| &it.conditions);
        let periods = attached.map(|condition| if condition.is_ready() { POLL_PERIOD } else { EAGER_POLL_PERIOD });
        periods.min().map_or(Pace::Usual, Pace::AgainIn)
    }
}
