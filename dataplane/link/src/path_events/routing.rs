//! Which flows are concerned by an event about a link, an address, a route, a rule or a qdisc.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, DelLink, DelRoute, NewAddress, NewLink, NewRoute};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use nodeweir_model::{Concern, IPV6_LINK_LOCAL, POD_LINK_PREFIX};

use super::changes::QdiscChange;
use crate::netlink::Message;
use crate::{Address, Error, Link, Netlink, Route, events};

const NETCONF: u32 = 1 << (libc::RTNLGRP_IPV4_NETCONF - 1) | 1 << (libc::RTNLGRP_IPV6_NETCONF - 1);
pub const GROUPS: u32 = events::GROUPS | events::NEXT_HOPS | libc::RTMGRP_TC as u32 | NETCONF;

// From `rtnetlink.h` and `netconf.h`.
const RTM_DELNETCONF: u16 = 81;
const NETCONFA_IFINDEX: u16 = 1;

pub struct Routing {
    /// The links that are no pod's. Those are the ones to know, since a new link's first events come before its name.
    other_links: BTreeSet<u32>,
    /// With the link of each.
    addresses: BTreeSet<(IpAddr, u32)>,
}

impl Routing {
    pub fn read(netlink: &mut Netlink) -> Result<Self, Error> {
        Ok(Self {
            other_links: netlink.links()?.iter().filter(|link| !is_pods(link)).map(|link| link.index).collect(),
            addresses: netlink.addresses()?.iter().map(key).collect(),
        })
    }

    pub fn note(&mut self, event: Message) -> Option<Concern> {
        let link = match event.kind {
            libc::RTM_NEWQDISC..=libc::RTM_DELTFILTER => link_in_header(event),
            libc::RTM_NEWNETCONF | RTM_DELNETCONF => event.attributes().array(NETCONFA_IFINDEX).and_then(index),
            _ => return self.note_decoded(event),
        };
        Some(link.map_or(Concern::Everything, |link| self.of_link(link)))
    }

    fn note_decoded(&mut self, event: Message) -> Option<Concern> {
        let understood = match event.decode() {
            Some(NewLink(link)) if link.header.interface_family == AddressFamily::Unspec => {
                Some(self.note_link(&Link::read(link)))
            }
            Some(DelLink(link)) if link.header.interface_family == AddressFamily::Unspec => {
                let concern = self.of_link(link.header.index);
                self.other_links.remove(&link.header.index);
                Some(concern)
            }
            Some(NewAddress(address)) => match Address::read(&address) {
                // It is only renewed. If that changes a route, the route has an event of its own.
                Some(address) if !self.addresses.insert(key(&address)) => return None,
                address => address.map(|address| self.of_link(address.link)),
            },
            Some(DelAddress(address)) => Address::read(&address).map(|address| {
                self.addresses.remove(&key(&address));
                self.of_link(address.link)
            }),
            Some(NewRoute(route) | DelRoute(route)) => self.of_route(&route),
            // The link may be any, and must not pass for a pod's.
            None if event.kind == libc::RTM_NEWLINK => {
                self.other_links.extend(link_in_header(event));
                None
            }
            _ => None,
        };
        Some(understood.unwrap_or(Concern::Everything))
    }

    fn note_link(&mut self, link: &Link) -> Concern {
        if !is_pods(link) {
            self.other_links.insert(link.index);
        }
        self.of_link(link.index)
    }

    /// Any link but a pod's can lie under others, or take routes with it that have no event.
    fn of_link(&self, link: u32) -> Concern {
        if self.other_links.contains(&link) { Concern::Everything } else { Concern::Link(link) }
    }

    fn of_route(&self, message: &RouteMessage) -> Option<Concern> {
        let route = Route::read(message)?;
        let link = message.attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Oif(link) if !self.other_links.contains(link) => Some(*link),
            _ => None,
        });
        Some(match link {
            Some(link) if self.comes_with_each_pod(&route, link) => Concern::Link(link),
            _ if route.destination.prefix_len() == 0 => Concern::Everything,
            _ if is_one_address(route.destination) => Concern::Address(route.destination.addr()),
            _ => Concern::Range(route.destination),
        })
    }

    /// Such a route leads no flow elsewhere. The gateway's address stays the node's while another link has it.
    fn comes_with_each_pod(&self, route: &Route, link: u32) -> bool {
        let ip = route.destination.addr();
        let is_shared = self.addresses.range((ip, 0)..=(ip, u32::MAX)).any(|&(_, holder)| holder != link);
        let is_gateways = route.protocol == libc::RTPROT_KERNEL && is_one_address(route.destination) && is_shared;
        let is_multicast = ip.is_multicast() && route.destination.broadcast().is_multicast();
        is_gateways || is_multicast || IPV6_LINK_LOCAL.contains(&route.destination)
    }
}

pub fn qdisc_change(event: Message) -> Option<QdiscChange> {
    match event.kind {
        libc::RTM_NEWQDISC => link_in_header(event).map(|link| QdiscChange::Added { link }),
        libc::RTM_DELQDISC | libc::RTM_DELTFILTER => {
            Some(link_in_header(event).map_or(QdiscChange::Unknown, |link| QdiscChange::Deleted { link }))
        }
        _ => None,
    }
}

/// For the messages of links and of traffic control. The decoder refuses some kinds of each.
fn link_in_header(event: Message) -> Option<u32> {
    index(*event.payload().get(4..)?.first_chunk()?)
}

/// Other numbers stand for all links, for future ones, or for filters that links share.
fn index(bytes: [u8; 4]) -> Option<u32> {
    u32::try_from(i32::from_ne_bytes(bytes)).ok().filter(|&index| index != 0)
}

fn is_pods(link: &Link) -> bool {
    link.name.starts_with(POD_LINK_PREFIX)
}

fn is_one_address(range: IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

fn key(address: &Address) -> (IpAddr, u32) {
    (address.net.addr(), address.link)
}
