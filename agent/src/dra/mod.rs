//! A DRA driver for secondary NICs.
//!
//! The kubelet prepares a claim, which decides and stores everything. The runtime then reports the
//! pod's sandbox through NRI, and the stored plan is carried out in it.

mod attach;
mod driver;
mod inventory;
mod kubelet;
mod nri;
mod parameters;
mod prepare;
mod publisher;
mod store;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
pub use inventory::Device;
use nodeweir_kernel::bpf;
use nodeweir_link::Change;
use nodeweir_model::POD_LINK_PREFIX;
pub use store::{Attachment, Prepared};
use tokio::sync::{Mutex, watch};

use self::driver::Driver;
use self::publisher::Publisher;
use crate::agent::Agent;
use crate::api::{Node, Update};
use crate::features::Feature;
use crate::observe::Sample;
use crate::worker::{Due, Worker};

pub const DRIVER: &str = "dra.nodeweir.io";

pub struct Dra {
    agent: Arc<Agent>,
    driver: Worker<Driver>,
    snapshot: watch::Receiver<Snapshot>,
    nri_connected: AtomicBool,
    /// Held through a prepare or an unprepare, which go to the API server and back.
    turn: Mutex<()>,
}

/// The driver's state as of its last sync.
#[derive(Clone, Default, PartialEq)]
struct Snapshot {
    devices: Vec<Device>,
    claims: Vec<Prepared>,
}

pub fn start(agent: &Arc<Agent>) -> Result<Arc<Dra>> {
    // Claims fail with the reason when their programs cannot load. The other features need not.
    if let Err(error) = bpf::prepare(&agent.options.flags.bpf_dir) {
        tracing::warn!("{error}");
    }
    let (sender, snapshot) = watch::channel(Snapshot::default());
    let driver = Worker::start(agent, Driver::new(agent, sender, Publisher::start(agent)?)?)?;
    let dra =
        Arc::new(Dra { agent: agent.clone(), driver, snapshot, nri_connected: false.into(), turn: Mutex::new(()) });
    tokio::spawn(nri::serve(dra.clone()));
    kubelet::serve(&dra)?;
    let measured = dra.clone();
    agent.metrics.add_source(move || measured.samples());
    Ok(dra)
}

/// With no agent running: returns every claimed NIC to the node, and forgets the claims.
pub fn return_all(state_dir: &Path, bpf_dir: &Path) -> Result<Vec<String>> {
    let path = store::Store::path(state_dir);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let site = attach::Site { state_dir: state_dir.into(), bpf_dir: bpf_dir.into(), hook: bpf::Hook::best() };
    let (_, claims) = store::Store::open(state_dir)?;
    // Collected first, so that one failure does not stop the rest.
    let outcomes: Vec<_> =
        claims.iter().map(|it| site.release(it).map(|()| format!("claim {}/{}", it.namespace, it.name))).collect();
    let returned = outcomes.into_iter().collect::<Result<_>>()?;
    let _ = std::fs::remove_dir(state_dir.join("netns"));
    Ok(std::fs::remove_file(path).map(|()| returned)?)
}

impl Dra {
    pub fn claims(&self) -> Vec<Prepared> {
        self.snapshot.borrow().claims.clone()
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for claim in self.claims() {
            for attachment in &claim.attachments {
                let Some(traffic) = bpf::Guard::traffic(&attachment.pins(&self.agent.options.flags.bpf_dir)) else {
                    continue;
                };
                let packets = |direction, count| {
                    Sample::counter("claim_packets", "Packets of a claimed device", count).by("direction", direction)
                };
                let bytes = |direction, count| {
                    Sample::counter("claim_bytes", "Bytes of a claimed device", count).by("direction", direction)
                };
                let all = [
                    packets("sent", traffic.sent_packets),
                    packets("received", traffic.received_packets),
                    bytes("sent", traffic.sent_bytes),
                    bytes("received", traffic.received_bytes),
                    Sample::counter(
                        "claim_dropped_packets",
                        "Packets from a source that the claim lacks",
                        traffic.dropped_packets,
                    ),
                ];
                samples.extend(all.map(|it| {
                    it.by("namespace", &claim.namespace)
                        .by("claim", &claim.name)
                        .by("request", &attachment.request)
                        .by("device", &attachment.device.name)
                }));
            }
        }
        samples
    }
}

impl Feature for Dra {
    fn node(&self, update: &Update<Node>) {
        if let Update::Set(name, Some(node)) = update
            && name.name() == self.agent.options.node_name
        {
            let node = Some(node.clone());
            self.driver.tell(|driver| Due::when(std::mem::replace(&mut driver.node, node) != driver.node));
        }
    }

    fn link_change(&self, change: &Change) {
        if !matches!(change, Change::Link(link) if link.name.starts_with(POD_LINK_PREFIX)) {
            self.driver.tell(|_| Due::after(Driver::SETTLE));
        }
    }
}
