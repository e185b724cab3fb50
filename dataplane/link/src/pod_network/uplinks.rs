//! Reads how the node reaches other Nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nodeweir_model::Family;
use nodeweir_model::pod_network::{NodeRoute, NodeRoutes, Peer, Uplinks};

use crate::route::WholeRoute;
use crate::{Error, LOOPBACK, Netlink, Route, Target};

pub const FLANNEL_LINK_PREFIX: &str = "flannel";

pub fn node_routes<'a>(netlink: &mut Netlink, nodes: impl IntoIterator<Item = &'a Peer>) -> Result<NodeRoutes, Error> {
    let mut routes = NodeRoutes::new();
    for &address in nodes.into_iter().flat_map(|peer| &peer.addresses) {
        if let Some(WholeRoute { route, next_hops }) = netlink.whole_route_to(address, None)? {
            routes.insert(address, NodeRoute { destination: route.destination, target: route.target, next_hops });
        }
    }
    Ok(routes)
}

pub fn uplinks(netlink: &mut Netlink, own: &Peer, nodes: &BTreeMap<String, Peer>) -> Result<Uplinks, Error> {
    let routes = node_routes(netlink, nodes.values())?;
    let addresses = netlink.addresses()?;
    let links = netlink.links()?;
    let main_table = netlink.routes()?;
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
        addresses.iter().all(|it| it.net.addr() != **ip)
            && routes.get(ip).is_none_or(|route| route.target != Target::Local)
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
