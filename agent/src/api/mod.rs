//! The API server. Its objects become model types here, and nowhere else.

mod claims;
mod client;
mod convert;
mod cursor;
mod events;
mod leases;
mod list;
mod objects;
mod policies;
mod resource_slices;
mod roster;
mod transport;
mod watch;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use kube::api::WatchParams;
use nodeweir_model::services::{Conflict, Name, Service};

pub use claims::{Allocation, Claim, Consumer};
pub use convert::{Node, TimedSlice};
pub use events::Kind;
pub use roster::Update;

use crate::options::Options;

pub struct Api {
    client: kube::Client,
    server: String,
    node_name: String,
    events: events::Events,
    /// Shared by the watches, so that an outage is one line in the log.
    unreachable: Arc<AtomicBool>,
}

impl Api {
    pub async fn connect(options: &Options) -> Result<Self> {
        let config = client::configure(options).await?;
        let server = config.cluster_url.to_string();
        tracing::info!(server, "using the API server");
        let client = transport::client(config)?;
        let node_name = options.node_name.clone();
        Ok(Self {
            events: events::Events::start(client.clone(), &node_name),
            client,
            server,
            node_name,
            unreachable: Arc::default(),
        })
    }

    /// What the server's name resolves to. This blocks.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let resolve = |url: hyper::Uri| {
            let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
            format!("{}:{port}", url.host()?).to_socket_addrs().ok()
        };
        self.server.parse().ok().and_then(resolve).into_iter().flatten().collect()
    }

    pub fn watch_services(&self, deliver: impl FnMut(Update<Service>) + Send + 'static) {
        let ours =
            WatchParams::default().labels("!service.kubernetes.io/service-proxy-name").fields("spec.clusterIP!=None");
        self.watch(ours, convert::service, deliver);
    }

    pub fn watch_service(&self, name: &Name, deliver: impl FnMut(Update<Service>) + Send + 'static) {
        let fields = format!("metadata.namespace={},metadata.name={}", name.namespace(), name.name());
        self.watch(WatchParams::default().fields(&fields), convert::service, deliver);
    }

    pub fn watch_slices(&self, deliver: impl FnMut(Update<TimedSlice>) + Send + 'static) {
        self.watch_some_slices(WatchParams::default().labels("!service.kubernetes.io/headless"), deliver);
    }

    pub fn watch_slices_of(&self, service: &Name, deliver: impl FnMut(Update<TimedSlice>) + Send + 'static) {
        let theirs = WatchParams::default()
            .fields(&format!("metadata.namespace={}", service.namespace()))
            .labels(&format!("{}={}", convert::SERVICE_NAME, service.name()));
        self.watch_some_slices(theirs, deliver);
    }

    fn watch_some_slices(&self, selectors: WatchParams, deliver: impl FnMut(Update<TimedSlice>) + Send + 'static) {
        let node_name = self.node_name.clone();
        self.watch(selectors, move |slice, problems| convert::slice(slice, &node_name, problems), deliver);
    }

    pub fn watch_service_ranges(&self, deliver: impl FnMut(Update<Vec<IpNet>>) + Send + 'static) {
        self.watch(WatchParams::default(), convert::service_ranges, deliver);
    }

    /// This Node, or `all`.
    pub fn watch_nodes(&self, all: bool, deliver: impl FnMut(Update<Node>) + Send + 'static) {
        let own = WatchParams::default().fields(&format!("metadata.name={}", self.node_name));
        self.watch(if all { WatchParams::default() } else { own }, convert::node, deliver);
    }

    /// Fails unless we may list the objects at `path`.
    pub async fn can_list(&self, path: &str) -> Result<()> {
        let request = hyper::Request::get(format!("{path}?limit=1")).body(Vec::new())?;
        call(self.client.request_text(request)).await.map(drop)
    }

    pub fn announce_start(&self) {
        self.events.starting(&self.node_name);
    }

    pub fn report_refusal(&self, kind: Kind, refusal: &nodeweir_model::Refusal) {
        self.events.refusal(kind, refusal);
    }

    pub fn report_conflict(&self, conflict: &Conflict) {
        self.events.conflict(conflict);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the API server answers {code}: {message}")]
struct Refusal {
    code: u16,
    message: String,
}

/// One request, which must not hang.
async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(Duration::from_secs(10), request).await.context("the API server does not answer")? {
        Err(kube::Error::Api(status)) => Err(Refusal { code: status.code, message: status.message }.into()),
        outcome => Ok(outcome?),
    }
}

fn code<T>(outcome: &Result<T>) -> Option<u16> {
    outcome.as_ref().err()?.downcast_ref().map(|refusal: &Refusal| refusal.code)
}
