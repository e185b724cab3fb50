//! The kernel's events about links, addresses and routes.

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::RouteNetlinkMessage::{
    DelAddress, DelLink, DelQueueDiscipline, DelRoute, DelRule, NewAddress, NewLink, NewRoute,
};
use netlink_packet_route::tc::TcHandle;

use crate::egress::is_fixed_egress_rule;
use crate::netlink::{BUFFER_BYTES, Bus, Event, Message, Socket};
use crate::route::WholeRoute;
use crate::rule::RoutingRule;
use crate::{Address, Error, Link, Route};

#[derive(Clone, Debug)]
pub enum Change {
    Link(Link),
    Address(Address),
    /// A route with several hops comes once for each.
    Route(Route),
    /// Events were lost, or one of our routing rules was deleted, or a qdisc that holds filters.
    Unknown,
}

pub(crate) const GROUPS: u32 = (libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_ROUTE
    | libc::RTMGRP_IPV4_RULE
    | 1 << (libc::RTNLGRP_IPV6_RULE - 1)) as u32;

pub(crate) const NEXT_HOPS: u32 = 1 << (libc::RTNLGRP_NEXTHOP - 1);
/// Far more than a socket holds. It bounds the reading while events keep coming.
const MOST_WAITING: usize = 10_000;

pub struct Events(Socket);

impl Events {
    pub fn open() -> Result<Self, Error> {
        subscribe(GROUPS | libc::RTMGRP_TC as u32).map(Self)
    }

    /// Reports changes until the socket fails.
    pub fn run(self, mut each: impl FnMut(Change)) -> Error {
        listen(&self.0, |event| match event {
            Event::Datagram(datagram) => messages(datagram).flat_map(changes).for_each(&mut each),
            Event::Overflow => each(Change::Unknown),
        })
    }
}

/// Events that wait until their owner asks for them. The kernel queues each before the call that caused it returns.
pub struct Backlog(Socket);

impl Backlog {
    pub fn of_links() -> Result<Self, Error> {
        Self::open(libc::RTMGRP_LINK as u32)
    }

    /// Of links, addresses and routes. Any change of a rule or a next hop comes as [`Change::Unknown`].
    pub fn of_routing() -> Result<Self, Error> {
        Self::open(GROUPS | NEXT_HOPS)
    }

    fn open(groups: u32) -> Result<Self, Error> {
        let socket = subscribe(groups)?;
        socket.ignore_overflows().map_err(Error::during("subscribe to link events"))?;
        Ok(Self(socket))
    }

    /// All changes since the last call.
    pub fn take(&mut self) -> Vec<Change> {
        let mut taken = Vec::new();
        let outcome = self.0.receive(MOST_WAITING, |message| {
            let understood = message.decode().map(changes).filter(|changes| !changes.is_empty());
            taken.extend(understood.unwrap_or_else(|| vec![Change::Unknown]));
        });
        if self.0.take_losses() > 0 || outcome.is_err() || taken.len() >= MOST_WAITING {
            taken.push(Change::Unknown);
        }
        taken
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

fn changes(message: RouteNetlinkMessage) -> Vec<Change> {
    match message {
        NewLink(link) | DelLink(link) => vec![Change::Link(Link::read(link))],
        NewAddress(address) | DelAddress(address) => Vec::from_iter(Address::read(&address).map(Change::Address)),
        NewRoute(route) | DelRoute(route) => {
            WholeRoute::read(&route).iter().flat_map(WholeRoute::ways).map(Change::Route).collect()
        }
        DelRule(rule) if is_fixed_egress_rule(&rule) => vec![Change::Unknown],
        DelRule(rule) => Vec::from_iter(RoutingRule::read(&rule).map(|_| Change::Unknown)),
        DelQueueDiscipline(qdisc) if qdisc.header.parent == TcHandle::CLSACT => vec![Change::Unknown],
        _ => Vec::new(),
    }
}
