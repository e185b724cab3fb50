//! Decides which pairs of nodes encrypt, and with which keys.
//!
//! Both ends go by what the two have published, so they switch at the same event of the API server. A pair goes
//! unencrypted only if a Node has published that it does not encrypt, and never because of a fault.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use super::peers::{EncryptionState, Peer};
use super::wireguard::PublicKey;

/// How this node deals with one other Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    /// Pods' packets go through WireGuard, or nowhere.
    pub is_encrypted: bool,
    pub contact: Result<(PublicKey, SocketAddr), PeeringProblem>,
}

/// Why a Node cannot be a peer of the WireGuard link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeeringProblem {
    NotSwitched,
    Silent,
    NoKey,
    KeyTaken { by: String },
    NoCommonFamily,
    InPodRange,
}

impl fmt::Display for PeeringProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSwitched => write!(f, "its agent runs without encryption"),
            Self::Silent => write!(f, "no agent has published its settings"),
            Self::NoKey => write!(f, "it has published no usable key"),
            Self::KeyTaken { by } => write!(f, "it has published the key of Node {by}"),
            Self::NoCommonFamily => write!(f, "we share no address family with it"),
            Self::InPodRange => write!(f, "its address is in a pod range"),
        }
    }
}

/// A pair for each other Node that has pod ranges. `is_unencrypted` tells if we have an unencrypted route to it now.
pub(super) fn pair_up(
    own_name: &str,
    own: &Peer,
    nodes: &BTreeMap<String, Peer>,
    is_unencrypted: impl Fn(&Peer) -> bool,
) -> BTreeMap<String, Pair> {
    let mut holders = key_holders(nodes);
    // The kernel takes no peer that has the link's own key.
    if let Some(key) = own.encryption_state.key() {
        holders.insert(key, own_name);
    }
    let contact = |name: &str, peer: &Peer| match peer.encryption_state {
        EncryptionState::Silent => Err(PeeringProblem::Silent),
        EncryptionState::Clear => Err(PeeringProblem::NotSwitched),
        EncryptionState::Keyless => Err(PeeringProblem::NoKey),
        EncryptionState::WireGuard { key, .. } if holders[&key] != name => {
            Err(PeeringProblem::KeyTaken { by: holders[&key].into() })
        }
        EncryptionState::WireGuard { key, port } => {
            own.tunnel_address_of(peer).map(|ip| (key, SocketAddr::new(ip, port))).ok_or(PeeringProblem::NoCommonFamily)
        }
    };
    let is_encrypted = |peer: &Peer| match peer.encryption_state {
        EncryptionState::Clear => false,
        encryption_state if encryption_state.encrypts() && own.encryption_state.encrypts() => true,
        // One of the two has published nothing. It may have no agent yet, or have lost its annotations, so the pair
        // stays as it is.
        _ => !is_unencrypted(peer),
    };
    let others = nodes.iter().filter(|(name, peer)| *name != own_name && !peer.pod_ranges.is_empty());
    others
        .map(|(name, it)| (name.clone(), Pair { is_encrypted: is_encrypted(it), contact: contact(name, it) }))
        .collect()
}

/// This Node's published key, if an older Node has it too, as after a disk was cloned.
pub(super) fn taken_key(own_name: &str, own: &Peer, nodes: &BTreeMap<String, Peer>) -> Option<PublicKey> {
    own.encryption_state.key().filter(|key| key_holders(nodes).get(key).is_some_and(|&holder| holder != own_name))
}

/// The oldest Node that has published each key.
fn key_holders(nodes: &BTreeMap<String, Peer>) -> BTreeMap<PublicKey, &str> {
    let mut newest_first = Vec::from_iter(nodes);
    newest_first.sort_by_key(|&(name, peer)| std::cmp::Reverse((peer.created, name)));
    newest_first.into_iter().filter_map(|(name, peer)| Some((peer.encryption_state.key()?, &**name))).collect()
}
