//! A device's offloads: the features of `ethtool`, and the largest packets that the kernel gathers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// `ethtool`'s short and long names, and the kernel's names that they stand for.
const ALIASES: [(&str, &str, &str); 12] = [
    ("rx", "rx-checksumming", "rx-checksum"),
    ("tx", "tx-checksumming", "tx-checksum-*"),
    ("sg", "scatter-gather", "tx-scatter-gather*"),
    ("tso", "tcp-segmentation-offload", "tx-tcp*-segmentation"),
    ("ufo", "udp-fragmentation-offload", "tx-udp-fragmentation"),
    ("gso", "generic-segmentation-offload", "tx-generic-segmentation"),
    ("gro", "generic-receive-offload", "rx-gro"),
    ("lro", "large-receive-offload", "rx-lro"),
    ("rxvlan", "rx-vlan-offload", "rx-vlan-hw-parse"),
    ("txvlan", "tx-vlan-offload", "tx-vlan-hw-insert"),
    ("ntuple", "ntuple-filters", "rx-ntuple-filter"),
    ("rxhash", "receive-hashing", "rx-hashing"),
];

/// In bytes. `None` leaves a size as it is, or is one that the kernel lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OffloadSizes {
    pub gso: Option<u32>,
    pub gro: Option<u32>,
    pub gso_ipv4: Option<u32>,
    pub gro_ipv4: Option<u32>,
}

impl OffloadSizes {
    /// Each with the name of its parameter.
    pub fn named(self) -> [(&'static str, Option<u32>); 4] {
        let Self { gso, gro, gso_ipv4, gro_ipv4 } = self;
        [("gsoMaxSize", gso), ("groMaxSize", gro), ("gsoIPv4MaxSize", gso_ipv4), ("groIPv4MaxSize", gro_ipv4)]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Offloads {
    pub features: BTreeMap<String, bool>,
    pub sizes: OffloadSizes,
}

/// A link's features, by the kernel's names.
#[derive(Clone, Debug, Default)]
pub struct LinkFeatures {
    pub all: BTreeSet<String>,
    pub changeable: BTreeSet<String>,
    pub wanted: BTreeSet<String>,
    pub active: BTreeSet<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FeatureError {
    #[error("ethtool.features: the kernel has no feature {0:?}")]
    Unknown(String),
    #[error("ethtool.features: the device cannot turn {name} {}", if *.is_on { "on" } else { "off" })]
    Fixed { name: String, is_on: bool },
}

impl LinkFeatures {
    /// The kernel's features that a user's name stands for.
    fn meant_by(&self, name: &str) -> Result<Vec<&String>, FeatureError> {
        let alias = ALIASES.iter().find(|(short, long, _)| [*short, *long].contains(&name));
        let pattern = alias.map(|(.., pattern)| *pattern);
        let is_meant = |feature: &&String| match pattern.and_then(|it| it.split_once('*')) {
            Some((start, end)) => feature.starts_with(start) && feature.ends_with(end),
            None => *feature == pattern.unwrap_or(name),
        };
        let meant: Vec<&String> = self.all.iter().filter(is_meant).collect();
        if meant.is_empty() { Err(FeatureError::Unknown(name.into())) } else { Ok(meant) }
    }

    /// What to ask of the kernel. A feature's own name wins over an alias that covers it.
    pub fn changes(&self, asked: &BTreeMap<String, bool>) -> Result<BTreeMap<String, bool>, FeatureError> {
        let mut changes = BTreeMap::new();
        for (name, &is_on) in asked {
            let meant = self.meant_by(name)?.into_iter().filter(|feature| self.changeable.contains(*feature));
            changes.extend(meant.map(|feature| (feature.clone(), asked.get(feature).copied().unwrap_or(is_on))));
        }
        Ok(changes)
    }

    /// Call once the changes are made. As in `ethtool`, an alias is on if any of its features is.
    pub fn confirm(&self, asked: &BTreeMap<String, bool>) -> Result<(), FeatureError> {
        for (name, &is_on) in asked {
            let mut meant = self.meant_by(name)?;
            meant.retain(|feature| *feature == name || !asked.contains_key(*feature));
            if !meant.is_empty() && meant.iter().any(|feature| self.active.contains(*feature)) != is_on {
                return Err(FeatureError::Fixed { name: name.clone(), is_on });
            }
        }
        Ok(())
    }

    /// Refuses what no change could bring about.
    pub fn ensure_possible(&self, asked: &BTreeMap<String, bool>) -> Result<(), FeatureError> {
        let mut best = self.clone();
        for (feature, is_on) in self.changes(asked)? {
            _ = if is_on { best.active.insert(feature) } else { best.active.remove(&feature) };
        }
        best.confirm(asked)
    }

    /// The changes that bring the link back to how it is now.
    pub fn as_changes(&self) -> BTreeMap<String, bool> {
        self.changeable.iter().map(|feature| (feature.clone(), self.wanted.contains(feature))).collect()
    }
}

#[test]
fn an_alias_stands_for_the_features_that_the_device_can_change() {
    let names = |all: &[&str]| all.iter().map(|name| name.to_string()).collect();
    let link = LinkFeatures {
        all: names(&["tx-tcp-segmentation", "tx-tcp6-segmentation", "tx-tcp-ecn-segmentation", "rx-lro", "highdma"]),
        changeable: names(&["tx-tcp-segmentation", "tx-tcp6-segmentation"]),
        wanted: names(&["tx-tcp-segmentation"]),
        active: names(&["tx-tcp-segmentation", "highdma"]),
    };
    let asked = |all: &[(&str, bool)]| all.iter().map(|&(name, is_on)| (name.to_string(), is_on)).collect();
    let mixed = asked(&[("tso", false), ("tx-tcp6-segmentation", true), ("lro", false)]);
    assert_eq!(link.changes(&mixed), Ok(asked(&[("tx-tcp-segmentation", false), ("tx-tcp6-segmentation", true)])));
    assert_eq!(link.ensure_possible(&mixed), Ok(()));
    let problem = |name, is_on| link.ensure_possible(&asked(&[(name, is_on)])).unwrap_err().to_string();
    assert_eq!(problem("lro", true), "ethtool.features: the device cannot turn lro on");
    assert_eq!(problem("highdma", false), "ethtool.features: the device cannot turn highdma off");
    assert_eq!(problem("tx-*", false), "ethtool.features: the kernel has no feature \"tx-*\"");
}
