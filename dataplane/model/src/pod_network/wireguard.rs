//! The WireGuard link, as it is or as it should be. It carries both families, to every Node that encrypts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;

use crate::Family;

pub const LINK: &str = "nodeweir-wg";

/// The size of the outer IP, UDP and WireGuard headers, and the authentication tag.
pub fn overhead(family: Family) -> u32 {
    if family == Family::V4 { 60 } else { 80 }
}

/// In base64 as text, as `wg` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicKey(pub [u8; 32]);

impl FromStr for PublicKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        decode_key(text).map(Self).ok_or_else(|| "it is not 32 bytes in base64".into())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

/// It has neither `Debug` nor `Display`, so that no log or message can hold it.
#[derive(PartialEq, Eq)]
pub struct PrivateKey([u8; 32]);

impl PrivateKey {
    /// Clamps the bytes as the kernel does, so that the key reads back from the link unchanged.
    pub fn new(mut bytes: [u8; 32]) -> Self {
        bytes[0] &= 0xf8;
        bytes[31] = bytes[31] & 0x7f | 0x40;
        Self(bytes)
    }

    pub fn from_base64(text: &str) -> Option<Self> {
        decode_key(text).map(Self::new)
    }

    pub fn expose_base64(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }

    pub fn expose(&self) -> [u8; 32] {
        self.0
    }
}

fn decode_key(text: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text.trim()).ok()?.try_into().ok()
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// It has the node's current private key.
    pub has_key: bool,
    pub port: u16,
    pub mtu: u32,
    pub up: bool,
    pub addresses: BTreeSet<IpAddr>,
    pub peers: BTreeMap<PublicKey, DevicePeer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DevicePeer {
    pub endpoint: Option<SocketAddr>,
    /// The destinations that go to this peer, and the only sources that it may use.
    pub allowed: BTreeSet<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Create,
    SetKey,
    SetPort(u16),
    SetMtu(u32),
    SetUp,
    AddAddress(IpAddr),
    DeleteAddress(IpAddr),
    /// Also starts a handshake, since the peer may be waiting to repeat one that we could not answer.
    AddPeer(PublicKey, DevicePeer),
    SetEndpoint(PublicKey, SocketAddr),
    SetAllowed(PublicKey, BTreeSet<IpNet>),
    DeletePeer(PublicKey),
}

/// A peer that has not changed gets no step, and so keeps its session.
pub fn diff(present: Option<&Device>, new: &Device) -> Vec<Step> {
    let mut steps = Vec::new();
    if present.is_none() {
        steps.push(Step::Create);
    }
    let blank = Device::default();
    let old = present.unwrap_or(&blank);
    if !old.has_key {
        steps.push(Step::SetKey);
    }
    if old.port != new.port {
        steps.push(Step::SetPort(new.port));
    }
    if old.mtu != new.mtu {
        steps.push(Step::SetMtu(new.mtu));
    }
    if !old.up {
        steps.push(Step::SetUp);
    }
    steps.extend(new.addresses.difference(&old.addresses).copied().map(Step::AddAddress));
    steps.extend(old.addresses.difference(&new.addresses).copied().map(Step::DeleteAddress));
    // Old peers first: a Node's former key must not outlast a failure to add its new one.
    steps.extend(old.peers.keys().filter(|key| !new.peers.contains_key(key)).copied().map(Step::DeletePeer));
    for (&key, peer) in &new.peers {
        let Some(known) = old.peers.get(&key) else {
            steps.push(Step::AddPeer(key, peer.clone()));
            continue;
        };
        if let Some(endpoint) = peer.endpoint
            && peer.endpoint != known.endpoint
        {
            steps.push(Step::SetEndpoint(key, endpoint));
        }
        if peer.allowed != known.allowed {
            steps.push(Step::SetAllowed(key, peer.allowed.clone()));
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn keys_come_back_from_their_text(bytes in any::<[u8; 32]>(), cut in 0..43_usize) {
            let public = PublicKey(bytes).to_string();
            let private = PrivateKey::new(bytes);
            prop_assert_eq!(public.parse(), Ok(PublicKey(bytes)));
            prop_assert!(public[..cut].parse::<PublicKey>().is_err());
            prop_assert!(PrivateKey::from_base64(&(private.expose_base64() + "\r\n")) == Some(private));
        }
    }
}
