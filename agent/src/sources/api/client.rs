//! The connection to the API server, and single requests.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Notify;

use super::events::Events;
use super::{configuration, transport};
use crate::options::Options;

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    pub server: hyper::Uri,
    pub events: Events,
    /// Shared by the watches, so that an outage is one line in the log.
    pub(super) is_unreachable: Arc<AtomicBool>,
    /// Makes every open watch start again.
    pub(super) restart_watches: Arc<Notify>,
}

impl Api {
    pub async fn connect(options: &Options) -> Result<Self> {
        let config = configuration::find(options).await?;
        let server = config.cluster_url.clone();
        tracing::info!(%server, "using the API server");
        let client = transport::client(config)?;
        let events = Events::start(client.clone(), &options.node_name);
        Ok(Self { client, server, events, is_unreachable: Arc::default(), restart_watches: Arc::default() })
    }

    /// Fails unless we may list the objects at `path`.
    pub async fn can_list(&self, path: &str) -> Result<()> {
        let request = hyper::Request::get(format!("{path}?limit=1")).body(Vec::new())?;
        call(self.client.request_text(request)).await.map(drop)
    }

    /// Returns a blocking function that resolves the API server's host name.
    pub fn resolver(&self) -> impl FnOnce() -> Vec<SocketAddr> + Send + use<> {
        let port = self.server.port_u16().unwrap_or(if self.server.scheme_str() == Some("http") { 80 } else { 443 });
        let name = format!("{}:{port}", self.server.host().unwrap_or_default());
        move || name.to_socket_addrs().into_iter().flatten().collect()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the API server answers {code}: {message}")]
struct ErrorStatus {
    code: u16,
    message: String,
}

/// Sends one request, with a timeout.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(Duration::from_secs(10), request).await.context("the API server does not answer")? {
        Err(kube::Error::Api(status)) => Err(ErrorStatus { code: status.code, message: status.message }.into()),
        outcome => Ok(outcome?),
    }
}

/// The HTTP status with which a [`call`] failed.
pub fn code<T>(outcome: &Result<T>) -> Option<u16> {
    outcome.as_ref().err()?.downcast_ref().map(|status: &ErrorStatus| status.code)
}
