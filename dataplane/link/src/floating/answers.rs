//! Proxy neighbour entries. With one, the kernel answers ARP or NDP for an address that is not the node's own.

use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, GetNeighbour, NewNeighbour, NewRoute};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::RouteAttribute;
use nodeweir_model::Family;

use crate::error::optional;
use crate::neighbour::ip_of;
use crate::netlink::address_family;
use crate::route::FLOATING_PROTOCOL;
use crate::{Error, LOOPBACK, Netlink, Route, Target, sysctl};

/// Sets the sysctls without which the kernel ignores the entries, or delays its answers.
pub fn enable_answers(link: &str, family: Family) -> Result<(), Error> {
    sysctl::enable_forwarding(family)?;
    sysctl::enable_forwarding_on(link, family)?;
    if family == Family::V4 {
        return sysctl::set(&format!("net/ipv4/neigh/{link}/proxy_delay"), 0);
    }
    // With only the link's setting, the kernel forwards the unicast solicitations by which neighbours confirm it.
    sysctl::set("net/ipv6/conf/all/proxy_ndp", 1)?;
    sysctl::set(&format!("net/ipv6/neigh/{link}/proxy_delay"), 0)
}

fn entry(link: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(Family::of(address));
    message.header.ifindex = link;
    message.header.state = NeighbourState::Permanent;
    message.header.flags = NeighbourFlags::Proxy;
    message.attributes = vec![NeighbourAttribute::Destination(address.into()), ours()];
    message
}

fn ours() -> NeighbourAttribute {
    NeighbourAttribute::Protocol(FLOATING_PROTOCOL.into())
}

/// The kernel answers ARP only for an address that it would route to another link. No rule comes before this table.
fn route_elsewhere(address: IpAddr) -> Route {
    Route {
        protocol: FLOATING_PROTOCOL,
        table: libc::RT_TABLE_LOCAL.into(),
        ..Route::new(address, Target::Link(LOOPBACK))
    }
}

/// Whether it is our route to the loopback link for some address.
pub fn is_diversion(route: &Route) -> bool {
    *route == route_elsewhere(route.destination.addr())
}

impl Netlink {
    /// The addresses of our entries, each after its link.
    pub fn answered_addresses(&mut self) -> Result<Vec<(u32, IpAddr)>, Error> {
        let mut request = NeighbourMessage::default();
        request.header.flags = NeighbourFlags::Proxy;
        let read = |answer| match answer {
            NewNeighbour(entry) if entry.attributes.contains(&ours()) => Some((entry.header.ifindex, ip_of(&entry)?)),
            _ => None,
        };
        Ok(self.dump("list proxy neighbours", GetNeighbour(request))?.into_iter().filter_map(read).collect())
    }

    /// The addresses that have our route to the loopback link. Unlike an entry, it stays when its link goes down.
    pub fn diverted_addresses(&mut self) -> Result<Vec<IpAddr>, Error> {
        let all = self.routes_of_all_tables()?.map(|whole| whole.route);
        Ok(all.filter(is_diversion).map(|route| route.destination.addr()).collect())
    }

    /// `own` is the node's address on the link. It stays the source of the node's own connections to `address`.
    pub fn start_answering(&mut self, link: u32, own: IpAddr, address: IpAddr) -> Result<(), Error> {
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.ask(format_args!("answer for {address}"), NewNeighbour(entry(link, address)), flags)?;
        if address.is_ipv4() {
            let mut route = route_elsewhere(address).message();
            route.attributes.push(RouteAttribute::PrefSource(own.into()));
            self.ask(format_args!("set the route to {address}"), NewRoute(route), flags)?;
        }
        Ok(())
    }

    pub fn stop_answering(&mut self, link: u32, address: IpAddr) -> Result<(), Error> {
        optional(self.ask(format_args!("stop answering for {address}"), DelNeighbour(entry(link, address)), 0))?;
        if address.is_ipv4() { self.stop_diverting(address) } else { Ok(()) }
    }

    pub fn stop_diverting(&mut self, address: IpAddr) -> Result<(), Error> {
        self.delete_route(route_elsewhere(address))
    }
}
