//! Probes and announces a device's addresses whenever it gets a carrier in its pod. The kernel announces those of IPv4
//! only when the link is set up, and a real NIC has no carrier yet by then.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use nodeweir_model::dra::ClaimCondition;
use nodeweir_model::services::Name;
use tracing::warn;

use super::lifecycle::Lifecycle;
use super::snapshot::Observed;
use crate::sources::api::Events;

/// While another machine has an address, or after an error.
const RETRY: Duration = Duration::from_secs(5);

/// A device's stay in one sandbox.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Stay {
    attachment_id: String,
    sandbox: String,
}

pub async fn run(lifecycle: Arc<Lifecycle>, events: Events) {
    let mut snapshot = lifecycle.driver.snapshot.clone();
    // For each device that has a carrier and has been looked at: when that must happen again, if at all.
    let mut known = HashMap::<Stay, Option<Instant>>::new();
    loop {
        let claims = snapshot.borrow_and_update().claims.clone();
        let mut devices = with_carrier(&claims);
        known.retain(|stay, _| devices.contains_key(stay));
        devices.retain(|stay, _| known.get(stay).is_none_or(|due| due.is_some_and(|time| time <= Instant::now())));
        let checks = devices.values().map(|&(claim, index)| check(&lifecycle, &events, claim, index));
        for ((stay, (claim, _)), outcome) in devices.iter().zip(join_all(checks).await) {
            if let Err(error) = &outcome
                && !known.contains_key(stay)
            {
                warn!(claim = %claim.claim, "cannot probe and announce a device's addresses: {error:#}; will retry");
            }
            let is_done = outcome.is_ok_and(|conflict| conflict.is_none());
            known.insert(stay.clone(), (!is_done).then(|| Instant::now() + RETRY));
        }
        // The driver looks at attached devices every few seconds, which also brings the retries.
        if snapshot.changed().await.is_err() {
            return;
        }
    }
}

/// Each with its claim, and its index there.
fn with_carrier(claims: &[Observed]) -> HashMap<Stay, (&Observed, usize)> {
    let mut devices = HashMap::new();
    for claim in claims {
        let Some(sandbox) = claim.state.sandbox() else { continue };
        for (index, (attachment, condition)) in claim.devices().enumerate() {
            if matches!(condition, ClaimCondition::Attached | ClaimCondition::AddressConflict(..)) {
                devices.insert(Stay { attachment_id: attachment.id.clone(), sandbox: sandbox.into() }, (claim, index));
            }
        }
    }
    devices
}

/// Returns the conflict, if there is one. The other machine's neighbours then hear nothing from us.
async fn check(
    lifecycle: &Lifecycle,
    events: &Events,
    claim: &Observed,
    index: usize,
) -> Result<Option<ClaimCondition>> {
    let holders = lifecycle.addressing(&claim.uid, index).find_holders(claim.attachments[index].ips()).await?;
    let conflict = holders.first_key_value().map(|(&ip, &mac)| ClaimCondition::AddressConflict(ip, mac));
    if let Some(conflict) = conflict.as_ref().filter(|conflict| **conflict != claim.conditions[index]) {
        let pod = Name::new(&claim.namespace, &claim.pod_name);
        warn!(%pod, "{conflict}");
        events.warn_pod(&pod, &claim.pod_uid, conflict.reason(), "ProbeAddress", conflict.to_string());
    }
    let uid = claim.uid.clone();
    let noted = conflict.clone();
    lifecycle.driver.worker.ask(move |driver| driver.note_probe(&uid, index, noted)).await?;
    Ok(conflict)
}
