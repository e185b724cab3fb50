//! Holds a new pod back until all is in place that protects others from it.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nodeweir_kernel::Nftables;
use nodeweir_kernel::pod_network::TABLE;

use super::backstop::SourceBackstop;
use super::conntrack::PodEntries;
use super::observations::{Observations, Protected};
use super::sync::Syncer;
use crate::runtime::{Worker, threads};

/// How long a new pod waits for a sync that may bring its range.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Admission {
    pub syncer: Worker<Syncer>,
    /// `None` if eBPF cannot load.
    pub backstop: Option<Worker<SourceBackstop>>,
    pub entries: Worker<PodEntries>,
    pub observations: Observations,
    pub nftables: Nftables,
}

impl Admission {
    pub async fn admit(&self, addresses: &[IpAddr]) -> Result<()> {
        if !self.observations.lock().protected.covers(addresses) {
            // The observations tell how it went.
            let _ = tokio::time::timeout(PATIENCE, self.syncer.synced()).await;
        }
        let protected = self.observations.lock().protected.clone();
        match protected {
            Protected::Unknown => {
                let nftables = self.nftables.clone();
                let has_table = threads::blocking(move || Ok(nftables.has_table(TABLE)?)).await?;
                ensure!(has_table, "the agent has not written the source check yet; see `nodeweir status`");
            }
            Protected::Nothing(cause) => bail!(cause),
            ranges => ensure!(ranges.covers(addresses), "the Node's podCIDRs no longer hold {addresses:?}"),
        }
        if let Some(backstop) = &self.backstop {
            backstop.synced().await?;
        }
        // Otherwise it could take the new pod's entries for those of the last pod with its address.
        self.entries.synced().await
    }
}
