//! Ensures that only one agent on the node runs each feature, so that each kernel object has one writer.
//!
//! An agent binds an abstract Unix socket for each of its features. Such a socket is visible throughout the node's
//! network namespace, whatever the mounts, and disappears when the process exits.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tracing::{info, warn};

use super::backoff::retry;
use super::net;

/// An older agent holds one name with this prefix, which ends in a random hexadecimal number and names no feature.
const PREFIX: &str = "nodeweir-agent-";

/// Waits until no other agent runs any of `features`, and claims them for the life of the process.
pub async fn claim(features: &[&str], state_dir: &Path) -> Result<()> {
    let mut has_waited = false;
    let attempt = || async {
        match try_claim(features, state_dir) {
            Ok(Some(obstacle)) => Err(obstacle),
            outcome => Ok(outcome),
        }
    };
    let report = |obstacle: &str| {
        has_waited = true;
        warn!("another agent on this node {obstacle}; waiting until it exits");
    };
    retry(Duration::from_millis(100), attempt, report).await.context("cannot find out whether another agent runs")?;
    if has_waited {
        info!("the other agent has exited");
    }
    Ok(())
}

/// Claims all the features or none. If another agent is in the way, returns what that one does.
fn try_claim(features: &[&str], state_dir: &Path) -> io::Result<Option<String>> {
    let older_agent_runs = names().iter().any(|name| u64::from_str_radix(name, 16).is_ok());
    if older_agent_runs && net::is_served(&nodeweir_cni::agent::socket_path(state_dir)) {
        return Ok(Some(format!("uses {}", state_dir.display())));
    }
    let mut sockets = Vec::new();
    for feature in features {
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("{PREFIX}{feature}"))?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(Some(format!("runs {feature}"))),
            socket => sockets.push(socket?),
        }
    }
    // Keep the sockets bound until the process exits, since the workers write until then.
    std::mem::forget(sockets);
    Ok(None)
}

pub fn agent_runs() -> bool {
    !names().is_empty()
}

/// Whether any agent, this one included, runs the feature.
pub fn runs(feature: &str) -> bool {
    names().iter().any(|name| name == feature)
}

fn names() -> Vec<String> {
    let (sockets, marker) = (std::fs::read("/proc/thread-self/net/unix").unwrap_or_default(), format!(" @{PREFIX}"));
    String::from_utf8_lossy(&sockets).lines().filter_map(|line| Some(line.split_once(&marker)?.1.into())).collect()
}
