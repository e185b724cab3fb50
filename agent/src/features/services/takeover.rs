//! Removes what kube-proxy has left on the node, once our own rules are in place.

use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::kube_proxy_leftovers::{self, ipvs_mode, ipvs_mode::Connections};
use nodeweir_link::packet_path;
use tracing::{info, warn};

use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};

const DRAIN_PERIOD: Duration = Duration::from_secs(5);

pub struct Takeover {
    nftables: Nftables,
    /// A worker of its own, since thousands of virtual servers would hold up changes of Services.
    drain: Option<Worker<Drain>>,
}

impl Takeover {
    pub fn prepare(runtime: &Runtime) -> Result<Self> {
        let start_drain = || {
            let (worker, pending) = runtime.worker("ipvs-drain");
            pending.start(Drain { nftables: runtime.nftables.clone(), stage: Stage::Waiting }).map(|()| worker)
        };
        Ok(Self { nftables: runtime.nftables.clone(), drain: ipvs_mode::is_present()?.then(start_drain).transpose()? })
    }

    /// Call only once our rules are in place, so that Services work throughout.
    pub fn run(self) {
        for family in packet_path::families() {
            match kube_proxy_leftovers::remove(&self.nftables, family) {
                Ok(tables) => tables.iter().for_each(|table| info!("removed kube-proxy's rules from {table}")),
                Err(error) => warn!("{error}; kube-proxy's rules stay, and ours take precedence"),
            }
        }
        if let Some(worker) = self.drain {
            worker.tell(|drain| {
                drain.stage = Stage::Due;
                Due::NOW
            });
        }
    }
}

struct Drain {
    nftables: Nftables,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Due,
    Draining,
    Done,
}

impl Reconciler for Drain {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        match self.stage {
            Stage::Waiting => return Ok(Progress::Waiting),
            Stage::Done => return Ok(Progress::DONE),
            Stage::Due | Stage::Draining => {}
        }
        match ipvs_mode::remove(&self.nftables, Connections::Drain) {
            Ok(0) => {
                info!("removed kube-proxy's virtual servers, ipsets and {}", ipvs_mode::LINK);
                self.stage = Stage::Done;
            }
            Ok(servers) if self.stage == Stage::Due => {
                info!(servers, "kube-proxy's virtual servers stay until their connections have ended");
                self.stage = Stage::Draining;
            }
            Ok(_) => {}
            // Our rules take precedence, so the agent can be ready all the same.
            Err(error) => return Ok(Progress::Done(vec![error.to_string()])),
        }
        Ok(Progress::DONE)
    }

    fn pace(&self) -> Pace {
        if self.stage == Stage::Draining { Pace::AgainIn(DRAIN_PERIOD) } else { Pace::Usual }
    }
}
