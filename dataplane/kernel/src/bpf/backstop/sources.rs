//! The maps of the pod network's backstop.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use aya::maps::{HashMap, LpmTrie, MapData};
use ipnet::IpNet;
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::backstop::{OPEN, PodAddresses, mapped};
use nodeweir_model::Family;

use super::{Backstop, BackstopProgram};
use crate::Error;
use crate::bpf::maps::{Prefix, change, fill, remove};
use crate::bpf::{take_map, words};

/// The value of every range that is not [`OPEN`].
const CLOSED: u8 = 0;

/// What the pod network's backstop knows.
pub struct SourceMaps {
    pods: HashMap<MapData, u32, PodAddresses>,
    inner_ranges: LpmTrie<MapData, Words, u8>,
    tunnel_sources: LpmTrie<MapData, Words, u8>,
    encrypted_nodes: LpmTrie<MapData, Words, u8>,
}

impl SourceMaps {
    /// The subdirectory of the bpffs that holds its pins.
    pub const PINS: &str = "sources";

    pub fn load(pins: &Path) -> Result<(Backstop, Self), Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sources"));
        let mut backstop = Backstop::load(object, &pins.join(Self::PINS), BackstopProgram::OF_SOURCES)?;
        let maps = Self {
            pods: take_map(&mut backstop.object, "pods_v1")?,
            inner_ranges: take_map(&mut backstop.object, "inner_ranges_v1")?,
            tunnel_sources: take_map(&mut backstop.object, "tunnel_sources_v1")?,
            encrypted_nodes: take_map(&mut backstop.object, "sealed_nodes_v1")?,
        };
        Ok((backstop, maps))
    }

    /// The addresses behind each pod's link.
    pub fn set_pods(&mut self, pods: &BTreeMap<u32, Vec<IpAddr>>) -> Result<(), Error> {
        let wanted = pods.iter().map(|(&link, addresses)| (link, encode(addresses))).collect();
        fill(&mut self.pods, &wanted).map_err(Error::bpf("tell the backstop of pods' addresses"))
    }

    /// A link without addresses is no pod's.
    pub fn set_pod(&mut self, link: u32, addresses: &[IpAddr]) -> Result<(), Error> {
        let outcome = match (addresses, encode(addresses)) {
            ([], _) => remove(&mut self.pods, link),
            // A write would free the entry under a program that is reading it.
            (_, wanted) if self.pods.get(&link, 0).is_ok_and(|present| present == wanted) => Ok(()),
            (_, wanted) => self.pods.insert(link, wanted, 0),
        };
        outcome.map_err(Error::bpf("tell the backstop of a pod's addresses"))
    }

    pub fn set_ranges(&mut self, ranges: &SourceRanges) -> Result<(), Error> {
        let SourceRanges { own, inner, through_tunnel, encrypted_nodes } = ranges;
        let mut tunnel_sources = prefixes(through_tunnel, OPEN);
        tunnel_sources.extend(prefixes(own, CLOSED));
        let failed = || Error::bpf("tell the backstop of the pod ranges");
        fill(&mut self.inner_ranges, &prefixes(inner, CLOSED)).map_err(failed())?;
        fill(&mut self.tunnel_sources, &tunnel_sources).map_err(failed())?;
        fill(&mut self.encrypted_nodes, &prefixes(encrypted_nodes, CLOSED)).map_err(failed())
    }

    /// Writes only what differs between the two, which must have the same `own`.
    pub fn change_ranges(&mut self, old: &SourceRanges, new: &SourceRanges) -> Result<(), Error> {
        for (map, old, new, value) in [
            (&mut self.inner_ranges, &old.inner, &new.inner, CLOSED),
            (&mut self.tunnel_sources, &old.through_tunnel, &new.through_tunnel, OPEN),
            (&mut self.encrypted_nodes, &old.encrypted_nodes, &new.encrypted_nodes, CLOSED),
        ] {
            change(map, &prefixes(old, value), &prefixes(new, value))
                .map_err(Error::bpf("tell the backstop of a Node's ranges"))?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct SourceRanges {
    /// This node's pod ranges.
    pub own: Vec<IpNet>,
    /// These never arrive on an uplink.
    pub inner: Vec<IpNet>,
    /// These may arrive through a tunnel, except for their part in `own`.
    pub through_tunnel: Vec<IpNet>,
    /// Pods reach these only through WireGuard.
    pub encrypted_nodes: Vec<IpNet>,
}

fn encode(addresses: &[IpAddr]) -> PodAddresses {
    let of = |family: Family| addresses.iter().copied().find(|&ip| family.has(ip)).map(words);
    PodAddresses { ipv4: of(Family::V4).unwrap_or_default()[0], ipv6: of(Family::V6).unwrap_or_default() }
}

/// The entries that give each of the ranges this value in a trie.
fn prefixes(ranges: &[IpNet], value: u8) -> BTreeMap<Prefix, u8> {
    let prefix = |range: &IpNet| match range {
        IpNet::V4(_) => Prefix { length: 96 + u32::from(range.prefix_len()), start: mapped(words(range.network())[0]) },
        IpNet::V6(_) => Prefix { length: range.prefix_len().into(), start: words(range.network()) },
    };
    ranges.iter().map(|range| (prefix(range), value)).collect()
}
