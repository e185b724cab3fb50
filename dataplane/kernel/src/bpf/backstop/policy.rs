//! The map of policy's backstop.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use aya::maps::{HashMap, MapData};
use nodeweir_ebpf_common::backstop::needs;
use nodeweir_model::Family;
use nodeweir_model::policy::Path as PolicyPath;

use super::{Backstop, BackstopProgram};
use crate::Error;
use crate::bpf::maps::remove;
use crate::bpf::take_map;

/// What the program finds in a packet that has lost the link that it came from.
const UNKNOWN_LINK: u32 = 0;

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

    pub fn add(&mut self, need: Need) -> Result<(), Error> {
        for (link, bit) in bits(&[need].into()) {
            self.write_link(link, self.bits_of(link) | bit)?;
        }
        Ok(())
    }

    pub fn remove(&mut self, need: Need) -> Result<(), Error> {
        let bit = need.bit();
        self.write_link(need.link, self.bits_of(need.link) & !bit)?;
        if need.passage == Passage::Egress && self.bits.range(UNKNOWN_LINK + 1..).all(|(_, bits)| bits & bit == 0) {
            self.write_link(UNKNOWN_LINK, self.bits_of(UNKNOWN_LINK) & !bit)?;
        }
        Ok(())
    }

    fn bits_of(&self, link: u32) -> u32 {
        self.bits.get(&link).copied().unwrap_or(0)
    }

    fn write(&mut self, wanted: BTreeMap<u32, u32>) -> Result<(), Error> {
        // These go first, so that a full map has room for the new entries.
        for link in Vec::from_iter(self.bits.keys().copied().filter(|link| !wanted.contains_key(link))) {
            self.write_link(link, 0)?;
        }
        wanted.into_iter().try_for_each(|(link, bits)| self.write_link(link, bits))
    }

    fn write_link(&mut self, link: u32, bits: u32) -> Result<(), Error> {
        let failed = Error::bpf("tell the backstop of the pods under policy");
        match (self.bits.get(&link), bits) {
            (None, 0) => {}
            (Some(_), 0) => {
                remove(&mut self.map, link).map_err(failed)?;
                self.bits.remove(&link);
            }
            (Some(&present), _) if present == bits => {}
            _ => {
                self.map.insert(link, bits, 0).map_err(failed)?;
                self.bits.insert(link, bits);
            }
        }
        Ok(())
    }
}

impl Need {
    fn bit(self) -> u32 {
        let bit = match self.passage {
            Passage::Ingress => needs::INGRESS,
            Passage::Egress => needs::EGRESS,
            Passage::ToNode => needs::TO_NODE,
            Passage::BetweenPorts => needs::BETWEEN_PORTS,
        };
        if self.family == Family::V6 { bit << needs::IPV6 } else { bit }
    }
}

fn bits(all: &BTreeSet<Need>) -> BTreeMap<u32, u32> {
    let mut links = BTreeMap::new();
    for need in all {
        *links.entry(need.link).or_default() |= need.bit();
        if need.passage == Passage::Egress {
            *links.entry(UNKNOWN_LINK).or_default() |= need.bit();
        }
    }
    links
}
