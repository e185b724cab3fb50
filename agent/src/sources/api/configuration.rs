//! Finds the API server without the `kubernetes` ClusterIP, which does not work until we program it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use tracing::warn;

use crate::options::Options;

/// Where each distribution keeps the kubelet's kubeconfig.
const KUBELET_CONFIGS: [&str; 11] = [
    "etc/kubernetes/kubelet.conf", // kubeadm
    "etc/kubernetes/kubelet-kubeconfig",
    "etc/kubernetes/kubeconfig",
    "var/lib/kubelet/kubeconfig",                           // EKS, AKS and GKE
    "etc/kubernetes/kubelet/kubeconfig",                    // Bottlerocket
    "etc/kubernetes/kubeconfig-kubelet",                    // Talos
    "var/lib/rancher/k3s/agent/kubelet.kubeconfig",         // k3s
    "var/lib/rancher/rke2/agent/kubelet.kubeconfig",        // RKE2
    "run/k0s/nllb/kubeconfig.yaml",                         // k0s with node-local load balancing
    "var/lib/k0s/kubelet.conf",                             // k0s
    "var/snap/microk8s/current/credentials/kubelet.config", // MicroK8s
];

/// The chart's init container leaves the kubelet's address here, so that the agent need not see the node's secrets.
pub const SAVED_ADDRESS: &str = "/run/api-server/address";

pub async fn find(options: &Options) -> Result<Config> {
    let master = match options.flags.master.as_deref() {
        None | Some("") => None,
        Some(url) => Some(url_of(url).with_context(|| format!("--master: {url:?} is not a URL"))?),
    };
    let mut config = match (&options.configuration.client_connection.kubeconfig, &master) {
        (Some(path), _) => from_file(path).await?,
        (None, Some(url)) => Config::incluster().unwrap_or_else(|_| Config::new(url.clone())),
        (None, None) => in_cluster(options)?,
    };
    if let Some(url) = master {
        config.cluster_url = url;
    }
    Ok(config)
}

/// For a program that may use the ClusterIP, since no Service depends on it.
pub async fn of_ordinary_pod(kubeconfig: Option<&Path>) -> Result<Config> {
    match kubeconfig {
        Some(path) => from_file(path).await,
        None => of_pod(),
    }
}

async fn from_file(path: &Path) -> Result<Config> {
    let read =
        async { Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await };
    read.await.map_err(|error| anyhow!("cannot use kubeconfig {}: {error}", path.display()))
}

fn of_pod() -> Result<Config> {
    Config::incluster().map_err(|error| anyhow!("not running in a pod ({error}); pass --kubeconfig"))
}

fn in_cluster(options: &Options) -> Result<Config> {
    let mut config = of_pod()?;
    // The kubelet sets both to the ClusterIP, so a difference is the user's choice of address.
    if std::env::var_os("KUBERNETES_SERVICE_HOST") == std::env::var_os("KUBERNETES_PORT_443_TCP_ADDR") {
        match saved_server().or_else(|| kubelet_server(&[])) {
            Some(url) => config.cluster_url = url,
            None if options.flags.services => {
                warn!(
                    "found no kubelet kubeconfig, and the ClusterIP works only if a proxy has programmed it; \
                     pass --master, or set the chart's apiServer.url or apiServer.kubeletConfigDirs"
                );
            }
            None => {}
        }
    }
    Ok(config)
}

fn saved_server() -> Option<hyper::Uri> {
    url_of(&std::fs::read_to_string(SAVED_ADDRESS).ok()?)
}

/// Looks in `folders` for any of the usual names, and then in the usual places, which a pod may have under `/host`.
pub fn kubelet_server(folders: &[PathBuf]) -> Option<hyper::Uri> {
    let names = KUBELET_CONFIGS.iter().filter_map(|path| Path::new(path).file_name());
    let chosen = folders.iter().flat_map(|folder| names.clone().map(|name| folder.join(name)));
    let usual = ["/host", "/"].into_iter().flat_map(|root| KUBELET_CONFIGS.map(|path| Path::new(root).join(path)));
    let mut seen = HashSet::new();
    for path in chosen.chain(usual) {
        if !path.is_file() || !seen.insert(path.clone()) {
            continue;
        }
        match server_in(&path) {
            Ok(url) => return Some(url),
            Err(error) => warn!(path = %path.display(), %error, "cannot use this kubelet kubeconfig"),
        }
    }
    None
}

/// Reads only the server's address. The agent keeps using the pod's credentials.
fn server_in(path: &Path) -> Result<hyper::Uri> {
    let file = Kubeconfig::read_from(path).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        // The parser's message quotes the file, which may hold a key.
        _ => anyhow!("it is not a valid kubeconfig"),
    })?;
    let context = file.contexts.iter().find(|context| Some(&context.name) == file.current_context.as_ref());
    let name = context.and_then(|context| context.context.as_ref()).map(|context| &context.cluster);
    let cluster = file.clusters.iter().find(|cluster| name.is_none_or(|name| *name == cluster.name));
    let server = cluster.and_then(|it| it.cluster.as_ref()?.server.as_deref());
    server.and_then(url_of).context("it has no server's URL")
}

fn url_of(text: &str) -> Option<hyper::Uri> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    url.parse().ok().filter(|url: &hyper::Uri| url.host().is_some())
}
