//! The kernel's events about links, addresses and routes.

use std::io;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::RouteNetlinkMessage::{
    DelAddress, DelLink, DelRoute, DelRule, NewAddress, NewLink, NewRoute,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

use crate::netlink::{DATAGRAM, messages};
use crate::rule::SourceRule;
use crate::{Address, Error, Link, Route};

#[derive(Clone, Debug)]
pub enum Change {
    Link(Link),
    Address(Address),
    Route(Route),
    /// Events were lost, or a routing rule like ours was deleted.
    Unknown,
}

pub struct Events(Socket);

impl Events {
    pub fn open() -> Result<Self, Error> {
        let addresses = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let rules = libc::RTMGRP_IPV4_RULE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let groups = libc::RTMGRP_LINK | addresses | rules | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let open = || {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind(&SocketAddr::new(0, groups as u32)).map(|()| Self(socket))
        };
        open().map_err(Error::during("subscribe to link events"))
    }

    /// Reports changes until the socket fails.
    pub fn run(self, mut each: impl FnMut(Change)) -> Error {
        let mut datagram = Vec::with_capacity(DATAGRAM);
        loop {
            datagram.clear();
            match self.0.recv(&mut datagram, 0) {
                Ok(_) => messages(&datagram).filter_map(|event| change(event.payload)).for_each(&mut each),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => each(Change::Unknown),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Error::during("read link events")(error),
            }
        }
    }
}

fn change(payload: NetlinkPayload<netlink_packet_route::RouteNetlinkMessage>) -> Option<Change> {
    let NetlinkPayload::InnerMessage(event) = payload else { return None };
    match event {
        NewLink(link) | DelLink(link) => Some(Change::Link(Link::read(link))),
        NewAddress(address) | DelAddress(address) => Address::read(&address).map(Change::Address),
        NewRoute(route) | DelRoute(route) => Route::read(&route).map(Change::Route),
        DelRule(rule) => SourceRule::read(&rule).map(|_| Change::Unknown),
        _ => None,
    }
}
