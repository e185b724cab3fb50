//! `nodeweir find-api-server`: the init container's job. Only it sees the folders that hold the kubelet's kubeconfig.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tracing::{info, warn};

use crate::options::LogFormat;
use crate::runtime::logging;
use crate::sources::api::configuration::{SAVED_ADDRESS, kubelet_server};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Where to look, before the usual places
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
}

/// Succeeds without an address too, since the agent may still reach the ClusterIP.
pub fn run(Arguments { folders }: &Arguments) -> Result<()> {
    logging::start(LogFormat::Text, 0);
    let server = kubelet_server(folders);
    match &server {
        Some(server) => info!(%server, "found the API server"),
        None => warn!(?folders, "found no kubelet kubeconfig"),
    }
    // Written either way, since the file outlives a reboot.
    let address = server.map(|server| server.to_string()).unwrap_or_default();
    std::fs::write(SAVED_ADDRESS, address).with_context(|| format!("cannot write {SAVED_ADDRESS}"))
}
