//! One Node's part of the [`Network`].

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::network::{Network, RouteTable, Tunnel};
use super::wireguard::Device;
use crate::{Family, PerFamily};

/// The routes of `network` to these destinations.
pub(super) fn routes_to(network: &Network, destinations: &[IpNet]) -> Network {
    let mut part = Network::default();
    for table in [RouteTable::Main, RouteTable::Nodes, RouteTable::Guards] {
        let found = destinations.iter().filter_map(|it| Some((*it, network.table(table).get(it)?.clone())));
        part.table_mut(table).extend(found);
    }
    part
}

/// `alone` was planned as if there were no other Node. Its part has the links of `whole`, but none of their settings,
/// so that the steps between two parts change only routes, neighbours and peers.
pub(super) fn of(alone: &Network, destinations: &[IpNet], whole: &Network) -> Network {
    let tunnel = |family: Family| {
        let neighbours: BTreeSet<_> = alone.tunnels[family].iter().flat_map(|it| &it.neighbours).copied().collect();
        whole.tunnels[family].as_ref().map(|_| Tunnel { up: true, neighbours, ..Tunnel::default() })
    };
    let device = |it: &Device| Device { has_key: true, up: true, peers: it.peers.clone(), ..Device::default() };
    Network {
        tunnels: PerFamily::from_fn(tunnel),
        wireguard: alone.wireguard.as_ref().map(device),
        ..routes_to(alone, destinations)
    }
}

/// Puts the part `new` in the place of `old`.
pub(super) fn replace(whole: &mut Network, old: &Network, new: &Network) {
    for table in RouteTable::ALL {
        replace_entries(whole.table_mut(table), old.table(table), new.table(table));
    }
    for family in Family::ALL {
        if let (Some(whole), Some(old), Some(new)) =
            (&mut whole.tunnels[family], &old.tunnels[family], &new.tunnels[family])
        {
            for neighbour in &old.neighbours {
                whole.neighbours.remove(neighbour);
            }
            whole.neighbours.extend(&new.neighbours);
        }
    }
    if let (Some(whole), Some(old), Some(new)) = (&mut whole.wireguard, &old.wireguard, &new.wireguard) {
        replace_entries(&mut whole.peers, &old.peers, &new.peers);
    }
}

pub(super) fn replace_entries<K: Ord + Clone, V: Clone>(
    whole: &mut BTreeMap<K, V>,
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) {
    for key in old.keys() {
        whole.remove(key);
    }
    whole.extend(new.clone());
}
