//! Keeps the features' openings in a firewall that another program has put in iptables.

mod opening;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::{Nftables, firewalls};
use nodeweir_link::packet_path;
use nodeweir_model::firewall::{Opening, OpeningChain};
use prometheus_client::metrics::counter::Counter;
use tracing::info;

pub use self::opening::{ProbedOpening, Surroundings};
use super::metrics::Metrics;
use super::threads::lock;
use super::worker::{Due, Inputs, Pace, PendingWorker, Progress, Reconciler, Worker};

/// We poll, since legacy iptables sends no events.
const PERIOD: Duration = Duration::from_secs(3);

/// What becomes of the openings that features ask for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Openings {
    Written,
    /// The operator opens the firewall. Those that an earlier agent wrote are removed.
    LeftToOperator,
}

/// Only the chains that a feature has named. Any other may belong to a second agent.
type Wanted = Arc<Mutex<Vec<(OpeningChain, Vec<ProbedOpening>)>>>;

/// `Firewall::default()` only collects what is wanted, and writes nothing.
#[derive(Clone, Default)]
pub struct Firewall {
    wanted: Wanted,
    opener: Option<Worker<Opener>>,
}

pub(super) struct Opener {
    nftables: Nftables,
    openings: Openings,
    wanted: Wanted,
    writes: Counter,
}

impl Firewall {
    pub(super) fn start(
        (worker, pending): (Worker<Opener>, PendingWorker<Opener>),
        openings: Openings,
        nftables: Nftables,
        metrics: &Metrics,
    ) -> Result<Self> {
        let writes =
            metrics.add("nodeweir_firewall_writes", "Times that one of our chains in iptables was written or removed");
        let wanted = Wanted::default();
        pending.start(Opener { nftables, openings, wanted: wanted.clone(), writes })?;
        Ok(Self { wanted, opener: Some(worker) })
    }

    /// Replaces the chain's openings.
    pub fn open(&self, chain: OpeningChain, openings: Vec<ProbedOpening>) {
        let mut wanted = lock(&self.wanted);
        wanted.retain(|(other, _)| *other != chain);
        wanted.push((chain, openings));
        if let Some(opener) = &self.opener {
            opener.tell(|_| Due::NOW);
        }
    }

    pub fn wanted(&self) -> Vec<ProbedOpening> {
        lock(&self.wanted).iter().flat_map(|(_, openings)| openings.clone()).collect()
    }
}

impl Opener {
    fn chains(&self) -> Vec<(OpeningChain, Vec<Opening>)> {
        let rules = |openings: &[ProbedOpening]| match self.openings {
            Openings::Written => openings.iter().map(|opening| opening.rule).collect(),
            Openings::LeftToOperator => Vec::new(),
        };
        lock(&self.wanted).iter().map(|(chain, openings)| (*chain, rules(openings))).collect()
    }
}

impl Reconciler for Opener {
    /// A firewall that cannot be opened does not keep the agent from being ready, since it may pass our traffic anyway.
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let chains = self.chains();
        let mut problems = Vec::new();
        for family in packet_path::families() {
            match firewalls::open(&self.nftables, family, &chains) {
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
        if self.openings == Openings::Written { Pace::AgainIn(PERIOD) } else { Pace::Usual }
    }
}
