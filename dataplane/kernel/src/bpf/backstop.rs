//! Backstops are programs that stop packets while the table that should filter them is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use aya::Ebpf;
use aya::maps::{HashMap, LpmTrie, MapData};
use aya::programs::TcAttachType::{Egress, Ingress};
use ipnet::IpNet;
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::backstop::{OPEN, PodAddresses, mapped, needs};
use nodeweir_link::packet_path::clsact;
use nodeweir_model::Family;
use nodeweir_model::policy::Path as PolicyPath;

use super::hook::{AttachPoint, LinkPins, loaded};
use super::maps::{Prefix, fill};
use super::{Hook, Logging, take_map, words};
use crate::Error;

/// What the program finds in a packet that has lost the link that it came from.
const UNKNOWN_LINK: u32 = 0;
/// The value of every range that is not [`OPEN`].
const CLOSED: u8 = 0;

/// One of the backstops' programs, named after where it is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackstopProgram {
    /// These three check sources. A link has at most one of them.
    FromPod,
    FromUplink,
    FromTunnel,
    /// These two are policy's.
    ToNode,
    Leaving,
}

impl BackstopProgram {
    pub const OF_SOURCES: &[Self] = &[Self::FromPod, Self::FromUplink, Self::FromTunnel];
    pub const OF_POLICY: &[Self] = &[Self::ToNode, Self::Leaving];

    fn name(self) -> &'static str {
        match self {
            Self::FromPod => "nodeweir_pod",
            Self::FromUplink => "nodeweir_uplink",
            Self::FromTunnel => "nodeweir_tunnel",
            Self::ToNode => "nodeweir_enter",
            Self::Leaving => "nodeweir_leave",
        }
    }

    fn point(self) -> AttachPoint {
        let side = if self.is_on_egress() { Egress } else { Ingress };
        AttachPoint::Early(side, clsact::BACKSTOPS + self as u16)
    }

    pub fn is_on_egress(self) -> bool {
        self == Self::Leaving
    }

    /// For [`Hook::Clsact`], which has no pin to remove.
    pub fn detach(self, link: &str) {
        Hook::detach(link, self.point());
    }
}

/// One feature's programs, and their attachments.
pub struct Backstop {
    object: Ebpf,
    pins: BTreeMap<BackstopProgram, LinkPins>,
}

impl Backstop {
    fn load(object: &[u8], directory: &Path, programs: &[BackstopProgram]) -> Result<Self, Error> {
        let mut object = super::load(object, directory, Logging::Off)?;
        let mut pins = BTreeMap::new();
        for &program in programs {
            loaded(&mut object, program.name())?;
            pins.insert(program, LinkPins::open(directory.join(program.name()))?);
        }
        Ok(Self { object, pins })
    }

    /// `program` must be one of this feature's.
    pub fn attach(&mut self, hook: Hook, program: BackstopProgram, index: u32, name: &str) -> Result<(), Error> {
        let pin = self.pins[&program].of(index);
        // An earlier agent may have used the other hook, and a tunnel's program must not run twice.
        match hook {
            Hook::Tcx => program.detach(name),
            Hook::Clsact => drop(std::fs::remove_file(&pin)),
        }
        hook.attach(loaded(&mut self.object, program.name())?, name, program.point(), &pin)
    }

    /// Removes the pins that are not `wanted`.
    pub fn retain(&self, wanted: impl Fn(BackstopProgram, u32) -> bool) -> Result<(), Error> {
        self.pins.iter().try_for_each(|(&program, pins)| pins.retain(|index| wanted(program, index)))
    }
}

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
        let encode = |addresses: &[IpAddr]| {
            let of = |family: Family| addresses.iter().copied().find(|&ip| family.has(ip)).map(words);
            PodAddresses { ipv4: of(Family::V4).unwrap_or_default()[0], ipv6: of(Family::V6).unwrap_or_default() }
        };
        let wanted = pods.iter().map(|(&link, addresses)| (link, encode(addresses))).collect();
        fill(&mut self.pods, &wanted).map_err(Error::bpf("tell the backstop of pods' addresses"))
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

/// The packets of one family that need the policy table on their way to or from the link with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub link: u32,
    pub family: Family,
    pub passage: Passage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Passage {
    /// Out through the link, to a pod.
    Ingress,
    /// In through the link, and routed on.
    Egress,
    /// In through the link, to the node.
    ToNode,
    /// Through a bridge, between two of its ports that both have this need.
    BetweenPorts,
}

impl From<PolicyPath> for Passage {
    fn from(path: PolicyPath) -> Self {
        match path {
            PolicyPath::Ingress => Self::Ingress,
            PolicyPath::Egress => Self::Egress,
            PolicyPath::ToNode => Self::ToNode,
        }
    }
}

/// What policy's backstop knows.
pub struct PolicyNeeds {
    map: HashMap<MapData, u32, u32>,
    /// What the map holds.
    bits: BTreeMap<u32, u32>,
}

impl PolicyNeeds {
    /// The subdirectory of the bpffs that holds its pins.
    pub const PINS: &str = "isolation";

    pub fn load(pins: &Path) -> Result<(Backstop, Self), Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/isolation"));
        let mut backstop = Backstop::load(object, &pins.join(Self::PINS), BackstopProgram::OF_POLICY)?;
        let map: HashMap<_, u32, u32> = take_map(&mut backstop.object, "needs_v1")?;
        let bits = map.iter().collect::<Result<_, _>>().map_err(Error::bpf("read the backstop's links"))?;
        Ok((backstop, Self { map, bits }))
    }

    pub fn set(&mut self, needs: &BTreeSet<Need>) -> Result<(), Error> {
        self.write(bits(needs))
    }

    /// Drops all but these, and adds none.
    pub fn retain(&mut self, needs: &BTreeSet<Need>) -> Result<(), Error> {
        let common = |(link, new): (u32, u32)| Some((link, self.bits.get(&link)? & new));
        self.write(bits(needs).into_iter().filter_map(common).collect())
    }

    fn write(&mut self, wanted: BTreeMap<u32, u32>) -> Result<(), Error> {
        if wanted != self.bits {
            fill(&mut self.map, &wanted).map_err(Error::bpf("tell the backstop of the pods under policy"))?;
            self.bits = wanted;
        }
        Ok(())
    }
}

fn bits(all: &BTreeSet<Need>) -> BTreeMap<u32, u32> {
    let mut links = BTreeMap::new();
    for &Need { link, family, passage } in all {
        let bit = match passage {
            Passage::Ingress => needs::INGRESS,
            Passage::Egress => needs::EGRESS,
            Passage::ToNode => needs::TO_NODE,
            Passage::BetweenPorts => needs::BETWEEN_PORTS,
        };
        let bit = if family == Family::V6 { bit << needs::IPV6 } else { bit };
        *links.entry(link).or_default() |= bit;
        if passage == Passage::Egress {
            *links.entry(UNKNOWN_LINK).or_default() |= bit;
        }
    }
    links
}

/// The entries that give each of the ranges this value in a trie.
fn prefixes(ranges: &[IpNet], value: u8) -> BTreeMap<Prefix, u8> {
    let prefix = |range: &IpNet| match range {
        IpNet::V4(_) => Prefix { length: 96 + u32::from(range.prefix_len()), start: mapped(words(range.network())[0]) },
        IpNet::V6(_) => Prefix { length: range.prefix_len().into(), start: words(range.network()) },
    };
    ranges.iter().map(|range| (prefix(range), value)).collect()
}
