//! A model of the kernel, to take the steps.

use nodeweir_model::links::Neighbour;
use nodeweir_model::pod_network::wireguard::{self, Device};
use nodeweir_model::pod_network::*;

/// Does to `network` what the kernel would, and panics where the kernel would refuse or lose packets.
pub fn apply(network: &mut Network, step: Step) {
    let Network { routes, tunnels, node_routes, node_route_sources, wireguard, marked_families, .. } = network;
    match step {
        Step::DeleteTunnel(family) => {
            tunnels[family].take().unwrap();
            [routes, node_routes].into_iter().for_each(|table| table.retain(|_, hop| !hop.uses_tunnel(family)));
        }
        Step::CreateTunnel(family, vxlan, mac) => {
            assert!(tunnels[family].replace(Tunnel { vxlan, mac, ..Tunnel::default() }).is_none());
        }
        Step::SetMtu(family, mtu) => tunnels[family].as_mut().unwrap().mtu = mtu,
        Step::SetUp(family) => tunnels[family].as_mut().unwrap().up = true,
        Step::AddAddress(family, ip) => assert!(tunnels[family].as_mut().unwrap().addresses.insert(ip)),
        Step::DeleteAddress(family, ip) => assert!(tunnels[family].as_mut().unwrap().addresses.remove(&ip)),
        Step::SetNeighbour(family, it) => assert!(tunnels[family].as_mut().unwrap().neighbours.insert(it)),
        Step::DeleteNeighbour(family, it) => assert!(tunnels[family].as_mut().unwrap().neighbours.remove(&it)),
        Step::SetRoute(table, range, hop) => {
            if let Hop::Tunnel { underlay, gateway } = hop {
                let Tunnel { up, neighbours, .. } = tunnels[underlay].as_ref().unwrap();
                assert!(
                    *up && neighbours.iter().any(|it| matches!(it, Neighbour::Gateway { ip, .. } if *ip == gateway))
                );
            }
            assert!(hop != Hop::WireGuard || wireguard.as_ref().unwrap().up);
            assert_ne!(network.table_mut(table).insert(range, hop.clone()), Some(hop));
        }
        Step::DeleteRoute(table, range, hop) => assert_eq!(network.table_mut(table).remove(&range), Some(hop)),
        Step::AddRule(source) => assert!(node_route_sources.insert(source)),
        Step::DeleteRule(source) => assert!(node_route_sources.remove(&source)),
        Step::AddMarkRule(family) => assert!(marked_families.insert(family)),
        Step::DeleteMarkRule(family) => assert!(marked_families.remove(&family)),
        Step::WireGuard(step) => configure(wireguard, step),
        Step::DeleteWireGuard => delete_wireguard(network),
    }
}

pub fn delete_wireguard(network: &mut Network) {
    network.wireguard.take().unwrap();
    RouteTable::ALL.into_iter().for_each(|table| network.table_mut(table).retain(|_, hop| *hop != Hop::WireGuard));
}

fn configure(link: &mut Option<Device>, step: wireguard::Step) {
    use wireguard::Step::*;
    assert_eq!(link.is_none(), step == Create);
    let device = link.get_or_insert_default();
    // A prefix that one peer gets, another loses.
    if let AddPeer(_, wireguard::DevicePeer { allowed, .. }) | SetAllowed(_, allowed) = &step {
        device.peers.values_mut().for_each(|peer| peer.allowed.retain(|range| !allowed.contains(range)));
    }
    match step {
        Create => {}
        SetKey => device.has_key = true,
        SetPort(port) => device.port = port,
        SetMtu(mtu) => device.mtu = mtu,
        SetUp => device.up = true,
        AddAddress(ip) => assert!(device.addresses.insert(ip)),
        DeleteAddress(ip) => assert!(device.addresses.remove(&ip)),
        AddPeer(key, peer) => assert!(device.peers.insert(key, peer).is_none()),
        SetEndpoint(key, endpoint) => device.peers.get_mut(&key).unwrap().endpoint = Some(endpoint),
        SetAllowed(key, allowed) => device.peers.get_mut(&key).unwrap().allowed = allowed,
        DeletePeer(key) => assert!(device.peers.remove(&key).is_some()),
    }
}
