//! The kernel's events about links, addresses and routes.

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::RouteNetlinkMessage::{
    DelAddress, DelLink, DelQueueDiscipline, DelRoute, DelRule, DelTrafficFilter, NewAddress, NewLink,
    NewQueueDiscipline, NewRoute,
};

use crate::netlink::{BUFFER_BYTES, Bus, Event, Message, Socket};
use crate::rule::RoutingRule;
use crate::{Address, Error, Link, Route};

#[derive(Clone, Debug)]
pub enum Change {
    Link(Link),
    Address(Address),
    Route(Route),
    /// Events were lost, or one of our routing rules was deleted.
    Unknown,
}

/// A change to anything that decides where and how a packet leaves the node.
#[derive(Clone, Copy, Debug)]
pub enum PathChange {
    /// A link, an address, a route, a rule, a next hop, a neighbour or a new filter.
    Routing,
    NewQdisc,
    QdiscOrFilterDeleted {
        link: u32,
    },
    /// Events were lost.
    Unknown,
}

const GROUPS: u32 = (libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_ROUTE
    | libc::RTMGRP_IPV4_RULE
    | 1 << (libc::RTNLGRP_IPV6_RULE - 1)) as u32;

pub struct Events(Socket);

impl Events {
    pub fn open() -> Result<Self, Error> {
        subscribe(GROUPS).map(Self)
    }

    /// Reports changes until the socket fails.
    pub fn run(self, mut each: impl FnMut(Change)) -> Error {
        listen(&self.0, |event| match event {
            Event::Datagram(datagram) => messages(datagram).filter_map(change).for_each(&mut each),
            Event::Overflow => each(Change::Unknown),
        })
    }
}

/// A socket apart from [`Events`], which a pod could otherwise overflow with changes of its neighbour entry.
pub struct PathEvents(Socket);

impl PathEvents {
    pub fn open() -> Result<Self, Error> {
        subscribe(GROUPS | (libc::RTMGRP_NEIGH | libc::RTMGRP_TC) as u32 | 1 << (libc::RTNLGRP_NEXTHOP - 1)).map(Self)
    }

    /// Reports changes until the socket fails.
    pub fn run(self, mut each: impl FnMut(PathChange)) -> Error {
        listen(&self.0, |event| {
            let Event::Datagram(datagram) = event else { return each(PathChange::Unknown) };
            each(PathChange::Routing);
            for message in messages(datagram) {
                match message {
                    NewQueueDiscipline(_) => each(PathChange::NewQdisc),
                    DelQueueDiscipline(deleted) | DelTrafficFilter(deleted) => {
                        each(PathChange::QdiscOrFilterDeleted { link: deleted.header.index as u32 });
                    }
                    _ => {}
                }
            }
        })
    }
}

fn subscribe(groups: u32) -> Result<Socket, Error> {
    Socket::subscribed(Bus::Route, groups, BUFFER_BYTES).map_err(Error::during("subscribe to link events"))
}

fn listen(socket: &Socket, each: impl FnMut(Event)) -> Error {
    Error::during("read link events")(socket.listen(each))
}

fn messages(datagram: &[u8]) -> impl Iterator<Item = RouteNetlinkMessage> {
    Message::all(datagram).filter_map(Message::decode)
}

fn change(message: RouteNetlinkMessage) -> Option<Change> {
    match message {
        NewLink(link) | DelLink(link) => Some(Change::Link(Link::read(link))),
        NewAddress(address) | DelAddress(address) => Address::read(&address).map(Change::Address),
        NewRoute(route) | DelRoute(route) => Route::read(&route).map(Change::Route),
        DelRule(rule) => RoutingRule::read(&rule).map(|_| Change::Unknown),
        _ => None,
    }
}
