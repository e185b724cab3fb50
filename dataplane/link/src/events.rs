//! The kernel's events about links, addresses and routes.

use std::io;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::RouteNetlinkMessage::{
    DelAddress, DelLink, DelQueueDiscipline, DelRoute, DelRule, DelTrafficFilter, NewAddress, NewLink,
    NewQueueDiscipline, NewRoute,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use crate::netlink::{DATAGRAM, messages};
use crate::rule::Rule;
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
        receive(&self.0, |datagram| match datagram {
            Some(datagram) => messages(datagram).filter_map(|event| change(event.payload)).for_each(&mut each),
            None => each(Change::Unknown),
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
        receive(&self.0, |datagram| {
            each(datagram.map_or(PathChange::Unknown, |_| PathChange::Routing));
            for event in datagram.into_iter().flat_map(messages) {
                match event.payload {
                    NetlinkPayload::InnerMessage(NewQueueDiscipline(_)) => each(PathChange::NewQdisc),
                    NetlinkPayload::InnerMessage(DelQueueDiscipline(it) | DelTrafficFilter(it)) => {
                        each(PathChange::QdiscOrFilterDeleted { link: it.header.index as u32 });
                    }
                    _ => {}
                }
            }
        })
    }
}

fn subscribe(groups: u32) -> Result<Socket, Error> {
    let open = || {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups)).map(|()| socket)
    };
    open().map_err(Error::during("subscribe to link events"))
}

/// `each` gets `None` when events were lost.
fn receive(socket: &Socket, mut each: impl FnMut(Option<&[u8]>)) -> Error {
    let mut datagram = Vec::with_capacity(DATAGRAM);
    loop {
        datagram.clear();
        match socket.recv(&mut datagram, 0) {
            Ok(_) => each(Some(&datagram)),
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => each(None),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Error::during("read link events")(error),
        }
    }
}

fn change(payload: NetlinkPayload<netlink_packet_route::RouteNetlinkMessage>) -> Option<Change> {
    let NetlinkPayload::InnerMessage(event) = payload else { return None };
    match event {
        NewLink(link) | DelLink(link) => Some(Change::Link(Link::read(link))),
        NewAddress(address) | DelAddress(address) => Address::read(&address).map(Change::Address),
        NewRoute(route) | DelRoute(route) => Route::read(&route).map(Change::Route),
        DelRule(rule) => Rule::read(&rule).map(|_| Change::Unknown),
        _ => None,
    }
}
