//! Keeps the features' openings in a firewall that another program has put in iptables.

use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::{Nftables, firewalls};
use nodeweir_link::packet_path;
use nodeweir_model::firewall::{Opening, OpeningChain};
use prometheus_client::metrics::counter::Counter;
use tracing::info;

use super::metrics::Metrics;
use super::worker::{Due, Inputs, Pace, PendingWorker, Progress, Reconciler, Worker};

/// We poll, since legacy iptables sends no events.
const PERIOD: Duration = Duration::from_secs(3);

/// `Firewall::default()` opens nothing.
#[derive(Clone, Default)]
pub struct Firewall(Option<Worker<Opener>>);

pub(super) struct Opener {
    nftables: Nftables,
    is_on: bool,
    /// Only the chains that a feature has named. Any other may belong to a second agent.
    chains: Vec<(OpeningChain, Vec<Opening>)>,
    writes: Counter,
}

impl Firewall {
    pub(super) fn start(
        (worker, pending): (Worker<Opener>, PendingWorker<Opener>),
        is_on: bool,
        nftables: Nftables,
        metrics: &Metrics,
    ) -> Result<Self> {
        let writes =
            metrics.add("nodeweir_firewall_writes", "Times that one of our chains in iptables was written or removed");
        pending.start(Opener { nftables, is_on, chains: Vec::new(), writes })?;
        Ok(Self(Some(worker)))
    }

    /// Replaces the chain's openings.
    pub fn open(&self, chain: OpeningChain, openings: Vec<Opening>) {
        let Some(worker) = &self.0 else { return };
        worker.tell(move |opener| {
            opener.chains.retain(|(other, _)| *other != chain);
            opener.chains.push((chain, if opener.is_on { openings } else { Vec::new() }));
            Due::NOW
        });
    }
}

impl Reconciler for Opener {
    /// A firewall that cannot be opened does not keep the agent from being ready, since it may pass our traffic anyway.
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let mut problems = Vec::new();
        for family in packet_path::families() {
            match firewalls::open(&self.nftables, family, &self.chains) {
                Ok(changed) => {
                    self.writes.inc_by(changed.len() as u64);
                    changed.iter().for_each(|chain| info!("updated {chain}"));
                }
                Err(error) => problems.push(error.to_string()),
            }
        }
        Ok(Progress::Done(problems))
    }

    fn pace(&self) -> Pace {
        if self.is_on { Pace::AgainIn(PERIOD) } else { Pace::Usual }
    }
}
