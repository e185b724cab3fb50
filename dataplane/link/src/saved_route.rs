//! Saves the routes that an administrator has given a link, since the kernel deletes them when the link leaves.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NetlinkMessage};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteNextHopFlags, RouteProtocol};

use crate::error::allow_existing;
use crate::netlink::Message;
use crate::{Error, Netlink, Route, Target};

/// Stands for the link in a saved route, since the link may come back with another index.
const SAVED_LINK: u32 = 0;

impl Netlink {
    /// The link's static routes in all tables, in an order in which they can be added.
    ///
    /// Each is the netlink message that adds it, which keeps all its options. The kernel and routing daemons bring
    /// their own routes back by themselves.
    pub fn save_routes(&mut self, link: u32) -> Result<Vec<Vec<u8>>, Error> {
        let mut routes: Vec<RouteMessage> = Vec::new();
        for answer in self.dump("list routes", GetRoute(RouteMessage::default()))? {
            let NewRoute(mut route) = answer else { continue };
            if is_static(&route) && renumber(&mut route, link, SAVED_LINK) {
                routes.push(as_request(route));
            }
        }
        // A gateway may be reachable only through one of the other routes.
        routes.sort_by_key(|route| matches!(Route::read(route), Some(Route { target: Target::Gateway { .. }, .. })));
        Ok(routes.into_iter().map(encode).collect())
    }

    /// Adds one of the [saved](Self::save_routes) routes. It replaces no route that the node has got since.
    pub fn restore_route(&mut self, saved: &[u8], link: u32) -> Result<(), Error> {
        let unreadable = || Error::during("read a saved route")(io::ErrorKind::InvalidData.into());
        let Some(NewRoute(mut route)) = Message::all(saved).next().and_then(Message::decode) else {
            return Err(unreadable());
        };
        renumber(&mut route, SAVED_LINK, link);
        let operation: String = format!("add the route to {}", Route::read(&route).ok_or_else(unreadable)?.destination);
        allow_existing(self.ask(operation, NewRoute(route), NLM_F_CREATE | NLM_F_APPEND))
    }
}

fn is_static(route: &RouteMessage) -> bool {
    let expires = |it: &RouteAttribute| matches!(it, RouteAttribute::CacheInfo(info) if info.expires != 0);
    matches!(route.header.address_family, AddressFamily::Inet | AddressFamily::Inet6)
        && matches!(route.header.protocol, RouteProtocol::Boot | RouteProtocol::Static)
        && !route.attributes.iter().any(expires)
        // An IPv6 redirect makes a copy of its route, which never expires.
        && !route.header.flags.contains(RouteFlags::Cloned)
}

/// Gives the hops on one link another, and says whether there are any.
fn renumber(route: &mut RouteMessage, from: u32, to: u32) -> bool {
    let mut links: Vec<&mut u32> = Vec::new();
    for attribute in &mut route.attributes {
        match attribute {
            RouteAttribute::Oif(link) => links.push(link),
            RouteAttribute::MultiPath(hops) => links.extend(hops.iter_mut().map(|hop| &mut hop.interface_index)),
            _ => {}
        }
    }
    links.retain(|link| **link == from);
    for link in &mut links {
        **link = to;
    }
    !links.is_empty()
}

/// Leaves out what the kernel reports but refuses to be told, such as a link's state or a next hop's id.
fn as_request(mut route: RouteMessage) -> RouteMessage {
    use RouteAttribute::{
        Destination, Encap, EncapType, Gateway, Metrics, MultiPath, Oif, PrefSource, Preference, Priority, Realm,
        Source, Table, Via,
    };
    let is_ipv6: bool = route.header.address_family == AddressFamily::Inet6;
    route.header.flags &= RouteFlags::Onlink;
    route.attributes.retain_mut(|attribute| match attribute {
        MultiPath(hops) => {
            // An IPv4 route goes whole, but one of IPv6 keeps its hops on other links.
            hops.retain(|hop| !is_ipv6 || hop.interface_index == SAVED_LINK);
            for hop in hops {
                hop.flags &= RouteNextHopFlags::Onlink;
            }
            true
        }
        Destination(_) | Source(_) | Table(_) | Priority(_) | Preference(_) | Metrics(_) | Realm(_) | Oif(_)
        | Gateway(_) | Via(_) | PrefSource(_) | EncapType(_) | Encap(_) => true,
        _ => false,
    });
    route
}

fn encode(route: RouteMessage) -> Vec<u8> {
    let mut message = NetlinkMessage::from(NewRoute(route));
    message.finalize();
    let mut bytes: Vec<u8> = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
