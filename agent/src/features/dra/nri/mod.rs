//! Learns from the container runtime when a sandbox starts and stops.
//!
//! If we are slow or gone, the runtime starts the pod without us. To stop a pod, we must return an error in time.

mod frames;
mod wire;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tracing::{info, warn};

use self::frames::{Decoder, Frame, PLUGIN, REQUEST, RESPONSE, RUNTIME};
use self::wire::*;
use super::claim::Sandbox;
use super::lifecycle::Lifecycle;
use crate::runtime::health::Health;
use crate::runtime::{Backoff, Due};

pub const NAME: &str = "dra-nri";
/// Just under the two seconds that the runtime waits for our answer.
const DEADLINE: Duration = Duration::from_millis(1700);
const API_DEADLINE: Duration = Duration::from_millis(500);

impl From<PodSandbox> for Sandbox {
    fn from(pod: PodSandbox) -> Self {
        let network =
            pod.linux.unwrap_or_default().namespaces.into_iter().find(|it| it.kind == "network" && !it.path.is_empty());
        Self { id: pod.id, namespace: pod.namespace, pod_uid: pod.uid, network: network.map(|it| it.path.into()) }
    }
}

pub async fn serve(path: PathBuf, claims: Arc<Lifecycle>, health: Health) {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        let Err(error) = Session { claims: &claims, health: &health, listed: Vec::new() }.run(&path).await;
        if claims.nri_connected.swap(false, Relaxed) {
            backoff.reset();
        }
        let problem = format!("no NRI connection at {}: {error:#}", path.display());
        if backoff.is_new(&problem) {
            warn!("{problem}; no claim is prepared until there is one");
            health.set_unavailable(NAME, problem);
        }
        backoff.wait().await;
    }
}

struct Session<'a> {
    claims: &'a Arc<Lifecycle>,
    health: &'a Health,
    /// The sandboxes received so far from a `Synchronize`, which can come in several parts.
    listed: Vec<Sandbox>,
}

impl Session<'_> {
    async fn run(mut self, path: &Path) -> Result<Infallible> {
        let mut socket = UnixStream::connect(path).await?;
        let register = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".into(),
            method: "RegisterPlugin".into(),
            payload: Register { name: "nodeweir".into(), index: "10".into() }.encode_to_vec(),
        };
        socket
            .write_all(
                &Frame { connection: RUNTIME, stream: 1, kind: REQUEST, body: register.encode_to_vec() }.encode(),
            )
            .await?;
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 16 * 1024]);
        loop {
            let length = socket.read(&mut buffer).await?;
            ensure!(length > 0, "the runtime closed it");
            for frame in decoder.push(&buffer[..length])? {
                if (frame.connection, frame.kind) == (PLUGIN, REQUEST) {
                    let body = self.respond(Request::decode(&*frame.body)?).await.encode_to_vec();
                    socket.write_all(&Frame { kind: RESPONSE, body, ..frame }.encode()).await?;
                } else if let Some(Status { code: 1.., message }) = Response::decode(&*frame.body)?.status {
                    bail!("the runtime refuses us: {message}");
                }
            }
        }
    }

    async fn respond(&mut self, request: Request) -> Response {
        let (code, message, payload) = match self.answer(&request.method, &request.payload).await {
            Ok(Some(payload)) => (0, String::new(), payload),
            Ok(None) => (UNIMPLEMENTED, request.method, Vec::new()),
            Err(error) => {
                warn!("{error:#}");
                (UNKNOWN, format!("{error:#}"), Vec::new())
            }
        };
        Response { status: Some(Status { code, message }), payload }
    }

    async fn answer(&mut self, method: &str, payload: &[u8]) -> Result<Option<Vec<u8>>> {
        let pod = || PodEvent::decode(payload).map(|event| event.pod);
        let (event, pod) = match method {
            "Configure" => return Ok(Some(Configured { events: 0b111 }.encode_to_vec())),
            "Synchronize" => return Ok(Some(self.synchronize(Synchronize::decode(payload)?).encode_to_vec())),
            "Shutdown" => return Ok(Some(Vec::new())),
            "StateChange" => StateChange::decode(payload).map(|change| (change.event, change.pod))?,
            "RunPodSandbox" => (RUN, pod()?),
            "StopPodSandbox" => (STOP, pod()?),
            "RemovePodSandbox" => (REMOVE, pod()?),
            _ => return Ok(None),
        };
        let pod = pod.unwrap_or_default();
        match event {
            RUN => timeout(DEADLINE, self.started(pod.into()))
                .await
                .context("attaching the pod's NICs takes too long")??,
            // Ignore errors and timeouts: the driver retries a failed release, and finishes a slow one by itself.
            STOP | REMOVE => {
                drop(timeout(DEADLINE, self.claims.driver.ask(move |driver| driver.sandbox_stopped(&pod.id))).await)
            }
            _ => {}
        }
        Ok(Some(Vec::new()))
    }

    fn synchronize(&mut self, Synchronize { pods, more }: Synchronize) -> Synchronized {
        self.listed.extend(pods.into_iter().map(Sandbox::from));
        if !more {
            let (sandboxes, claims, tasks) = (std::mem::take(&mut self.listed), self.claims.clone(), Handle::current());
            self.claims.driver.tell(move |driver| {
                driver.catch_up(&sandboxes);
                sandboxes.into_iter().for_each(|sandbox| drop(tasks.spawn(claims.clone().check_later(sandbox))));
                Due::SOON
            });
            self.claims.nri_connected.store(true, Relaxed);
            self.health.record(NAME, true, None);
            info!("the container runtime is connected through NRI");
        }
        Synchronized { more }
    }

    async fn started(&self, sandbox: Sandbox) -> Result<()> {
        // Pods with no claims must start even when the API server or the driver is slow.
        if !timeout(API_DEADLINE, self.claims.check_new_sandbox(&sandbox)).await.unwrap_or(Ok(false))? {
            tokio::spawn(self.claims.clone().check_later(sandbox.clone()));
        }
        if self.claims.all().iter().all(|claim| claim.pod_uid != sandbox.pod_uid) {
            return Ok(());
        }
        self.claims.attach(sandbox).await
    }
}
