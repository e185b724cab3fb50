//! Keeps the claims' DHCP leases going. Their times are stored, so a new agent goes on where the last one stopped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::dra::ClaimState;
use nodeweir_model::dra::dhcp::{Lease, Renewal, next_attempt};
use tracing::{info, warn};

use super::lifecycle::Lifecycle;
use super::snapshot::Observed;

/// Leases go by the wall clock, which can jump while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq, Eq, Hash)]
struct AttachmentKey {
    claim_uid: String,
    /// Among the claim's attachments.
    index: usize,
}

struct Retry {
    time: Timestamp,
    /// In a row.
    failures: u32,
}

/// Each attachment that uses DHCP, with its lease if it has one.
fn leases(claims: &[Observed]) -> HashMap<AttachmentKey, Option<Lease>> {
    let mut leases = HashMap::new();
    for claim in claims.iter().filter(|claim| claim.state != ClaimState::Leasing) {
        for (index, attachment) in claim.attachments.iter().enumerate() {
            if let Some(dhcp) = &attachment.dhcp {
                leases.insert(AttachmentKey { claim_uid: claim.uid.clone(), index }, dhcp.lease.clone());
            }
        }
    }
    leases
}

pub async fn run(lifecycle: Arc<Lifecycle>) {
    let mut snapshot = lifecycle.driver.snapshot.clone();
    let mut retries = HashMap::<AttachmentKey, Retry>::new();
    loop {
        let all = leases(&snapshot.borrow_and_update().claims);
        let now = Timestamp::now();
        retries.retain(|key, _| all.contains_key(key));
        let time = |key: &AttachmentKey| match (retries.get(key), &all[key]) {
            (Some(retry), _) => retry.time,
            (None, Some(lease)) => lease.renews,
            (None, None) => now,
        };
        let due: Vec<_> = all.keys().filter(|key| time(key) <= now).collect();
        if due.is_empty() {
            let Some(next) = all.keys().map(time).min() else {
                let Ok(()) = snapshot.changed().await else { return };
                continue;
            };
            let pause = now.duration_until(next).unsigned_abs().min(LONGEST_SLEEP);
            let _ = tokio::time::timeout(pause, snapshot.changed()).await;
            continue;
        }
        let outcomes = join_all(due.iter().map(|key| renew_or_acquire(&lifecycle, key))).await;
        for (key, outcome) in due.into_iter().zip(outcomes) {
            let Err(error) = outcome else {
                retries.remove(key);
                continue;
            };
            let failures = retries.get(key).map_or(1, |retry| retry.failures.saturating_add(1));
            let time = next_attempt(all[key].as_ref(), failures, Timestamp::now());
            retries.insert(key.clone(), Retry { time, failures });
            if failures == 1 {
                let claims = lifecycle.driver.claims();
                let claim = claims.iter().find(|claim| claim.uid == key.claim_uid).map(|it| it.claim.to_string());
                warn!(claim, "cannot renew a DHCP lease: {error:#}; will retry");
            }
        }
    }
}

async fn renew_or_acquire(lifecycle: &Lifecycle, key: &AttachmentKey) -> Result<()> {
    let AttachmentKey { claim_uid: uid, index } = key;
    let _lock = lifecycle.lock_claim(uid).await;
    let Some(lease) = leases(&lifecycle.driver.claims()).remove(key) else { return Ok(()) };
    let addressing = lifecycle.addressing(uid, *index);
    let Some(lease) = lease else {
        let lease = addressing.acquire().await?;
        info!(address = %lease.address, "a claim has a DHCP lease again");
        return addressing.set_lease(Some(lease)).await;
    };
    let address = lease.address;
    let expires = lease.expires;
    match addressing.exchange(move |client| client.renew(lease)).await {
        Ok(Renewal::Extended(lease)) => return addressing.set_lease(Some(lease)).await,
        Ok(Renewal::Refused) => warn!(%address, "the DHCP server has taken back a claim's address"),
        _ if Timestamp::now() >= expires => warn!(%address, "a claim's DHCP lease has expired"),
        Ok(Renewal::Unanswered) => bail!("no server answers for {address}"),
        Err(error) => return Err(error),
    }
    addressing.set_lease(None).await
}
