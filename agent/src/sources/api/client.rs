//! The connection to the API server.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::client::ConfigExt;
use kube::core::ObjectList;
use nodeweir_objects as objects;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::configuration;
use super::events::Events;
use super::proxy::Proxy;
use super::request::call;
use super::transport::{self, ConnectionMode};
use crate::options::Options;

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    /// For the lists of Services and EndpointSlices, which are most of a start.
    pub(super) bulk_client: kube::Client,
    /// It connects at its first request. A connection has room for only so many watches.
    spare_client: kube::Client,
    pub server: hyper::Uri,
    pub(super) proxy: Option<Proxy>,
    pub events: Events,
    /// Shared by the watches, so that an outage is one line in the log.
    pub(super) is_unreachable: Arc<AtomicBool>,
    /// Makes every open watch start again.
    pub(super) restart_watches: Arc<Notify>,
    /// When a watch has last opened, or brought an event.
    pub(super) last_answer: watch::Sender<Instant>,
    /// Changes when a watch works again after a break. The server may be another by then, with other kinds.
    pub(super) reconnections: watch::Sender<()>,
}

impl Api {
    pub async fn connect(options: &Options) -> Result<Self> {
        let kubeconfig = options.configuration.client_connection.kubeconfig.as_deref();
        Self::open(configuration::find(options).await?, kubeconfig, &options.node_name)
    }

    /// `config` is from `kubeconfig`, if there is one. Events name `instance` as their source.
    pub fn open(config: kube::Config, kubeconfig: Option<&Path>, instance: &str) -> Result<Self> {
        let server = config.cluster_url.clone();
        let proxy = Proxy::find(kubeconfig, &server)?;
        tracing::info!(%server, proxy = proxy.as_ref().map(tracing::field::display), "using the API server");
        let tls = config.rustls_client_config()?;
        let open = |mode| transport::client(config.clone(), tls.clone(), proxy.clone(), mode);
        let client = open(ConnectionMode::Shared)?;
        let bulk_client = open(ConnectionMode::OnePerRequest)?;
        let spare_client = open(ConnectionMode::Shared)?;
        let events = Events::start(client.clone(), instance);
        Ok(Self {
            client,
            bulk_client,
            spare_client,
            server,
            proxy,
            events,
            is_unreachable: Arc::default(),
            restart_watches: Arc::default(),
            last_answer: watch::Sender::new(Instant::now()),
            reconnections: watch::Sender::default(),
        })
    }

    pub(in crate::sources) fn on_second_connection(&self) -> Self {
        Self { client: self.spare_client.clone(), ..self.clone() }
    }

    pub(super) fn note_answer(&self) {
        self.last_answer.send_replace(Instant::now());
    }

    /// Whether the last attempt of a watch found no server.
    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable.load(Relaxed)
    }

    /// Whether there is an object at `path`. Fails unless we may list them.
    pub async fn has_any(&self, path: &str) -> Result<bool> {
        let request = hyper::Request::get(format!("{path}?limit=1")).body(Vec::new())?;
        let list: ObjectList<IgnoredAny> = call(self.client.request(request)).await?;
        Ok(!list.items.is_empty())
    }

    /// Returns those of the `names` that the Node had.
    pub async fn remove_annotations(&self, node: &str, names: &[&str]) -> Result<Vec<String>> {
        let nodes = kube::Api::<objects::Node>::all(self.client.clone());
        let parameters = PatchParams::default();
        let patch = async |names: &[&str]| {
            // In a merge patch, `null` removes the key.
            let annotations: BTreeMap<_, _> = names.iter().map(|name| (name, Value::Null)).collect();
            let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
            call(nodes.patch_status(node, &parameters, &patch)).await
        };
        // An empty patch returns the Node, so we need no right to get it.
        let before = patch(&[]).await.with_context(|| format!("cannot patch Node {node}"))?;
        patch(names).await.with_context(|| format!("cannot patch Node {node}"))?;
        Ok(names.iter().map(ToString::to_string).filter(|name| before.annotations().contains_key(name)).collect())
    }

    /// Returns a blocking function that resolves the host that we connect to: the proxy, or else the API server.
    pub fn resolver(&self) -> impl FnOnce() -> Vec<SocketAddr> + Send + use<> {
        let url = self.proxy.as_ref().map_or(&self.server, |proxy| &proxy.url);
        let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
        let name = format!("{}:{port}", url.host().unwrap_or_default());
        move || name.to_socket_addrs().map(Vec::from_iter).unwrap_or_default()
    }
}
