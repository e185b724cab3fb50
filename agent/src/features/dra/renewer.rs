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

use super::dhcp::Client;
use super::lifecycle::Lifecycle;
use super::snapshot::Observed;

/// Leases go by the wall clock, which can jump while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// A claim's UID, and the index of one of its attachments.
type Key = (String, usize);

fn leases(claims: &[Observed]) -> HashMap<Key, Option<Lease>> {
    let mut leases = HashMap::new();
    for claim in claims.iter().filter(|claim| claim.state != ClaimState::Leasing) {
        let each = claim.attachments.iter().enumerate().filter(|(_, it)| it.dhcp.is_some());
        leases.extend(each.map(|(index, it)| ((claim.uid.clone(), index), it.lease().cloned())));
    }
    leases
}

pub async fn run(lifecycle: Arc<Lifecycle>) {
    let mut snapshot = lifecycle.driver.snapshot.clone();
    let mut retries = HashMap::<Key, Timestamp>::new();
    loop {
        let all = leases(&snapshot.borrow_and_update().claims);
        let now = Timestamp::now();
        retries.retain(|key, _| all.contains_key(key));
        let time = |key: &Key| retries.get(key).copied().or(all[key].as_ref().map(|it| it.renews)).unwrap_or(now);
        let due: Vec<_> = all.keys().filter(|key| time(key) <= now).collect();
        if due.is_empty() {
            let Some(next) = all.keys().map(time).min() else {
                let Ok(()) = snapshot.changed().await else { return };
                continue;
            };
            let _ =
                tokio::time::timeout(now.duration_until(next).unsigned_abs().min(LONGEST_SLEEP), snapshot.changed())
                    .await;
            continue;
        }
        let outcomes = join_all(due.iter().map(|key| attend(&lifecycle, key))).await;
        for (key, outcome) in due.into_iter().zip(outcomes) {
            let Err(error) = outcome else {
                retries.remove(key);
                continue;
            };
            if retries.insert(key.clone(), next_attempt(all[key].as_ref(), Timestamp::now())).is_none() {
                let claims = lifecycle.driver.claims();
                let claim = claims.iter().find(|claim| claim.uid == key.0).map(|it| it.claim.to_string());
                warn!(claim, "cannot renew a DHCP lease: {error:#}; will retry");
            }
        }
    }
}

async fn attend(lifecycle: &Lifecycle, key @ (uid, index): &Key) -> Result<()> {
    let _turn = lifecycle.turn(uid).await;
    let Some(lease) = leases(&lifecycle.driver.claims()).remove(key) else { return Ok(()) };
    let Some(lease) = lease else {
        let lease = lifecycle.speak_dhcp(uid, *index, Client::acquire).await?;
        info!(address = %lease.address, "a claim has a DHCP lease again");
        return lifecycle.set_lease(uid, *index, Some(lease)).await;
    };
    let address = lease.address;
    let expires = lease.expires;
    match lifecycle.speak_dhcp(uid, *index, move |client| client.renew(lease)).await {
        Ok(Renewal::Extended(lease)) => return lifecycle.set_lease(uid, *index, Some(lease)).await,
        Ok(Renewal::Refused) => warn!(%address, "the DHCP server has taken back a claim's address"),
        _ if Timestamp::now() >= expires => warn!(%address, "a claim's DHCP lease has expired"),
        Ok(Renewal::Unanswered) => bail!("no server answers for {address}"),
        Err(error) => return Err(error),
    }
    lifecycle.set_lease(uid, *index, None).await
}
