//! The one owner of prepared claims and of their devices.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use glob::Pattern;
use nodeweir_link::{Change, Netlink};
use nodeweir_model::POD_LINK_PREFIX;
use tokio::sync::watch;
use tracing::{info, warn};

use super::api::{Claim, Consumer};
use super::attach::Attacher;
use super::claim::{Prepared, Sandbox};
use super::inventory::{self, Device};
use super::parameters::{Mode, Parameters};
use super::plan::plan;
use super::publisher::Publisher;
use super::state::State;
use super::store::Store;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::{Node, queries};

pub const NAME: &str = "dra";
/// Gives a new veth time to get the host route by which we recognise it as a pod's.
const SETTLE: Duration = Duration::from_millis(250);
/// How often we poll the carrier of NICs inside pods, for which we get no link events.
const CARRIER_PERIOD: Duration = Duration::from_secs(5);

/// The driver's state as of its last sync.
#[derive(Clone, Default, PartialEq)]
pub struct Snapshot {
    pub devices: Vec<Device>,
    pub claims: Vec<Prepared>,
}

pub struct Driver {
    attacher: Attacher,
    pub store: Store,
    netlink: Netlink,
    /// If there are any, only links that match one are offered.
    link_patterns: Vec<Pattern>,
    pub node: Option<Node>,
    snapshot: watch::Sender<Snapshot>,
    publisher: Worker<Publisher>,
}

pub fn start(
    node_name: &str,
    attacher: Attacher,
    store: Store,
    link_patterns: Vec<Pattern>,
    publisher: Worker<Publisher>,
    runtime: &Runtime,
    sources: &mut Sources,
) -> Result<(Worker<Driver>, watch::Receiver<Snapshot>)> {
    let (worker, pending) = runtime.worker(NAME);
    sources.follow(queries::own_node(node_name), &worker, |this: &mut Driver, _, node| {
        Due::soon_if(node.is_some() && std::mem::replace(&mut this.node, node) != this.node)
    });
    let told = worker.clone();
    sources.on_link_change(move |change| {
        if !matches!(change, Change::Link(link) if link.name.starts_with(POD_LINK_PREFIX)) {
            told.tell(|_| Due::Within(SETTLE));
        }
    });
    let (snapshot, receiver) =
        watch::channel(Snapshot { devices: Vec::new(), claims: store.claims().cloned().collect() });
    pending.start(Driver {
        attacher,
        store,
        netlink: Netlink::open()?,
        link_patterns,
        node: None,
        snapshot,
        publisher,
    })?;
    Ok((worker, receiver))
}

impl Driver {
    pub fn reserve(&mut self, claim: &Claim, parameters: &[Parameters]) -> Result<Prepared> {
        let devices = self.devices()?;
        let others: Vec<_> = self.store.claims().filter(|other| other.uid != claim.uid).collect();
        let prepared = plan(claim, parameters, &devices, &others, &mut self.netlink)?;
        self.save(prepared.clone()).map(|()| prepared)
    }

    pub fn save(&mut self, claim: Prepared) -> Result<()> {
        self.store.save(claim).map(|()| self.announce())
    }

    fn set_state(&mut self, claim: &mut Prepared, state: State) -> Result<()> {
        claim.state = state;
        self.save(claim.clone())
    }

    pub fn forget(&mut self, uid: &str) -> Result<()> {
        self.store.remove(uid).map(|()| self.announce())
    }

    /// Brings the claim's devices back to the node.
    pub fn release(&mut self, uid: &str) -> Result<Option<Prepared>> {
        let Some(mut claim) = self.store.get(uid).cloned() else { return Ok(None) };
        let after = match claim.state.clone() {
            State::Leasing | State::Prepared | State::Failed { .. } => return Ok(Some(claim)),
            State::Attached { sandbox } => {
                self.set_state(&mut claim, State::InTransit { sandbox }).map(|()| State::Prepared)?
            }
            State::InTransit { .. } => State::Prepared,
            State::RollingBack { cause, .. } => State::Failed { cause },
        };
        self.attacher.release(&claim)?;
        self.set_state(&mut claim, after)?;
        info!(%claim, "took back the claim's devices");
        Ok(Some(claim))
    }

    pub fn hand_over(&mut self, uid: &str, next_consumer: Consumer) -> Result<()> {
        let Consumer { uid: pod_uid, name: pod_name, .. } = next_consumer;
        self.release(uid)?.map_or(Ok(()), |claim| self.save(Prepared { pod_uid, pod_name, ..claim }))
    }

    fn uids(&self, wanted: impl Fn(&Prepared) -> bool) -> Vec<String> {
        self.store.claims().filter(|claim| wanted(claim)).map(|claim| claim.uid.clone()).collect()
    }

    pub fn sandbox_started(&mut self, sandbox: &Sandbox) -> Result<()> {
        let (id, attached) = (|| sandbox.id.clone(), State::Attached { sandbox: sandbox.id.clone() });
        for uid in self.uids(|it| it.pod_uid == sandbox.pod_uid && it.state != attached && !it.attachments.is_empty()) {
            let Some(mut claim) = self.release(&uid)? else { continue };
            ensure!(claim.state != State::Leasing, "claim {claim}: its addresses are not leased yet");
            self.set_state(&mut claim, State::InTransit { sandbox: id() })?;
            let outcome = match &sandbox.network {
                Some(path) => self.confirm(&claim).and_then(|()| self.attacher.attach(&claim, path)),
                None => Err(anyhow!("the pod uses the node's network")),
            };
            if let Err(error) = outcome {
                self.set_state(&mut claim, State::RollingBack { sandbox: id(), cause: format!("{error:#}") })?;
                self.release(&uid)?;
                bail!("claim {claim}: {error:#}");
            }
            self.set_state(&mut claim, attached.clone())?;
            info!(%claim, "attached the claim's devices");
        }
        Ok(())
    }

    /// Checks that each device is still the prepared NIC. After a reboot its name may be another's, even the uplink's.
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
        Ok(inventory::offered(&mut self.netlink, addresses, &self.link_patterns)?)
    }

    pub fn sandbox_stopped(&mut self, id: &str) -> Result<()> {
        self.uids(|claim| claim.state.sandbox() == Some(id)).iter().try_for_each(|uid| self.release(uid).map(drop))
    }

    /// Handles the sandboxes that started or stopped while NRI was disconnected.
    pub fn catch_up(&mut self, sandboxes: &[Sandbox]) {
        let live: Vec<_> = sandboxes.iter().filter(|it| it.is_alive()).collect();
        let vanished = self.uids(|claim| claim.state.sandbox().is_some_and(|id| live.iter().all(|it| it.id != id)));
        let mut outcomes: Vec<_> = vanished.iter().map(|uid| self.release(uid).map(drop)).collect();
        outcomes.extend(live.into_iter().map(|sandbox| self.sandbox_started(sandbox)));
        outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
    }

    /// A NIC that has moved into a pod is still offered as it was, except that its carrier is read anew.
    fn devices(&mut self) -> Result<Vec<Device>> {
        ensure!(self.node.is_some(), "the Node is not known yet");
        let offered = self.offered()?;
        let mut devices: BTreeMap<_, _> = offered.into_iter().map(|device| (device.name.clone(), device)).collect();
        for claim in self.store.claims().filter(|claim| claim.state.sandbox().is_some()) {
            for attachment in claim.attachments.iter().filter(|attachment| attachment.mode == Mode::Move) {
                let lost_carrier = claim.state.is_attached()
                    && self.attacher.inside(claim, attachment).is_none_or(|link| link.up && !link.carrier);
                devices.insert(attachment.device.name.clone(), Device { lost_carrier, ..attachment.device.clone() });
            }
        }
        Ok(devices.into_values().collect())
    }

    fn announce(&mut self) {
        let claims: Vec<_> = self.store.claims().cloned().collect();
        self.snapshot.send_modify(|snapshot| snapshot.claims.clone_from(&claims));
        self.publisher.tell(|publisher| publisher.set_claims(claims));
    }
}

impl Reconciler for Driver {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let Some(node_uid) = self.node.as_ref().map(|node| node.uid.clone()) else { return Ok(Progress::Waiting) };
        let unfinished = self.uids(|claim| claim.state.sandbox().is_some() && !claim.state.is_attached());
        let problems =
            unfinished.iter().filter_map(|uid| self.release(uid).err()).map(|error| format!("{error:#}")).collect();
        let devices = self.devices()?;
        self.snapshot.send_if_modified(|snapshot| std::mem::replace(&mut snapshot.devices, devices.clone()) != devices);
        let claims = self.store.claims().cloned().collect();
        self.publisher.tell(|publisher| {
            publisher.set_devices(node_uid, devices);
            publisher.set_claims(claims)
        });
        Ok(Progress::Done(problems))
    }

    fn pace(&self) -> Pace {
        if self.store.claims().any(|claim| claim.state.is_attached()) {
            Pace::AgainIn(CARRIER_PERIOD)
        } else {
            Pace::Usual
        }
    }
}

#[test]
fn a_nic_comes_back_after_a_failed_attach_and_after_its_sandbox() {
    use nodeweir_lab::Host;

    let (lab, runtime) = Runtime::in_lab();
    let flags = format!("--state-dir={} --bpf-dir={}", lab.path("state").display(), lab.path("bpf").display());
    let flags = crate::options::Options::from_flags(&flags).unwrap().flags;
    nodeweir_kernel::bpf::prepare(&flags.folders.bpf_dir).unwrap();
    let mut driver = Driver {
        store: Store::open(&flags.folders.state_dir).unwrap(),
        attacher: Attacher { hook: flags.bpf_hook(), folders: flags.folders },
        netlink: Netlink::open().unwrap(),
        link_patterns: Vec::new(),
        node: Some(Node::default()),
        snapshot: watch::Sender::default(),
        publisher: runtime.worker("test").0,
    };
    let [clashing, good] = ["clashing", "good"].map(Host::bare);
    lab.router.ip("link add spare type veth peer name wire");
    clashing.ip("link add net1 type bridge");
    let claim = Claim {
        uid: "claim".into(),
        consumers: vec![Consumer { is_pod: true, name: "web".into(), uid: "pod".into() }],
        allocations: vec![super::api::Allocation { device: "spare".into(), ..Default::default() }],
        ..Claim::default()
    };
    let sandbox = |host: &Host| Sandbox {
        id: host.name.clone(),
        namespace: String::new(),
        pod_uid: "pod".into(),
        network: Some(host.path()),
    };
    let state = |driver: &Driver| driver.store.get("claim").unwrap().state.clone();
    let is_on_node = || lab.router.try_sh("ip link show spare").is_ok();

    assert_eq!(driver.reserve(&claim, &[Parameters::default()]).unwrap().state, State::Prepared);
    driver.sandbox_started(&sandbox(&clashing)).unwrap_err();
    assert!(matches!(state(&driver), State::Failed { cause } if cause.contains("already has a link")) && is_on_node());
    driver.sandbox_started(&sandbox(&good)).unwrap();
    assert_eq!((state(&driver), is_on_node()), (State::Attached { sandbox: "good".into() }, false));
    driver.sandbox_stopped("good").unwrap();
    assert_eq!((state(&driver), is_on_node()), (State::Prepared, true));
}
