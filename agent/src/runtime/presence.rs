//! Ensures that only one agent on the node runs each feature, so that each kernel object has one writer.
//!
//! An agent holds a [claim](Claims) for each of its features. Only a process that could change the rules itself can
//! hold one, so no other can keep the agent waiting.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use nodeweir_kernel::claims::{Claims, Holder};
use nodeweir_link::packet_path::log_group::CLAIMS;
use nodeweir_model::Digest;
use tracing::{info, warn};

use super::backoff::{Backoff, retry};
use super::threads;

/// This process's claims. They last until it exits, since the workers write until then.
static HELD: OnceLock<Mutex<Claims>> = OnceLock::new();

/// Waits until no other agent runs any of `features`, and claims them for the life of the process.
pub async fn claim(features: &[&'static str]) {
    let mut has_waited = false;
    let report = |obstacle: &str| {
        has_waited = true;
        warn!("another agent on this node {obstacle}; waiting until it exits");
    };
    retry(Backoff::up_to(Duration::from_millis(100)), || async { try_claim(features) }, report).await;
    if has_waited {
        info!("the other agent has exited");
    }
}

/// Claims all the features or none. If another agent is in the way, the error says what that one does.
fn try_claim(features: &[&'static str]) -> Result<()> {
    match take_all(features) {
        Ok(Ok(claims)) => drop(HELD.set(Mutex::new(claims))),
        Ok(Err(feature)) => bail!("runs {feature}, and holds nflog group {}", group(feature)),
        // A node without the module can still have a network.
        Err(error) => warn!("{error}; without the module nfnetlink_log, nothing keeps a second agent off this node"),
    }
    Ok(())
}

/// The inner error is the feature that another process holds.
fn take_all(features: &[&'static str]) -> Result<Result<Claims, &'static str>> {
    let mut claims = Claims::open()?;
    for &feature in features {
        if claims.take(group(feature))? == Holder::Another {
            return Ok(Err(feature));
        }
    }
    Ok(Ok(claims))
}

/// Whether any agent, this one included, runs the feature.
pub fn runs(feature: &str) -> bool {
    holder(group(feature)) != Holder::Nobody
}

/// Agents of different versions must agree on it.
pub fn group(feature: &str) -> u16 {
    CLAIMS.start + (Digest::of(&feature).short() as usize % CLAIMS.len()) as u16
}

fn holder(group: u16) -> Holder {
    let holder = match HELD.get() {
        Some(claims) => threads::lock(claims).holder(group),
        None => Claims::open().and_then(|mut claims| claims.holder(group)),
    };
    holder.unwrap_or(Holder::Nobody)
}

#[test]
fn a_name_keeps_its_group() {
    assert_eq!(group("services"), 28309);
}
