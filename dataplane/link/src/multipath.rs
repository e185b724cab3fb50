//! Routes that spread their flows over several next hops.

use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteNextHop, RouteNextHopFlags};
use nodeweir_model::Family;
use nodeweir_model::links::NextHop;

use crate::route::{gateway_attribute, gateway_in};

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
