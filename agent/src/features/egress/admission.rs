//! Holds a new pod back until its packets can leave only with the right address.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nodeweir_model::egress::{Profile, Selection, Way};
use tokio::time::{sleep, timeout};

use super::keeper::Keeper;
use crate::runtime::Worker;

/// How long a new pod waits for our watches to catch up with the kubelet's.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long it then waits for a gateway. Without one it starts all the same, and its packets are dropped.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(10);

enum Standing {
    Admitted,
    AwaitsGateway,
    Waits(&'static str),
}

pub async fn admit(keeper: &Worker<Keeper>, addresses: &[IpAddr]) -> Result<()> {
    let started = Instant::now();
    let mut placed = None;
    loop {
        let addresses = addresses.to_vec();
        match keeper.ask(move |keeper| standing(keeper, &addresses)).await {
            Standing::Admitted => return Ok(()),
            Standing::AwaitsGateway if placed.get_or_insert_with(Instant::now).elapsed() >= GATEWAY_PATIENCE => {
                return Ok(());
            }
            Standing::Waits(cause) if started.elapsed() >= PATIENCE => bail!("{cause}; see `nodeweir status`"),
            // The standing tells how the sync has gone.
            _ => _ = tokio::join!(timeout(POLL_PERIOD, keeper.synced()), sleep(started.elapsed().min(POLL_PERIOD))),
        }
    }
}

fn standing(keeper: &Keeper, addresses: &[IpAddr]) -> Standing {
    if !keeper.has_lists {
        // A node that has seen no EgressAddress starts pods while the API server is away, as it does without policy.
        let is_unaffected = keeper.objects.is_empty() && keeper.memory.last.is_none() && !keeper.has_reached_api;
        let cause = "the agent has not listed the EgressAddresses yet";
        return if is_unaffected { Standing::Admitted } else { Standing::Waits(cause) };
    }
    // The kernel may still steer the last pod that had one of these addresses.
    let unwritten = Standing::Waits("the rules for egress addresses are not in the kernel");
    if keeper.writer.plan.is_none() && !keeper.writer.is_clean {
        return unwritten;
    }
    if keeper.objects.is_empty() {
        return Standing::Admitted;
    }
    if keeper.outdated.cluster || keeper.outdated.pods {
        return Standing::Waits("the agent has not worked out which EgressAddresses select the pod");
    }
    let subject = addresses.iter().find_map(|&ip| keeper.residents.at(ip)).map(|resident| &resident.subject);
    if subject.is_some_and(|subject| !Selection::of(subject, &keeper.cluster.ranking).is_certain()) {
        return Standing::Waits("an EgressAddress may select the pod, but the API server has not shown its labels");
    }
    let plan = keeper.writer.plan.as_ref();
    let written = |ip: &IpAddr| plan?.pods.get(ip);
    if addresses.iter().any(|ip| written(ip) != keeper.residents.profiles.get(ip)) {
        return unwritten;
    }
    let mut lanes =
        addresses.iter().filter_map(written).flat_map(Profile::addresses).filter_map(|it| plan?.lanes.get(&it));
    if lanes.any(|lane| lane.way == Way::Nowhere) { Standing::AwaitsGateway } else { Standing::Admitted }
}
