//! What the links allow the programs to do for the tunnels.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodeweir_kernel::bpf::{Segmentation, Tunnels};
use nodeweir_link::{Link, Qdiscs, offloads, sysctl};
use nodeweir_model::pod_network::tunnel;
use nodeweir_model::{Family, PerFamily};

/// Links are known by their index.
#[derive(Default)]
pub struct TunnelFacts {
    /// The programs would take packets past their queues.
    queued_tunnels: BTreeSet<u32>,
    tunnel_mtus: BTreeMap<u32, u32>,
    /// Their devices cannot cut up a tunnel's offloaded packets.
    plain_uplinks: BTreeSet<u32>,
}

pub fn is_tunnel(link: &Link) -> bool {
    Family::ALL.into_iter().any(|family| link.name == tunnel::name(family))
}

impl TunnelFacts {
    pub fn forget(&mut self, index: u32) {
        self.queued_tunnels.remove(&index);
        self.tunnel_mtus.remove(&index);
        self.plain_uplinks.remove(&index);
    }

    /// `link` is a tunnel or an uplink.
    pub fn examine(&mut self, link: &Link, qdiscs: Qdiscs) -> Result<()> {
        if is_tunnel(link) {
            self.queued_tunnels.extend(qdiscs.has_queue.then_some(link.index));
            self.tunnel_mtus.insert(link.index, link.mtu);
        } else if !offloads::segments_tunnels(link.index)? {
            self.plain_uplinks.insert(link.index);
        }
        Ok(())
    }

    /// Takes the index of each tunnel's link.
    pub fn describe(&self, links: PerFamily<Option<u32>>) -> Result<Tunnels> {
        Ok(Tunnels {
            links: PerFamily::from_fn(|family| links[family].filter(|index| !self.queued_tunnels.contains(index))),
            mtu: self.tunnel_mtus.values().copied().min().unwrap_or(0),
            local_ports: sysctl::local_ports()?,
            segmentation: if self.plain_uplinks.is_empty() { Segmentation::EveryUplink } else { Segmentation::Kernel },
        })
    }
}
