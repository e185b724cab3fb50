//! Reads the pod network's routes and tunnels from the kernel for the planner, and carries out the planner's steps.

use std::collections::BTreeMap;

use nodeweir_model::pod_network::{Hop, Network, Peer, Step, Tunnel, Uplinks, diff, tunnel};
use nodeweir_model::{Family, PerFamily};

use crate::{Address, Error, LOOPBACK, Netlink, Route, Target, sysctl};

/// Marks our routes, so that stale ones can be told from other programs'.
pub const ROUTE_PROTOCOL: u8 = 119;

pub fn our_routes(netlink: &mut Netlink) -> Result<impl Iterator<Item = Route> + use<>, Error> {
    Ok(netlink.routes()?.into_iter().filter(|route| route.protocol == ROUTE_PROTOCOL))
}

pub fn uplinks(netlink: &mut Netlink, own: &Peer, nodes: &BTreeMap<String, Peer>) -> Result<Uplinks, Error> {
    let mut routes = BTreeMap::new();
    for &address in nodes.values().flat_map(|peer| &peer.addresses) {
        routes.extend(netlink.route_to(address, None)?.map(|route| (address, (route.destination, route.target))));
    }
    // The uplinks are the links that hold the node's addresses, or else those with a default route.
    let holding = netlink.addresses()?.into_iter().filter(|address| own.addresses.contains(&address.net.addr()));
    let mut indexes: Vec<_> = holding.map(|address| address.link).filter(|&link| link != LOOPBACK).collect();
    if indexes.is_empty() {
        indexes = netlink.default_links()?;
    }
    let links = indexes.into_iter().map(|index| netlink.link_at(index)).collect::<Result<Vec<_>, _>>()?;
    Ok(Uplinks { mtu: links.iter().flatten().map(|link| link.mtu.min(65535)).min().unwrap_or(1500), routes })
}

/// Brings the routes and tunnels to `wanted`. A step that fails does not stop the others, and its error is returned.
pub fn write(netlink: &mut Netlink, wanted: &Network) -> Result<Vec<Error>, Error> {
    let mut writer = Writer { netlink, tunnels: PerFamily::default() };
    let steps = diff(&writer.observe()?, wanted);
    Ok(steps.into_iter().filter_map(|step| writer.apply(step).err()).collect())
}

/// Returns the names of what it has removed.
pub fn remove_all(netlink: &mut Netlink) -> Result<Vec<String>, Error> {
    let mut removed = Vec::new();
    for route in our_routes(netlink)? {
        netlink.delete_route(route)?;
        removed.push(format!("route to {}", route.destination));
    }
    for name in Family::ALL.map(tunnel::name) {
        removed.extend(netlink.link(&name)?.map(|_| format!("link {name}")));
        netlink.delete_link(&name)?;
    }
    Ok(removed)
}

struct Writer<'a> {
    netlink: &'a mut Netlink,
    /// The index of each tunnel that exists.
    tunnels: PerFamily<Option<u32>>,
}

impl Writer<'_> {
    fn observe(&mut self) -> Result<Network, Error> {
        let mut network = Network::default();
        for family in Family::ALL {
            let Some(link) = self.netlink.link(&tunnel::name(family))? else { continue };
            let addresses = self.netlink.addresses()?.into_iter().filter(|it| it.link == link.index).map(|it| it.net);
            self.tunnels[family] = Some(link.index);
            network.tunnels[family] = Some(Tunnel {
                vxlan: link.vxlan.unwrap_or_default(),
                mac: link.mac,
                mtu: link.mtu,
                up: link.up,
                // We add only /32 and /128 addresses. Ignore the link-local one that the kernel adds.
                addresses: addresses
                    .filter(|net| net.prefix_len() == net.max_prefix_len())
                    .map(|net| net.addr())
                    .collect(),
                neighbours: self.netlink.neighbours(link.index)?.into_iter().collect(),
            });
        }
        for Route { destination, target, .. } in our_routes(self.netlink)? {
            let tunnel = Family::ALL.into_iter().find(|&family| self.tunnels[family] == target.link());
            let hop = match (tunnel, target) {
                (Some(underlay), Target::Gateway { address, .. }) => Hop::Tunnel { underlay, gateway: address },
                _ => Hop::Plain(target),
            };
            network.routes.insert(destination, hop);
        }
        Ok(network)
    }

    /// Skips the steps for a tunnel that could not be made or set up, since that failure is already reported.
    fn apply(&mut self, step: Step) -> Result<(), Error> {
        let Self { netlink, tunnels } = self;
        let route = |destination, hop| {
            let target = match hop {
                Hop::Plain(target) => target,
                Hop::Tunnel { underlay, gateway } => Target::Gateway { address: gateway, link: tunnels[underlay]? },
            };
            Some(Route { destination, target, protocol: ROUTE_PROTOCOL })
        };
        let outcome = match step {
            Step::SetRoute(range, hop) => route(range, hop).map(|route| netlink.replace_route(route)),
            Step::DeleteRoute(range, hop) => route(range, hop).map(|route| netlink.delete_route(route)),
            Step::DeleteTunnel(family) => tunnels[family].take().map(|_| netlink.delete_link(&tunnel::name(family))),
            Step::CreateTunnel(family, vxlan, mac) => Some(
                netlink.create_vxlan(&tunnel::name(family), mac, vxlan).map(|link| tunnels[family] = Some(link.index)),
            ),
            Step::SetMtu(family, mtu) => tunnels[family].map(|_| netlink.set_mtu(&tunnel::name(family), mtu)),
            Step::SetUp(family) => {
                tunnels[family].map(|_| netlink.set_up(&tunnel::name(family)).inspect_err(|_| tunnels[family] = None))
            }
            Step::AddAddress(family, ip) => tunnels[family].map(|link| {
                ip.is_ipv6().then(|| sysctl::enable_ipv6(&tunnel::name(family))).transpose()?;
                netlink.add_address(Address { link, net: ip.into() })
            }),
            Step::DeleteAddress(family, ip) => {
                tunnels[family].map(|link| netlink.delete_address(Address { link, net: ip.into() }))
            }
            Step::SetNeighbour(family, it) => tunnels[family].map(|link| netlink.set_neighbour(link, it)),
            Step::DeleteNeighbour(family, it) => tunnels[family].map(|link| netlink.delete_neighbour(link, it)),
        };
        outcome.unwrap_or(Ok(()))
    }
}
