//! Reads the pod network's routes and tunnels from the kernel for the planner, and carries out the planner's steps.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nodeweir_model::pod_network::{Hop, Network, Peer, RouteTable, Step, Tunnel, Uplinks, diff, tunnel};
use nodeweir_model::{Family, PerFamily};

use crate::route::MAIN_TABLE;
use crate::rule::SourceRule;
use crate::{Address, Error, LOOPBACK, Netlink, Route, Target, sysctl};

/// Marks our routes, so that stale ones can be told from other programs'.
pub const ROUTE_PROTOCOL: u8 = 119;
/// The routing table of [`RouteTable::Nodes`]. "nw" in ASCII.
const NODES_TABLE: u32 = 0x6e77;
pub const FLANNEL_LINK_PREFIX: &str = "flannel";

fn number(table: RouteTable) -> u32 {
    if table == RouteTable::Main { MAIN_TABLE } else { NODES_TABLE }
}

/// Those in the main table.
pub fn our_routes(netlink: &mut Netlink) -> Result<impl Iterator<Item = Route> + use<>, Error> {
    Ok(netlink.routes()?.into_iter().filter(|route| route.protocol == ROUTE_PROTOCOL))
}

pub fn uplinks(netlink: &mut Netlink, own: &Peer, nodes: &BTreeMap<String, Peer>) -> Result<Uplinks, Error> {
    let mut routes = BTreeMap::new();
    for &address in nodes.values().flat_map(|peer| &peer.addresses) {
        routes.extend(netlink.route_to(address, None)?.map(|route| (address, (route.destination, route.target))));
    }
    let (addresses, links, main_table) = (netlink.addresses()?, netlink.links()?, netlink.routes()?);
    let link_at = |index: u32| links.iter().find(|link| link.index == index);
    // The uplinks are the links that hold the node's addresses, or else those with a default route.
    let holding = addresses.iter().filter(|address| own.addresses.contains(&address.net.addr()));
    let mut indexes: Vec<_> = holding.map(|address| address.link).filter(|&link| link != LOOPBACK).collect();
    if indexes.is_empty() {
        indexes = netlink.default_links()?;
    }
    let is_subnet = |route: &&Route| {
        matches!(route.target, Target::Link(_))
            && route.destination.prefix_len() > 0
            && own.addresses.iter().any(|ip| route.destination.contains(ip))
    };
    let is_missing = |ip: &&IpAddr| {
        addresses.iter().all(|it| it.net.addr() != **ip) && !matches!(routes.get(ip), Some((_, Target::Local)))
    };
    let private_address = |family: Family| {
        let of_default_route = main_table.iter().find(|route| route.destination == family.everything())?.target.link();
        let candidates = addresses.iter().filter(|it| Some(it.link) == of_default_route).map(|it| it.net.addr());
        candidates.filter(|&ip| family.has(ip)).find(|&ip| !is_link_local(ip))
    };
    let of_flannel = links.iter().filter(|link| link.name.starts_with(FLANNEL_LINK_PREFIX)).flat_map(|link| {
        let through = main_table.iter().filter(|route| route.target.link() == Some(link.index));
        through.map(|route| (route.destination, link.mtu))
    });
    Ok(Uplinks {
        mtu: indexes.into_iter().filter_map(link_at).map(|link| link.mtu.min(65535)).min().unwrap_or(1500),
        subnets: main_table.iter().filter(is_subnet).map(|route| route.destination).collect(),
        behind_nat: own.addresses.iter().filter(is_missing).map(|&ip| (ip, private_address(Family::of(ip)))).collect(),
        flannel: of_flannel.collect(),
        routes,
    })
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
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
    for rule in netlink.source_rules(NODES_TABLE)? {
        netlink.delete_rule(rule)?;
        removed.push(format!("routing rule for {}", rule.source));
    }
    // The routes to Nodes go with the tunnels.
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
        for Route { destination, target, protocol, table } in self.netlink.routes_of_all_tables()? {
            let table = RouteTable::ALL.into_iter().find(|&it| number(it) == table);
            let Some(table) = table.filter(|_| protocol == ROUTE_PROTOCOL) else { continue };
            let tunnel = Family::ALL.into_iter().find(|&family| self.tunnels[family] == target.link());
            let hop = match (tunnel, target) {
                (Some(underlay), Target::Gateway { address, .. }) => Hop::Tunnel { underlay, gateway: address },
                _ => Hop::Plain(target),
            };
            network.table_mut(table).insert(destination, hop);
        }
        network.node_route_sources = self.netlink.source_rules(NODES_TABLE)?.iter().map(|rule| rule.source).collect();
        Ok(network)
    }

    /// Skips the steps for a tunnel that could not be made or set up, since that failure is already reported.
    fn apply(&mut self, step: Step) -> Result<(), Error> {
        let Self { netlink, tunnels } = self;
        let route = |table, destination, hop| {
            let target = match hop {
                Hop::Plain(target) => target,
                Hop::Tunnel { underlay, gateway } => Target::Gateway { address: gateway, link: tunnels[underlay]? },
            };
            Some(Route { destination, target, protocol: ROUTE_PROTOCOL, table: number(table) })
        };
        let outcome = match step {
            Step::SetRoute(table, range, hop) => route(table, range, hop).map(|route| netlink.replace_route(route)),
            Step::DeleteRoute(table, range, hop) => route(table, range, hop).map(|route| netlink.delete_route(route)),
            Step::AddRule(source) => Some(netlink.add_rule(SourceRule { source, table: NODES_TABLE })),
            Step::DeleteRule(source) => Some(netlink.delete_rule(SourceRule { source, table: NODES_TABLE })),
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
