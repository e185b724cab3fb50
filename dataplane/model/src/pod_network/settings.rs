//! The settings that all nodes should share. Each agent publishes its own, so that `doctor` can compare them,
//! and so that the others know whether it encrypts.

use std::collections::BTreeMap;
use std::fmt;

use super::peers::{Encryption, EncryptionState, Underlay};
use super::wireguard::PublicKey;

const UNDERLAY: &str = "underlay";
const PORT: &str = "vxlan-port";
const ENCRYPTION: &str = "encryption";
const WIREGUARD_PORT: &str = "wireguard-port";
/// No agent writes a longer text, so the rest is ignored.
const LONGEST: usize = 512;

/// By the names of their flags. Written as `name=value`, with commas between them. A later version may add more.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedSettings(BTreeMap<String, String>);

impl SharedSettings {
    pub(super) fn new(underlay: Underlay, tunnel_port: u16, pod_mtu: u32, encryption: Encryption) -> Self {
        let underlay = match underlay {
            Underlay::Auto => "auto",
            Underlay::Direct => "direct",
            Underlay::Vxlan => "vxlan",
        };
        let mut text = format!("{UNDERLAY}={underlay},{PORT}={tunnel_port},pod-mtu={pod_mtu}");
        if let Encryption::WireGuard { port } = encryption {
            text += &format!(",{ENCRYPTION}=wireguard,{WIREGUARD_PORT}={port}");
        }
        Self::read(&text)
    }

    pub fn read(text: &str) -> Self {
        let pairs = text[..text.floor_char_boundary(LONGEST)].split(',').filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// For a Node with these settings and this key. Settings that we do not understand never turn encryption off.
    pub fn encryption_state(&self, key: Option<PublicKey>) -> EncryptionState {
        let port = self.0.get(WIREGUARD_PORT).and_then(|text| text.parse().ok());
        match (self.0.get(ENCRYPTION).map(String::as_str), key, port) {
            (Some("none"), ..) => EncryptionState::Clear,
            (None, ..) if self.0.contains_key(UNDERLAY) => EncryptionState::Clear,
            (None, ..) => EncryptionState::Silent,
            (Some("wireguard"), Some(key), Some(port @ 1..)) => EncryptionState::WireGuard { key, port },
            (Some(_), ..) => EncryptionState::Keyless,
        }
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
    let own = SharedSettings::new(Underlay::Auto, 4789, 1450, Encryption::None);
    assert_eq!(own.to_string(), "pod-mtu=1450,underlay=auto,vxlan-port=4789");
    let later = SharedSettings::read("vxlan-port=8472,encryption=wireguard,nonsense,pod-mtu=1450");
    assert_eq!(own.differences(&later), ["--vxlan-port is 8472 there and 4789 here"]);
    assert_eq!([true, false].map(|is_tunnel| own.breaks_path(&later, is_tunnel)), [true, false]);
}

#[test]
fn only_an_agents_own_word_means_the_clear() {
    let key = PublicKey([7; 32]);
    let own = SharedSettings::new(Underlay::Auto, 4789, 1440, Encryption::WireGuard { port: 51820 }).to_string();
    assert_eq!(own, "encryption=wireguard,pod-mtu=1440,underlay=auto,vxlan-port=4789,wireguard-port=51820");
    assert_eq!(SharedSettings::read(&own).encryption_state(None), EncryptionState::Keyless);
    for (text, encryption_state) in [
        (&*own, EncryptionState::WireGuard { key, port: 51820 }),
        ("pod-mtu=1450,underlay=auto,vxlan-port=4789", EncryptionState::Clear),
        ("encryption=none", EncryptionState::Clear),
        ("", EncryptionState::Silent),
        ("nonsense=1", EncryptionState::Silent),
        ("encryption=ipsec,underlay=auto", EncryptionState::Keyless),
        ("encryption=wireguard,underlay=auto,wireguard-port=0", EncryptionState::Keyless),
    ] {
        assert_eq!(SharedSettings::read(text).encryption_state(Some(key)), encryption_state, "{text}");
    }
}
