//! A route's gateway, or the several next hops over which it spreads its flows.

use std::net::IpAddr;

use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteNextHop, RouteNextHopFlags, RouteVia,
};
use nodeweir_model::Family;
use nodeweir_model::links::NextHop;

/// Those whose links are up, in a fixed order. Empty unless the route was made with several.
pub(crate) fn read(message: &RouteMessage) -> Vec<NextHop> {
    let listed =
        message.attributes.iter().flat_map(|it| if let RouteAttribute::MultiPath(hops) = it { &hops[..] } else { &[] });
    let next_hop = |hop: &RouteNextHop| NextHop {
        link: hop.interface_index,
        gateway: gateway_in(&hop.attributes),
        extra_weight: hop.hops,
    };
    let mut hops = Vec::from_iter(listed.filter(|hop| !hop.flags.contains(RouteNextHopFlags::Dead)).map(next_hop));
    hops.sort();
    hops
}

/// `family` is the route's.
pub(crate) fn attribute(family: Family, hops: &[NextHop]) -> RouteAttribute {
    let encode = |hop: &NextHop| {
        let mut encoded = RouteNextHop::default();
        encoded.flags = RouteNextHopFlags::Onlink;
        encoded.hops = hop.extra_weight;
        encoded.interface_index = hop.link;
        encoded.attributes.extend(hop.gateway.map(|address| gateway_attribute(family, address)));
        encoded
    };
    RouteAttribute::MultiPath(hops.iter().map(encode).collect())
}

pub(crate) fn gateway_in(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        // The IPv6 gateway of an IPv4 route.
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

/// `family` is the route's.
pub(crate) fn gateway_attribute(family: Family, address: IpAddr) -> RouteAttribute {
    if family.has(address) { RouteAttribute::Gateway(address.into()) } else { RouteAttribute::Via(address.into()) }
}

pub(crate) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}
