//! How this node reaches the pods of other nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::wireguard::PublicKey;
use crate::Family;

/// What the pod network needs to know of a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// At most one of each family, the primary first.
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// Seconds since the epoch.
    pub created: i64,
    /// The prefixes that the Node's agent reaches without a router. `None` if it has not published them.
    pub on_link: Option<Vec<IpNet>>,
    pub encryption_state: EncryptionState,
}

/// What a Node's agent has published about encryption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EncryptionState {
    /// No agent has run there yet, or the Node has lost its annotations.
    #[default]
    Silent,
    Clear,
    /// It must encrypt, but cannot.
    Keyless,
    WireGuard {
        key: PublicKey,
        port: u16,
    },
}

impl EncryptionState {
    pub fn encrypts(self) -> bool {
        matches!(self, Self::Keyless | Self::WireGuard { .. })
    }

    pub fn key(self) -> Option<PublicKey> {
        if let Self::WireGuard { key, .. } = self { Some(key) } else { None }
    }
}

impl Peer {
    pub fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&ip| family.has(ip))
    }

    /// Where this Node's tunnels send the packets for `other`.
    pub(super) fn tunnel_address_of(&self, other: &Self) -> Option<IpAddr> {
        Family::ALL.into_iter().find_map(|family| self.address(family).and(other.address(family)))
    }

    /// Of a Node that has published nothing, we assume that it sees the link as we do.
    fn has_on_link(&self, other: IpAddr) -> bool {
        self.on_link.as_ref().is_none_or(|prefixes| prefixes.iter().any(|prefix| prefix.contains(&other)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Underlay {
    /// Direct between two nodes that each have the other on-link, and VXLAN between the others.
    #[default]
    Auto,
    Direct,
    Vxlan,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    #[default]
    None,
    WireGuard {
        port: u16,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerPath {
    Direct { node: IpAddr },
    Tunnel { node: IpAddr },
    Encrypted { name: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// The two nodes have no addresses of a family that could carry the range.
    NoAddress,
    /// The range overlaps one of this node, or equals one of a newer node.
    Taken { by: String },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths<'a> {
    pub paths: BTreeMap<IpNet, PeerPath>,
    /// The Node of each range that has a path.
    pub owners: BTreeMap<IpNet, &'a Peer>,
    pub unreachable: Vec<(String, IpNet, Unreachable)>,
}

/// Chooses a path to each pod range of each node but `own_name`.
pub fn choose_paths<'a>(
    own_name: &str,
    nodes: &'a BTreeMap<String, Peer>,
    underlay: Underlay,
    on_link: impl Fn(IpAddr) -> bool,
    is_encrypted: impl Fn(&str) -> bool,
) -> Paths<'a> {
    let mut chosen = Paths::default();
    let Some(own) = nodes.get(own_name) else { return chosen };
    let mut peers: Vec<_> = nodes.iter().filter(|(name, _)| *name != own_name).collect();
    // If two Nodes have the same range, the newer one has replaced a dead one, so it wins.
    peers.sort_by_key(|(_, peer)| std::cmp::Reverse(peer.created));
    let mut owners: BTreeMap<IpNet, &str> = BTreeMap::new();
    for (name, peer) in peers {
        for &range in &peer.pod_ranges {
            let overlaps = |other: &IpNet| other.contains(&range) || range.contains(other);
            let owner =
                if own.pod_ranges.iter().any(overlaps) { own_name } else { owners.entry(range).or_insert(name) };
            let found = if owner != name {
                Err(Unreachable::Taken { by: owner.to_owned() })
            } else if is_encrypted(name) {
                Ok(PeerPath::Encrypted { name: name.clone() })
            } else {
                path(own, peer, Family::of(range.addr()), underlay, &on_link).ok_or(Unreachable::NoAddress)
            };
            match found {
                Ok(path) => {
                    chosen.paths.insert(range, path);
                    chosen.owners.insert(range, peer);
                }
                Err(reason) => chosen.unreachable.push((name.clone(), range, reason)),
            }
        }
    }
    chosen
}

/// Both ends must choose alike, or reverse-path filtering drops the replies.
fn path(
    own: &Peer,
    peer: &Peer,
    family: Family,
    underlay: Underlay,
    on_link: impl Fn(IpAddr) -> bool,
) -> Option<PeerPath> {
    let shared = |family| own.address(family).and(peer.address(family));
    let direct = shared(family).map(|node| PeerPath::Direct { node });
    let tunnel = own.tunnel_address_of(peer).map(|node| PeerPath::Tunnel { node });
    let is_mutual = shared(family).is_some_and(on_link) && own.address(family).is_some_and(|ip| peer.has_on_link(ip));
    match underlay {
        Underlay::Direct => direct,
        Underlay::Auto if is_mutual => direct,
        Underlay::Auto | Underlay::Vxlan => tunnel,
    }
}
