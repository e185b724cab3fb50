//! Adds the WireGuard link to a plan, and the routes that keep pods' packets from going round it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::encryption::{Pair, PeeringProblem};
use super::network::{Hop, Network};
use super::peers::Peer;
use super::prefixes::prefixes;
use super::wireguard::{self, Device, DevicePeer};
use crate::Family;
use crate::links::Target;

/// The destinations that pods reach through WireGuard, or not at all. Each comes with its Node's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncryptedDestinations {
    pub ranges: BTreeMap<IpNet, String>,
    pub addresses: BTreeMap<IpAddr, String>,
}

/// The addresses of the encrypted pairs' Nodes. Of two Nodes with one address, the newer has replaced the other.
pub(super) fn addresses(
    own: &Peer,
    nodes: &BTreeMap<String, Peer>,
    pairs: &BTreeMap<String, Pair>,
) -> BTreeMap<IpAddr, String> {
    let mut oldest_first = Vec::from_iter(pairs.keys());
    oldest_first.sort_by_key(|name| nodes[*name].created);
    let each =
        oldest_first.into_iter().flat_map(|name| nodes[name].addresses.iter().map(move |&ip| (ip, name.clone())));
    let mut owners = BTreeMap::from_iter(each);
    // No peer may send with a source of this node's.
    let is_own = |ip: &IpAddr| own.addresses.contains(ip) || own.pod_ranges.iter().any(|range| range.contains(ip));
    owners.retain(|ip, name| pairs[name].is_encrypted && !is_own(ip));
    owners
}

/// The link cannot reach an endpoint that is routed into it. Its packets would go round for ever.
pub(super) fn reject_looping_endpoints(pairs: &mut BTreeMap<String, Pair>, encrypted: &EncryptedDestinations) {
    let loops = |ip: IpAddr| prefixes(ip.into()).any(|it| encrypted.ranges.contains_key(&it));
    for pair in pairs.values_mut().filter(|pair| pair.contact.as_ref().is_ok_and(|it| loops(it.1.ip()))) {
        pair.contact = Err(PeeringProblem::InPodRange);
    }
}

/// A Node whose pair is still in the clear is a peer too, with nothing allowed. So it can shake hands as it switches.
pub(super) fn peers(
    own: &Peer,
    nodes: &BTreeMap<String, Peer>,
    pairs: &BTreeMap<String, Pair>,
    encrypted: &EncryptedDestinations,
) -> BTreeMap<wireguard::PublicKey, DevicePeer> {
    // A Node chooses its own address, and must not get a pod's packets by choosing that pod's. But if a range holds
    // this node too, the fault lies with the range.
    let is_plausible = |range: &&IpNet| !own.addresses.iter().any(|ip| range.contains(ip));
    let of_nodes = nodes.values().flat_map(|peer| &peer.pod_ranges).filter(is_plausible);
    let pod_ranges = BTreeSet::from_iter(of_nodes.chain(encrypted.ranges.keys()));
    let addresses = encrypted.addresses.iter().map(|(&ip, name)| (IpNet::from(ip), name));
    let addresses = addresses.filter(|&(address, _)| !prefixes(address).any(|it| pod_ranges.contains(&it)));
    let mut allowed = BTreeMap::<_, BTreeSet<_>>::new();
    for (range, name) in addresses.chain(encrypted.ranges.iter().map(|(&range, name)| (range, name))) {
        allowed.entry(name).or_default().insert(range);
    }
    let peer = |(name, pair): (&String, &Pair)| {
        let &(key, endpoint) = pair.contact.as_ref().ok()?;
        Some((key, DevicePeer { endpoint: Some(endpoint), allowed: allowed.get(name).cloned().unwrap_or_default() }))
    };
    pairs.iter().filter_map(peer).collect()
}

/// What is left of the uplink's MTU. It does not wait for a peer, so that early pods get the right one.
pub(super) fn mtu(own: &Peer, peers: &BTreeMap<wireguard::PublicKey, DevicePeer>, uplink_mtu: u32) -> u32 {
    let uses_ipv6 =
        own.address(Family::V4).is_none() || peers.values().flat_map(|it| it.endpoint).any(|it| it.is_ipv6());
    uplink_mtu.saturating_sub(wireguard::overhead(if uses_ipv6 { Family::V6 } else { Family::V4 }))
}

/// `spare` are the ranges that no Node needs now, but that may hold pods all the same.
pub(super) fn add(
    network: &mut Network,
    own: &Peer,
    device: Device,
    encrypted: &EncryptedDestinations,
    spare: impl Iterator<Item = IpNet>,
) {
    // A guard within another route's range would take packets from that route.
    let is_routed = |range: &IpNet| prefixes(*range).any(|it| network.routes.contains_key(&it));
    let guarded: Vec<_> = spare.filter(|range| !is_routed(range)).chain(encrypted.ranges.keys().copied()).collect();
    network.guards = guarded.into_iter().map(|range| (range, Hop::Plain(Target::Unreachable))).collect();
    network.marked_families = device.addresses.iter().chain(&own.addresses).map(|&ip| Family::of(ip)).collect();
    network.marked_routes = network.marked_families.iter().map(|it| (it.everything(), Hop::WireGuard)).collect();
    network.wireguard = Some(device);
}
