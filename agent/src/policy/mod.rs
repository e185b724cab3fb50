//! NetworkPolicy, decided in the kernel.

mod enforcer;
mod leases;
mod sources;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use enforcer::Enforcer;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::{PolicyTable, TABLE};
use nodeweir_link::Change;
use nodeweir_model::policy::Direction;
use nodeweir_model::{Family, POD_LINK_PREFIX};
use tokio::sync::oneshot;

use self::enforcer::Arrival;
use self::leases::Leases;
use self::sources::Source;
use crate::agent::Agent;
use crate::features::Feature;
use crate::observe::Sample;
use crate::worker::{self, Due, Worker};

/// For the pod watch to catch up with the kubelet's.
const POD_PATIENCE: Duration = Duration::from_secs(10);

pub struct Policy {
    pub enforcer: Worker<Enforcer>,
    /// With our own pod network.
    leases: Option<Worker<Leases>>,
}

pub fn start(agent: &Arc<Agent>) -> Result<Policy> {
    let (flags, sources) = (&agent.options.flags, Source::needed(&agent.options.flags));
    let enforcer = Worker::start(agent, Enforcer::new(agent, sources.clone()))?;
    sources.into_iter().for_each(|source| source.watch(agent, &enforcer));
    let leases = || Worker::start(agent, Leases::new(flags.state_dir.clone(), enforcer.clone())?);
    let leases = flags.pod_network.enabled.then(leases).transpose()?;
    let nftables = agent.nftables.clone();
    agent.metrics.add_source(move || {
        let drops = |(family, direction): (Family, Direction)| {
            let count = PolicyTable::drops(&nftables, family, direction).ok()?;
            let sample = Sample::counter("policy_dropped_packets", "Packets that NetworkPolicy forbids", count);
            Some(sample.by("ip_family", family.name()).by("direction", direction.name()))
        };
        Family::ALL.into_iter().flat_map(|family| Direction::ALL.map(|it| (family, it))).filter_map(drops).collect()
    });
    Ok(Policy { enforcer, leases })
}

impl Policy {
    /// Ends when the pod that has just leased `addresses` has its rules, and nothing of an earlier holder.
    pub async fn admit(&self, addresses: Vec<IpAddr>) -> Result<(), String> {
        if let Some(leases) = &self.leases {
            leases.synced().await?;
        }
        let (admitted, outcome) = oneshot::channel();
        let arrival = Arrival { addresses: addresses.clone(), admitted };
        self.enforcer.tell(|enforcer| enforcer.expect(arrival));
        let Ok(outcome) = tokio::time::timeout(POD_PATIENCE, worker::answer(outcome)).await else {
            return Err(match self.enforcer.ask(|enforcer| enforcer.unlisted.is_empty()).await {
                true => "the API server does not show the pod on this node, so its policies are unknown".into(),
                false => "the agent has not heard of the cluster's policies from the API server yet".into(),
            });
        };
        outcome?;
        // Or packets for the earlier holder's connections would pass as replies.
        worker::blocking(move || addresses.iter().try_for_each(|&ip| Ok(Conntrack::open()?.forget(ip).map(drop)?)))
            .await
    }
}

impl Feature for Policy {
    fn link_change(&self, change: &Change) {
        match change {
            Change::Link(link) if !link.name.starts_with(POD_LINK_PREFIX) || link.up => {}
            Change::Link(_) | Change::Unknown => self.leases.iter().for_each(|leases| leases.tell(|_| Due::SOON)),
            _ => {}
        }
    }

    fn interference(&self, table: &str) {
        if table == TABLE {
            self.enforcer.tell(Enforcer::distrust);
        }
    }
}
