//! MultiNetworkPolicy. Each NIC under policy has a table inside its pod, from the compiler of NetworkPolicy.

mod api;
mod enforcer;
mod inputs;
mod peers;
mod reports;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nodeweir_link::Namespace;
use nodeweir_model::dra::Prepared;
use nodeweir_model::policy::NicId;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use self::enforcer::{Enforcer, Locking, WaitingPod};
pub use self::inputs::{examine, examine_while_off};
use self::peers::Peers;
pub use self::reports::{NicReport, Verdicts};
use crate::declaration::FlowsInPods;
use crate::options::Options;
use crate::runtime::{Due, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::Need;

pub const NAME: &str = "dra-policy";
/// How long a new pod waits for our watches to catch up with the kubelet's.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

/// How the other parts of the driver reach the enforcer.
#[derive(Clone)]
pub struct Policing {
    worker: Worker<Enforcer>,
    /// Lets a node without such tables leave the enforcer asleep.
    has_tables: Arc<AtomicBool>,
}

pub fn start(options: &Options, need: watch::Receiver<Need>, runtime: &Runtime, sources: &Sources) -> Result<Policing> {
    let (worker, pending) = runtime.worker(NAME);
    inputs::follow(need, sources, &worker);
    let peers = Peers::new(sources.remote_pods_apart(peers::SOURCE, &worker, |this: &mut Enforcer, listed| {
        this.peers.note_listed(listed);
        Due::NOW
    }));
    let state_dir: PathBuf = options.flags.folders.state_dir.clone();
    let locking = if options.flags.lock_tables { Locking::IfPossible } else { Locking::Never };
    let refusals = reports::refusals(runtime, sources.api.events.clone());
    let enforcer = Enforcer::new(sources.pods.clone(), runtime.health.clone(), peers, refusals, state_dir, locking);
    let has_tables = enforcer.has_tables.clone();
    pending.start(enforcer)?;
    Ok(Policing { worker, has_tables })
}

impl Policing {
    pub fn set_claims(&self, claims: Vec<Prepared>) {
        self.worker.tell(|enforcer| enforcer.set_claims(claims));
    }

    /// Waits until the plan has the rules of the pod's NICs, with all their peers.
    pub async fn await_plan(&self, pod_uid: &str) -> Result<()> {
        let (planned, outcome) = oneshot::channel();
        let waiting_pod = WaitingPod { uid: pod_uid.into(), planned };
        self.worker.tell(|enforcer| enforcer.hold(waiting_pod));
        match timeout(ADMISSION_TIMEOUT, outcome).await {
            Ok(outcome) => Ok(outcome?),
            Err(_) => Err(anyhow!(self.worker.ask(|enforcer| enforcer.why_pods_wait()).await)),
        }
    }

    /// Puts the NIC's policies in force. `link` is its index in the pod, where it is still down. This blocks.
    pub fn protect(&self, nic: NicId, pod: Namespace, link: u32) -> Result<()> {
        self.worker.ask_blocking(move |enforcer| enforcer.protect(&nic, pod, link))?
    }

    /// This and the rest block.
    pub fn reports(&self) -> Vec<NicReport> {
        self.worker.ask_blocking(|enforcer| reports::of_nics(enforcer)).unwrap_or_default()
    }

    pub fn take_flows(&self) -> FlowsInPods {
        if !self.has_tables.load(Relaxed) {
            return FlowsInPods::default();
        }
        self.worker.ask_blocking(reports::take_flows).unwrap_or_default()
    }

    pub fn with_verdicts<T: Send + 'static>(&self, read: impl FnOnce(Verdicts) -> T + Send + 'static) -> Result<T> {
        self.worker.ask_blocking(|enforcer| read(Verdicts(&enforcer.planner)))
    }
}
