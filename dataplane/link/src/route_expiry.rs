//! Lists the IPv6 routes whose lifetime has ended.
//!
//! The kernel stops using such a route at once, but reports it only when it deletes it, up to 30 seconds later. A
//! router's advertisement can change a lifetime with no event at all.

use std::collections::BTreeSet;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol};

use crate::netlink::{BUFFER_BYTES, Bus, Inbox, Reading, Socket};
use crate::{Error, Netlink, Route};

const EVENTS_PER_LOOK: usize = 256;
/// As a filter, it lets every route through.
const ANY_PROTOCOL: u8 = libc::RTPROT_UNSPEC;

/// The kernel filters each list, which spares us the routes to pods and to thousands of Nodes.
pub struct RouteExpiry {
    netlink: Netlink,
    events: Inbox,
    /// The protocols of other programs that have given a route a lifetime.
    protocols: BTreeSet<u8>,
}

impl RouteExpiry {
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::subscribed(Bus::Route, libc::RTMGRP_IPV6_ROUTE as u32, BUFFER_BYTES)
            .map_err(Error::during("subscribe to route events"))?;
        let events = Inbox::new(socket, EVENTS_PER_LOOK);
        Ok(Self { netlink: Netlink::open_filtering()?, events, protocols: [ANY_PROTOCOL].into() })
    }

    /// Before Linux 6.10, this waits while any program changes a link.
    pub fn expired(&mut self) -> Result<Vec<Route>, Error> {
        self.read_events()?;
        let advertised = [of_protocol(RouteProtocol::Ra), of_advertised_prefixes()];
        let others = self.protocols.iter().map(|&protocol| of_protocol(protocol.into()));
        let mut routes = Vec::new();
        for request in advertised.into_iter().chain(others) {
            for answer in self.netlink.dump("list routes with a lifetime", GetRoute(request))? {
                if let NewRoute(route) = answer {
                    routes.push(route);
                }
            }
        }
        // No other protocol is forgotten, since a route seems to have no lifetime in the moment when that ends.
        self.protocols.remove(&ANY_PROTOCOL);
        self.protocols.extend(routes.iter().filter_map(protocol_to_watch));
        Ok(routes.iter().filter(|route| time_left(route) < 0).filter_map(Route::read).collect())
    }

    fn read_events(&mut self) -> Result<(), Error> {
        let reading = self.events.read(|event| {
            if let Some(NewRoute(route)) = event.decode() {
                self.protocols.extend(protocol_to_watch(&route));
            }
        });
        if reading.map_err(Error::during("read route events"))? != Reading::Complete {
            self.protocols.insert(ANY_PROTOCOL);
        }
        Ok(())
    }
}

fn of_protocol(protocol: RouteProtocol) -> RouteMessage {
    let mut request = RouteMessage::default();
    request.header.address_family = AddressFamily::Inet6;
    request.header.protocol = protocol;
    request
}

fn of_advertised_prefixes() -> RouteMessage {
    let mut request = of_protocol(RouteProtocol::Kernel);
    request.header.flags = RouteFlags::Prefix;
    request
}

/// Advertised routes are always listed. The kernel's other routes expire with their address, which has an event.
fn protocol_to_watch(route: &RouteMessage) -> Option<u8> {
    let protocol = route.header.protocol;
    let is_covered = matches!(protocol, RouteProtocol::Ra | RouteProtocol::Kernel);
    (!is_covered && time_left(route) != 0).then(|| protocol.into())
}

/// In hundredths of a second. It is zero for a route without a lifetime, and negative once that has ended.
fn time_left(route: &RouteMessage) -> i32 {
    let found = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::CacheInfo(info) => Some(info.expires.cast_signed()),
        _ => None,
    });
    found.unwrap_or(0)
}
