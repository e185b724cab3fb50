//! Which features run on this node. Each has one agent at a time, since each kernel object has one writer.
//!
//! An agent holds an abstract socket for each. All programs in the node's network see those, whatever their mounts,
//! and they end with the process.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::{Context, Result};
use tracing::{info, warn};

use crate::net;
use crate::options::Flags;
use crate::worker::Complaint;

/// An older agent holds one name with this prefix, which ends in a random hexadecimal number and names no feature.
const PREFIX: &str = "nodeweir-agent-";

/// Waits until no other agent runs any of this one's features, and claims them for the life of the process.
pub async fn claim(flags: &Flags) -> Result<()> {
    let mut complaint = Complaint::default();
    while let Some(rival) = try_claim(flags).context("cannot find out whether another agent runs")? {
        if complaint.is_new(&rival) {
            warn!("another agent on this node {rival}; waiting until it exits");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    if complaint.clear() {
        info!("the other agent has exited");
    }
    Ok(())
}

/// All or nothing. Says what the agent that is in the way does.
fn try_claim(flags: &Flags) -> io::Result<Option<String>> {
    let names_no_features = names().iter().any(|name| u64::from_str_radix(name, 16).is_ok());
    if names_no_features && net::is_served(&nodeweir_cni::agent::socket_path(&flags.state_dir)) {
        return Ok(Some(format!("uses {}", flags.state_dir.display())));
    }
    let features = [
        ("services", flags.services),
        ("pod-network", flags.pod_network.enabled),
        ("network-policy", flags.network_policy),
        ("dns", flags.dns.is_on()),
        ("dra", flags.dra.enabled),
    ];
    let mut sockets = Vec::new();
    for (feature, _) in features.into_iter().filter(|it| it.1) {
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("{PREFIX}{feature}"))?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(Some(format!("runs {feature}"))),
            socket => sockets.push(socket?),
        }
    }
    // Workers write until the process ends.
    std::mem::forget(sockets);
    Ok(None)
}

pub fn agent_runs() -> bool {
    !names().is_empty()
}

fn names() -> Vec<String> {
    let (sockets, marker) = (std::fs::read("/proc/thread-self/net/unix").unwrap_or_default(), format!(" @{PREFIX}"));
    String::from_utf8_lossy(&sockets).lines().filter_map(|line| Some(line.split_once(&marker)?.1.into())).collect()
}
