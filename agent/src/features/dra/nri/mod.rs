//! Learns from the container runtime when a sandbox starts and stops, and holds back containers that lack their NICs.
//!
//! If we are slow or gone, the runtime goes on without us. So to stop a container, we must return an error in time.
//!
//! We never refuse a sandbox. containerd 2 before 2.2.6 and 2.3.3 would keep a record of it, and two such records of
//! one pod stop containerd's next start.

mod frames;
mod wire;

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nodeweir_cni::agent::Sandbox;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tracing::{info, warn};

use self::frames::{Decoder, Frame, PLUGIN, REQUEST, RESPONSE, RUNTIME};
use self::wire::*;
use super::admission::{Admission, Admitted};
use super::lifecycle::Lifecycle;
use crate::runtime::health::Health;
use crate::runtime::{Backoff, Due};

pub const NAME: &str = "dra-nri";
/// Just under the two seconds that the runtime waits for our answer.
const DEADLINE: Duration = Duration::from_millis(1700);
const EVENTS: [i32; 4] = [RUN, STOP, REMOVE, CREATE_CONTAINER];

impl From<PodSandbox> for Sandbox {
    fn from(pod: PodSandbox) -> Self {
        let network =
            pod.linux.unwrap_or_default().namespaces.into_iter().find(|it| it.kind == "network" && !it.path.is_empty());
        let network = network.map(|it| it.path.into());
        Self { id: pod.id, namespace: pod.namespace, pod_name: pod.name, pod_uid: pod.uid, network }
    }
}

pub async fn serve(path: PathBuf, claims: Arc<Lifecycle>, admission: Admission, health: Health) {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        let session = Session {
            claims: &claims,
            admission: &admission,
            health: &health,
            listed: Vec::new(),
            admitted: HashSet::new(),
        };
        let Err(error) = session.run(&path).await;
        if claims.nri_connected.swap(false, Relaxed) {
            backoff.reset();
        }
        let problem = format!("no NRI connection at {}: {error:#}", path.display());
        if backoff.is_new(&problem) {
            warn!("{problem}; no claim is prepared until there is one");
            health.set_unavailable(
                NAME,
                problem,
                "turn on NRI in the runtime, or pass --dra=false (the chart's dra.enabled)",
            );
        }
        backoff.wait().await;
    }
}

struct Session<'a> {
    claims: &'a Lifecycle,
    admission: &'a Admission,
    health: &'a Health,
    /// The sandboxes received so far from a `Synchronize`, which can come in several parts.
    listed: Vec<Sandbox>,
    /// The ids of the sandboxes whose containers need no further question to the API server.
    admitted: HashSet<String>,
}

impl Session<'_> {
    async fn run(mut self, path: &Path) -> Result<Infallible> {
        let mut socket = UnixStream::connect(path).await?;
        let register = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: Register { name: "nodeweir".into(), index: "10".into() }.encode_to_vec(),
        };
        let frame = Frame { connection: RUNTIME, stream: 1, kind: REQUEST, body: register.encode_to_vec() };
        socket.write_all(&frame.encode()).await?;
        let mut decoder = Decoder::default();
        let mut buffer = vec![0; 16 * 1024];
        loop {
            let length = socket.read(&mut buffer).await?;
            ensure!(length > 0, "the runtime closed it");
            for frame in decoder.push(&buffer[..length])? {
                if frame.connection == PLUGIN && frame.kind == REQUEST {
                    let body = self.respond(Request::decode(&*frame.body)?).await.encode_to_vec();
                    socket.write_all(&Frame { kind: RESPONSE, body, ..frame }.encode()).await?;
                } else if let Some(Status { code: 1.., message }) = Response::decode(&*frame.body)?.status {
                    bail!("the runtime refuses us: {message}");
                }
            }
        }
    }

    async fn respond(&mut self, request: Request) -> Response {
        let failure = |code, message| Response { status: Some(Status { code, message }), payload: Vec::new() };
        match self.answer(&request.method, &request.payload).await {
            Ok(Some(payload)) => Response { status: Some(Status { code: 0, message: String::new() }), payload },
            Ok(None) => failure(UNIMPLEMENTED, request.method),
            Err(error) => {
                warn!("{error:#}");
                failure(UNKNOWN, format!("{error:#}"))
            }
        }
    }

    async fn answer(&mut self, method: &str, payload: &[u8]) -> Result<Option<Vec<u8>>> {
        let pod = || PodEvent::decode(payload).map(|event| event.pod);
        let (event, pod) = match method {
            "Configure" => return Ok(Some(Configured { events: mask(EVENTS) }.encode_to_vec())),
            "Synchronize" => return Ok(Some(self.synchronize(Synchronize::decode(payload)?).encode_to_vec())),
            "Shutdown" => return Ok(Some(Vec::new())),
            "StateChange" => StateChange::decode(payload).map(|change| (change.event, change.pod))?,
            "RunPodSandbox" => (RUN, pod()?),
            "StopPodSandbox" => (STOP, pod()?),
            "RemovePodSandbox" => (REMOVE, pod()?),
            "CreateContainer" => (CREATE_CONTAINER, pod()?),
            _ => return Ok(None),
        };
        let sandbox = Sandbox::from(pod.unwrap_or_default());
        match event {
            RUN if !matches!(self.admit(&sandbox).await, Ok(Admitted::Certainly)) => self.admit_until_certain(sandbox),
            CREATE_CONTAINER => drop(self.admit(&sandbox).await?),
            // Ignore errors and timeouts: the driver retries a failed release, and finishes a slow one by itself.
            STOP | REMOVE => {
                self.admitted.remove(&sandbox.id);
                let release = self.claims.driver.worker.ask(move |driver| driver.sandbox_stopped(&sandbox.id));
                let _ = timeout(DEADLINE, release).await;
            }
            _ => {}
        }
        Ok(Some(Vec::new()))
    }

    fn synchronize(&mut self, Synchronize { pods, more }: Synchronize) -> Synchronized {
        self.listed.extend(pods.into_iter().map(Sandbox::from));
        if !more {
            let sandboxes = std::mem::take(&mut self.listed);
            let admission = self.admission.clone();
            let tasks = Handle::current();
            self.claims.driver.worker.tell(move |driver| {
                driver.catch_up(&sandboxes);
                for sandbox in sandboxes.into_iter().filter(|it| it.network.is_some() && admission.may_be_awaited(it)) {
                    tasks.spawn(admission.clone().admit_until_certain(sandbox));
                }
                Due::SOON
            });
            self.claims.nri_connected.store(true, Relaxed);
            self.health.record_sync(NAME, None);
            info!("the container runtime is connected through NRI");
        }
        Synchronized { more }
    }

    async fn admit(&mut self, sandbox: &Sandbox) -> Result<Admitted> {
        if self.admitted.contains(&sandbox.id) && !self.admission.lacks_nics(sandbox) {
            return Ok(Admitted::Certainly);
        }
        let outcome = timeout(DEADLINE, self.admission.admit(sandbox)).await;
        let admitted = outcome.context("attaching the pod's NICs takes too long")??;
        if admitted == Admitted::Certainly {
            self.admitted.insert(sandbox.id.clone());
        }
        Ok(admitted)
    }

    fn admit_until_certain(&self, sandbox: Sandbox) {
        tokio::spawn(self.admission.clone().admit_until_certain(sandbox));
    }
}

fn mask(events: [i32; 4]) -> i32 {
    events.iter().map(|event| 1 << (event - 1)).sum()
}
