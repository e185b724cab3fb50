//! Finds the API server without the `kubernetes` ClusterIP, which does not work until we program it.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tracing::{debug, warn};

use crate::options::Options;

/// Where kubeadm and the managed services keep the kubelet's kubeconfig. The manifest mounts them under `/host`.
const KUBELET_CONFIGS: [&str; 4] = [
    "etc/kubernetes/kubelet.conf",
    "etc/kubernetes/kubelet-kubeconfig",
    "etc/kubernetes/kubeconfig",
    "var/lib/kubelet/kubeconfig",
];

pub async fn find(options: &Options) -> Result<Config> {
    let master = options.flags.master.as_deref().filter(|url| !url.is_empty());
    let master =
        master.map(|url| url_of(url).with_context(|| format!("--master: {url:?} is not a URL"))).transpose()?;
    let mut config = match (&options.configuration.client_connection.kubeconfig, &master) {
        (Some(path), _) => {
            from_file(path).await.map_err(|error| anyhow!("cannot use kubeconfig {}: {error}", path.display()))?
        }
        (None, Some(url)) => Config::incluster().unwrap_or_else(|_| Config::new(url.clone())),
        (None, None) => in_cluster(options)?,
    };
    config.cluster_url = master.unwrap_or(config.cluster_url);
    Ok(config)
}

async fn from_file(path: &Path) -> Result<Config, kube::config::KubeconfigError> {
    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await
}

fn in_cluster(options: &Options) -> Result<Config> {
    let mut config =
        Config::incluster().map_err(|error| anyhow!("not running in a pod ({error}); pass --kubeconfig"))?;
    // The kubelet sets both to the ClusterIP, so a difference is the user's choice of address.
    if std::env::var_os("KUBERNETES_SERVICE_HOST") == std::env::var_os("KUBERNETES_PORT_443_TCP_ADDR") {
        match kubelet_server() {
            Some(url) => config.cluster_url = url,
            None if options.flags.services => {
                warn!(
                    "found no kubelet kubeconfig, and the ClusterIP works only if a proxy has programmed it; pass --master"
                );
            }
            None => {}
        }
    }
    Ok(config)
}

/// Only the address is taken. The credentials stay the pod's.
fn kubelet_server() -> Option<hyper::Uri> {
    let mut paths = ["/host", "/"].into_iter().flat_map(|root| KUBELET_CONFIGS.map(|path| Path::new(root).join(path)));
    paths.find_map(|path| {
        let file =
            Kubeconfig::read_from(&path).inspect_err(|error| debug!(%error, "no kubelet kubeconfig here")).ok()?;
        let context = file.contexts.iter().find(|context| Some(&context.name) == file.current_context.as_ref());
        let name = context.and_then(|context| context.context.as_ref()).map(|context| &context.cluster);
        let cluster = file.clusters.iter().find(|cluster| name.is_none_or(|name| *name == cluster.name))?;
        url_of(cluster.cluster.as_ref()?.server.as_ref()?)
    })
}

fn url_of(text: &str) -> Option<hyper::Uri> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    url.parse().ok().filter(|url: &hyper::Uri| url.host().is_some())
}
