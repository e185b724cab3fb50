//! NetworkPolicy, decided in the kernel.

mod enforcer;
mod sources;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use enforcer::Enforcer;
use nodeweir_kernel::Interference;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::{PolicyTable, TABLE};
use nodeweir_link::Change;
use nodeweir_model::policy::Direction;
use nodeweir_model::{Family, POD_LINK_PREFIX};

use self::sources::Source;
use crate::agent::Agent;
use crate::features::Feature;
use crate::observe::Sample;
use crate::worker::{self, Worker};

/// For the pod watch to catch up with the kubelet's.
const POD_PATIENCE: Duration = Duration::from_secs(10);

pub fn start(agent: &Arc<Agent>) -> Result<Worker<Enforcer>> {
    let sources = Source::needed(&agent.options.flags);
    let worker = Worker::start(agent, Enforcer::new(agent, sources.clone())?)?;
    sources.into_iter().for_each(|source| source.watch(agent, &worker));
    let nftables = agent.nftables.clone();
    agent.metrics.add_source(move || {
        let drops = |(family, direction): (Family, Direction)| {
            let count = PolicyTable::drops(&nftables, family, direction).ok()?;
            let sample = Sample::counter("policy_dropped_packets", "Packets that NetworkPolicy forbids", count);
            Some(sample.by("ip_family", family.name()).by("direction", direction.name()))
        };
        Family::ALL.into_iter().flat_map(|family| Direction::ALL.map(|it| (family, it))).filter_map(drops).collect()
    });
    Ok(worker)
}

impl Worker<Enforcer> {
    /// Ends when the pod that has just leased `addresses` has its rules, and nothing of an earlier holder.
    pub async fn admit(&self, addresses: Vec<IpAddr>) -> Result<(), String> {
        self.tell(Enforcer::reread_leases);
        let deadline = Instant::now() + POD_PATIENCE;
        loop {
            let outcome = tokio::time::timeout_at(deadline.into(), self.synced()).await;
            outcome.map_err(|_| "the agent has not heard of the cluster's policies from the API server yet")??;
            let asked = addresses.clone();
            if self.ask(move |this| asked.iter().all(|&ip| this.has_rules_for(ip))).await {
                break;
            }
            if Instant::now() + Duration::from_millis(50) > deadline {
                return Err("the API server does not show the pod on this node, so its policies are unknown".into());
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        // Or packets for the earlier holder's connections would pass as replies.
        worker::blocking(move || addresses.iter().try_for_each(|&ip| Ok(Conntrack::open()?.forget(ip).map(drop)?)))
            .await
    }
}

impl Feature for Worker<Enforcer> {
    fn link_change(&self, change: &Change) {
        match change {
            Change::Link(link) if !link.name.starts_with(POD_LINK_PREFIX) || link.up => {}
            Change::Link(_) | Change::Unknown => self.tell(Enforcer::reread_leases),
            _ => {}
        }
    }

    fn interference(&self, interference: Interference) {
        if interference.touches(TABLE) {
            self.tell(Enforcer::distrust);
        }
    }
}
