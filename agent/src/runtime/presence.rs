//! Ensures that only one agent on the node runs each feature, so that each kernel object has one writer.
//!
//! An agent holds a [claim](Claims) for each of its features. Only a process that could change the rules itself can
//! hold one, so no other can keep the agent waiting.
//!
//! Earlier agents bind an abstract Unix socket for each feature instead. Any process can do that, so such a name counts
//! only together with a sign that needs privileges.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use nodeweir_kernel::claims::{Claims, Holder};
use nodeweir_link::packet_path::log_group::CLAIMS;
use nodeweir_model::Digest;
use tracing::{info, warn};

use super::backoff::retry;
use super::{net, threads};

/// This process's claims. They last until it exits, since the workers write until then.
static HELD: OnceLock<Mutex<Claims>> = OnceLock::new();

/// What shows that an agent runs a feature.
pub struct Signs {
    pub feature: &'static str,
    /// The nflog group of the feature's drops, to which its agent listens.
    pub drops_group: Option<u16>,
    pub control_socket: PathBuf,
}

/// Waits until no other agent runs any of `features`, and claims them for the life of the process.
pub async fn claim(features: &[Signs]) {
    let mut has_waited = false;
    let report = |obstacle: &str| {
        has_waited = true;
        warn!("another agent on this node {obstacle}; waiting until it exits");
    };
    retry(Duration::from_millis(100), || async { try_claim(features) }, report).await;
    if has_waited {
        info!("the other agent has exited");
    }
}

/// Claims all the features or none. If another agent is in the way, the error says what that one does.
fn try_claim(features: &[Signs]) -> Result<()> {
    if let Some(Signs { feature, .. }) = features.iter().find(|signs| earlier_agent_runs(signs)) {
        bail!("runs {feature}");
    }
    match take_all(features) {
        Ok(Ok(claims)) => drop(HELD.set(Mutex::new(claims))),
        Ok(Err(feature)) => bail!("runs {feature}, and holds nflog group {}", group(feature)),
        // A node without the module can still have a network.
        Err(error) => warn!("{error}; without the module nfnetlink_log, nothing keeps a second agent off this node"),
    }
    Ok(())
}

/// The inner error is the feature that another process holds.
fn take_all(features: &[Signs]) -> Result<Result<Claims, &'static str>> {
    let mut claims = Claims::open()?;
    for Signs { feature, .. } in features {
        if claims.take(group(feature))? == Holder::Another {
            return Ok(Err(feature));
        }
    }
    Ok(Ok(claims))
}

/// Whether any agent, this one included, runs the feature.
pub fn runs(signs: &Signs) -> bool {
    holder(group(signs.feature)) != Holder::Nobody || earlier_agent_runs(signs)
}

/// Agents of different versions must agree on it.
fn group(feature: &str) -> u16 {
    CLAIMS.start + (Digest::of(&feature).short() as usize % CLAIMS.len()) as u16
}

fn holder(group: u16) -> Holder {
    let holder = match HELD.get() {
        Some(claims) => threads::lock(claims).holder(group),
        None => Claims::open().and_then(|mut claims| claims.holder(group)),
    };
    holder.unwrap_or(Holder::Nobody)
}

fn earlier_agent_runs(signs: &Signs) -> bool {
    if !has_abstract_name(signs.feature) {
        return false;
    }
    let is_anothers = |group: u16| holder(group) == Holder::Another;
    // The socket proves nothing beside an agent that holds claims, since that one may be its server.
    signs.drops_group.is_some_and(is_anothers)
        || net::is_served(&signs.control_socket) && !CLAIMS.into_iter().any(is_anothers)
}

fn has_abstract_name(feature: &str) -> bool {
    let sockets: Vec<u8> = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let name: String = format!(" @nodeweir-agent-{feature}");
    String::from_utf8_lossy(&sockets).lines().any(|line| line.ends_with(&name))
}

#[test]
fn each_feature_keeps_a_group_of_its_own() {
    let groups = ["pod-network", "services", "dns", "network-policy", "dra", "fast-path"].map(group);
    assert_eq!(groups, [28348, 28309, 28403, 28383, 28357, 28358]);
}
