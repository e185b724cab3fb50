//! Holds a new pod back until its packets can leave only with the right address.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nodeweir_model::egress::{Selection, Way};
use tokio::time::{sleep, timeout};

use super::keeper::Keeper;
use crate::runtime::Worker;

/// How long a new pod waits for our watches to catch up with the kubelet's.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long it waits for a gateway. Without one it starts all the same, and its packets are dropped.
const GATEWAY_PATIENCE: Duration = Duration::from_millis(1500);
const POLL_PERIOD: Duration = Duration::from_millis(10);

enum Standing {
    Admitted,
    AwaitsGateway,
    Waits(&'static str),
}

pub async fn admit(keeper: &Worker<Keeper>, addresses: &[IpAddr]) -> Result<()> {
    let started = Instant::now();
    loop {
        let addresses = addresses.to_vec();
        match keeper.ask(move |keeper| standing(keeper, &addresses)).await {
            Standing::Admitted => return Ok(()),
            Standing::AwaitsGateway if started.elapsed() >= GATEWAY_PATIENCE => return Ok(()),
            Standing::Waits(cause) if started.elapsed() >= PATIENCE => bail!("{cause}; see `nodeweir status`"),
            // The standing tells how the sync has gone.
            _ => _ = tokio::join!(timeout(POLL_PERIOD, keeper.synced()), sleep(started.elapsed().min(POLL_PERIOD))),
        }
    }
}

fn standing(keeper: &Keeper, addresses: &[IpAddr]) -> Standing {
    if !keeper.has_lists {
        // A node that has seen no EgressAddress starts pods while the API server is away, as it does without policy.
        let is_unaffected = keeper.objects.is_empty() && keeper.memory.last.is_none() && keeper.sightings.is_empty();
        let cause = "the agent has not listed the EgressAddresses yet";
        return if is_unaffected { Standing::Admitted } else { Standing::Waits(cause) };
    }
    if keeper.objects.is_empty() {
        return Standing::Admitted;
    }
    if keeper.outdated.cluster || keeper.outdated.pods {
        return Standing::Waits("the agent has not worked out which EgressAddresses select the pod");
    }
    let Some(resident) = addresses.iter().find_map(|&ip| keeper.residents.at(ip)) else { return Standing::Admitted };
    if !Selection::of(&resident.subject, &keeper.cluster.ranking).is_certain() {
        return Standing::Waits("an EgressAddress may select the pod, but the API server has not shown its labels");
    }
    let mut standing = Standing::Admitted;
    for (ip, profile) in addresses.iter().filter_map(|ip| keeper.residents.profiles.get_key_value(ip)) {
        let Some(plan) = keeper.writer.plan.as_ref().filter(|plan| plan.pods.get(ip) == Some(profile)) else {
            return Standing::Waits("the rules for the pod's egress address are not in the kernel");
        };
        if profile.addresses().any(|it| plan.lanes.get(&it).is_some_and(|lane| lane.way == Way::Nowhere)) {
            standing = Standing::AwaitsGateway;
        }
    }
    standing
}
