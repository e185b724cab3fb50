//! The gRPC services that the kubelet calls.

mod wire;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use futures_util::{Stream, stream};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use k8s_openapi::jiff::Timestamp;
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tracing::{info, warn};

use self::wire::*;
use super::{DRIVER, Dra, Prepared};
use crate::net;
use crate::worker::Due;

const NAME: &str = "dra-kubelet";
/// Also how soon a NIC inside a pod is seen to lose its carrier. The kubelet doubts a report after 30 s.
const HEALTH_PERIOD: Duration = Duration::from_secs(5);

type Reply = hyper::Response<tonic::body::Body>;

fn service_socket(dra: &Dra) -> PathBuf {
    dra.agent.options.flags.dra.kubelet_dir.join("plugins").join(DRIVER).join("dra.sock")
}

/// The kubelet sends this path, percent-encoded, as the `:authority`, where `%` is valid only before an `@`.
fn registration_socket(dra: &Dra) -> PathBuf {
    dra.agent.options.flags.dra.kubelet_dir.join(format!("plugins_registry/{DRIVER}@reg.sock"))
}

pub fn serve(dra: &Arc<Dra>) -> Result<()> {
    // In this order, since the kubelet dials the first as soon as it sees the second.
    for path in [service_socket(dra), registration_socket(dra)] {
        let dra = dra.clone();
        net::serve_unix(&path, move |stream| {
            let dra = dra.clone();
            let service = hyper::service::service_fn(move |request| route(dra.clone(), request));
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service)
        })?;
    }
    let dra = dra.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(HEALTH_PERIOD).await;
            let in_use = dra.snapshot.borrow().claims.iter().any(|claim| claim.attached);
            dra.driver.tell(move |_| Due::when(in_use));
        }
    });
    Ok(())
}

impl Dra {
    /// Before an exit: no more claims are prepared, and those that were get a moment to meet their sandboxes.
    pub async fn wind_down(&self) {
        self.nri_connected.store(false, Ordering::Relaxed);
        for path in [registration_socket(self), service_socket(self)] {
            let _ = std::fs::remove_file(path);
        }
        let mut snapshot = self.snapshot.clone();
        let settled =
            snapshot.wait_for(|it| it.claims.iter().all(|claim| claim.attached || claim.attachments.is_empty()));
        let _ = tokio::time::timeout(Duration::from_secs(3), settled).await;
    }
}

async fn route(dra: Arc<Dra>, request: hyper::Request<Incoming>) -> Result<Reply, Infallible> {
    let dra = &dra;
    Ok(match request.uri().path() {
        "/pluginregistration.Registration/GetInfo" => unary(request, |()| async { info(dra) }).await,
        "/pluginregistration.Registration/NotifyRegistrationStatus" => {
            unary(request, |status| async { registered(dra, status) }).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources" => {
            unary(request, |claims| prepare(dra, claims)).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources" => {
            unary(request, |claims| unprepare(dra, claims)).await
        }
        "/v1alpha1.DRAResourceHealth/NodeWatchResources" | "/v1.DRAResourceHealth/NodeWatchResources" => {
            let watch = tower::service_fn(|_: Request<()>| async { Ok(Response::new(health(dra.clone()))) });
            Grpc::new(ProstCodec::default()).server_streaming(watch, request).await
        }
        other => Status::unimplemented(other).into_http(),
    })
}

async fn unary<Q, A, F>(request: hyper::Request<Incoming>, answer: impl Fn(Q) -> F) -> Reply
where
    Q: prost::Message + Default + 'static,
    A: prost::Message + 'static,
    F: Future<Output = A>,
{
    let service = tower::service_fn(|question: Request<Q>| {
        let answer = answer(question.into_inner());
        async { Ok(Response::new(answer.await)) }
    });
    Grpc::new(ProstCodec::default()).unary(service, request).await
}

fn info(dra: &Dra) -> PluginInfo {
    PluginInfo {
        kind: "DRAPlugin".into(),
        name: DRIVER.into(),
        endpoint: service_socket(dra).display().to_string(),
        supported_versions: vec!["v1.DRAPlugin".into(), "v1alpha1.DRAResourceHealth".into()],
    }
}

fn registered(dra: &Dra, RegistrationStatus { registered, error }: RegistrationStatus) {
    let problem = (!registered).then(|| format!("the kubelet refuses the DRA driver: {error}"));
    match &problem {
        Some(problem) => warn!("{problem}"),
        None => info!("the kubelet has registered the DRA driver"),
    }
    dra.agent.health.record(NAME, registered, problem);
}

async fn prepare(dra: &Dra, Claims { claims }: Claims) -> PrepareResponse {
    let devices = |prepared: Prepared| {
        let device = |attachment: super::Attachment| Device {
            request_names: attachment.request.split('/').take(1).map(Into::into).collect(),
            pool: dra.agent.options.node_name.clone(),
            name: attachment.device.name,
            share_id: attachment.share_id,
        };
        PreparedClaim { devices: prepared.attachments.into_iter().map(device).collect(), error: String::new() }
    };
    let mut response = PrepareResponse::default();
    for claim in claims {
        let outcome = dra.prepare(&claim.namespace, &claim.name, &claim.uid).await;
        let failed = |error| PreparedClaim { devices: Vec::new(), error: complain("prepare", &claim, &error) };
        response.claims.insert(claim.uid.clone(), outcome.map_or_else(failed, devices));
    }
    response
}

async fn unprepare(dra: &Dra, Claims { claims }: Claims) -> UnprepareResponse {
    let mut response = UnprepareResponse::default();
    for claim in claims {
        let error = dra.unprepare(&claim.uid).await.err().map(|error| complain("unprepare", &claim, &error));
        response.claims.insert(claim.uid, UnpreparedClaim { error: error.unwrap_or_default() });
    }
    response
}

fn complain(verb: &str, claim: &Claim, error: &anyhow::Error) -> String {
    let problem = format!("{error:#}");
    warn!(claim = format!("{}/{}", claim.namespace, claim.name), ?problem, "cannot {verb} a claim");
    problem
}

fn health(dra: Arc<Dra>) -> impl Stream<Item = Result<HealthReport, Status>> + Send {
    let mut snapshot = dra.snapshot.clone();
    snapshot.mark_changed();
    stream::unfold((dra, snapshot), |(dra, mut snapshot)| async move {
        let _ = tokio::time::timeout(HEALTH_PERIOD, snapshot.changed()).await;
        let device = |device: &super::Device| DeviceHealth {
            device: Some(DeviceIdentifier { pool: dra.agent.options.node_name.clone(), name: device.name.clone() }),
            health: if device.lost_carrier { UNHEALTHY } else { HEALTHY },
            last_updated: Timestamp::now().as_second(),
            message: if device.lost_carrier { "no carrier" } else { "" }.into(),
        };
        let devices = snapshot.borrow().devices.iter().map(device).collect();
        Some((Ok(HealthReport { devices }), (dra, snapshot)))
    })
}
