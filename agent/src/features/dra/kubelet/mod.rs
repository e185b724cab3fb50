//! The gRPC services that the kubelet calls.

mod wire;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{Stream, stream};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::dra::{Attachment, DRIVER, Prepared};
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tracing::{info, warn};

use self::wire::*;
use super::gates;
use super::lifecycle::Lifecycle;
use crate::runtime::health::Health;
use crate::runtime::{Scope, net};

pub const NAME: &str = "dra-kubelet";
/// The kubelet treats a device's health as unknown once our last report is 30 s old.
const HEALTH_PERIOD: Duration = Duration::from_secs(5);

type Reply = hyper::Response<tonic::body::Body>;

pub struct Plugin {
    pub claims: Arc<Lifecycle>,
    pub kubelet_dir: PathBuf,
    pub uses_cdi: bool,
    pub node_name: String,
    pub health: Health,
}

impl Plugin {
    fn service_socket(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER).join("dra.sock")
    }

    /// The name has an `@` because the kubelet sends the path, percent-encoded, as the HTTP/2 `:authority`, where `%`
    /// is valid only before an `@`.
    fn registration_socket(&self) -> PathBuf {
        self.kubelet_dir.join(format!("plugins_registry/{DRIVER}@reg.sock"))
    }

    pub fn remove_sockets(&self) {
        for path in [self.registration_socket(), self.service_socket()] {
            let _ = std::fs::remove_file(path);
        }
    }
}

pub fn serve(plugin: &Arc<Plugin>, scope: &Scope) -> Result<()> {
    // The service socket comes first, since the kubelet dials it as soon as it sees the registration socket.
    for path in [plugin.service_socket(), plugin.registration_socket()] {
        let plugin = plugin.clone();
        scope.task(net::serve_unix(net::listen_unix(&path)?, move |stream| {
            let plugin = plugin.clone();
            let service = hyper::service::service_fn(move |request| route(plugin.clone(), request));
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service)
        }));
    }
    Ok(())
}

async fn route(plugin: Arc<Plugin>, request: hyper::Request<Incoming>) -> Result<Reply, Infallible> {
    let plugin = &plugin;
    Ok(match request.uri().path() {
        "/pluginregistration.Registration/GetInfo" => unary(request, |()| async { info(plugin) }).await,
        "/pluginregistration.Registration/NotifyRegistrationStatus" => {
            unary(request, |status| async { registered(plugin, status) }).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources" => {
            unary(request, |claims| prepare(plugin, claims)).await
        }
        "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources" => {
            unary(request, |claims| unprepare(plugin, claims)).await
        }
        "/v1alpha1.DRAResourceHealth/NodeWatchResources" | "/v1.DRAResourceHealth/NodeWatchResources" => {
            let watch = tower::service_fn(|_: Request<()>| async { Ok(Response::new(health(plugin.clone()))) });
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

fn info(plugin: &Plugin) -> PluginInfo {
    PluginInfo {
        kind: "DRAPlugin".into(),
        name: DRIVER.into(),
        endpoint: plugin.service_socket().display().to_string(),
        supported_versions: ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"]
            .map(Into::into)
            .into(),
    }
}

fn registered(plugin: &Plugin, RegistrationStatus { registered, error }: RegistrationStatus) {
    if registered {
        info!("the kubelet has registered the DRA driver");
        plugin.health.record_sync(NAME, None);
    } else {
        // Every kubelet before 1.34 refuses, which must not keep the agent from being ready. It asks again by itself.
        let problem = format!("the kubelet refuses the DRA driver, which needs Kubernetes 1.34: {error}");
        warn!("{problem}");
        plugin.health.set_unavailable(
            NAME,
            problem,
            "upgrade the kubelet, or pass --dra=false (the chart's dra.enabled)",
        );
    }
}

async fn prepare(plugin: &Plugin, Claims { claims }: Claims) -> PrepareResponse {
    let devices = |prepared: Prepared| {
        let cdi_devices =
            |request: &str| vec![gates::cdi_device(&prepared.uid), gates::request_device(&prepared.uid, request)];
        let device = |attachment: &Attachment| Device {
            request_names: vec![attachment.main_request().into()],
            pool: plugin.node_name.clone(),
            name: attachment.device.name.clone(),
            cdi_devices: if plugin.uses_cdi { cdi_devices(attachment.main_request()) } else { Vec::new() },
            share_id: attachment.share_id.clone(),
        };
        PreparedClaim { devices: prepared.attachments.iter().map(device).collect(), error: String::new() }
    };
    let mut response = PrepareResponse::default();
    for claim in claims {
        let result = match plugin.claims.prepare(&claim.namespace, &claim.name, &claim.uid).await {
            Ok(prepared) => devices(prepared),
            Err(error) => PreparedClaim { devices: Vec::new(), error: log_failure("prepare", &claim, &error) },
        };
        response.claims.insert(claim.uid, result);
    }
    response
}

async fn unprepare(plugin: &Plugin, Claims { claims }: Claims) -> UnprepareResponse {
    let mut response = UnprepareResponse::default();
    for claim in claims {
        let error = match plugin.claims.unprepare(&claim.uid).await {
            Ok(()) => String::new(),
            Err(error) => log_failure("unprepare", &claim, &error),
        };
        response.claims.insert(claim.uid, UnpreparedClaim { error });
    }
    response
}

fn log_failure(verb: &str, claim: &Claim, error: &anyhow::Error) -> String {
    let problem = format!("{error:#}");
    warn!(claim = format!("{}/{}", claim.namespace, claim.name), ?problem, "cannot {verb} a claim");
    problem
}

fn health(plugin: Arc<Plugin>) -> impl Stream<Item = Result<HealthReport, Status>> + Send {
    let mut snapshot = plugin.claims.driver.snapshot.clone();
    snapshot.mark_changed();
    stream::unfold((plugin, snapshot), |(plugin, mut snapshot)| async move {
        let _ = tokio::time::timeout(HEALTH_PERIOD, snapshot.changed()).await;
        let device = |device: &nodeweir_model::dra::Device| DeviceHealth {
            device: Some(DeviceIdentifier { pool: plugin.node_name.clone(), name: device.name.clone() }),
            health: if device.lost_carrier { UNHEALTHY } else { HEALTHY },
            last_updated: Timestamp::now().as_second(),
            message: if device.lost_carrier { "no carrier" } else { "" }.into(),
        };
        let devices = snapshot.borrow().devices.iter().map(device).collect();
        Some((Ok(HealthReport { devices }), (plugin, snapshot)))
    })
}
