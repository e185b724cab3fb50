//! The settings that all nodes should share. Each agent publishes its own, so that `doctor` can compare them.

use std::collections::BTreeMap;
use std::fmt;

use super::Underlay;

const UNDERLAY: &str = "underlay";
const PORT: &str = "vxlan-port";
/// The rest of a longer text is no agent's work, and is ignored.
const LONGEST: usize = 512;

/// By the names of their flags. Written as `name=value`, with commas between them. A later version may add more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedSettings(BTreeMap<String, String>);

impl SharedSettings {
    pub(super) fn new(underlay: Underlay, tunnel_port: u16, pod_mtu: u32) -> Self {
        let underlay = match underlay {
            Underlay::Auto => "auto",
            Underlay::Direct => "direct",
            Underlay::Vxlan => "vxlan",
        };
        Self::read(&format!("{UNDERLAY}={underlay},{PORT}={tunnel_port},pod-mtu={pod_mtu}"))
    }

    pub fn read(text: &str) -> Self {
        let pairs = text[..text.floor_char_boundary(LONGEST)].split(',').filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// One phrase for each setting that both nodes have, with different values.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let differing = self.0.iter().filter(|(name, _)| self.differs(other, name));
        differing.map(|(name, own)| format!("--{name} is {} there and {own} here", other.0[name])).collect()
    }

    /// Whether the differences can keep all packets from passing.
    pub fn breaks_path(&self, other: &Self, is_tunnel: bool) -> bool {
        self.differs(other, UNDERLAY) || is_tunnel && self.differs(other, PORT)
    }

    fn differs(&self, other: &Self, name: &str) -> bool {
        self.0.get(name).zip(other.0.get(name)).is_some_and(|(own, others)| own != others)
    }
}

impl fmt::Display for SharedSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|(name, value)| format!("{name}={value}"))).join(","))
    }
}

#[test]
fn every_version_writes_this_and_compares_only_what_both_have() {
    let own = SharedSettings::new(Underlay::Auto, 4789, 1450);
    assert_eq!(own.to_string(), "pod-mtu=1450,underlay=auto,vxlan-port=4789");
    let later = SharedSettings::read("vxlan-port=8472,encryption=wireguard,nonsense,pod-mtu=1450");
    assert_eq!(own.differences(&later), ["--vxlan-port is 8472 there and 4789 here"]);
    assert_eq!([true, false].map(|is_tunnel| own.breaks_path(&later, is_tunnel)), [true, false]);
}
