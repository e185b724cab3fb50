//! Finds the link of each floating address, and the routes by which replies go back through that link.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::{Family, Mac};

/// The packet mark has room for this many.
pub const MOST_STEERED_LINKS: usize = 256;

/// A running Ethernet link that is not a pod's or one of our tunnels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FloatingLink {
    pub index: u32,
    pub name: String,
    pub mac: Mac,
    /// The node's own, each with the prefix of its subnet.
    pub addresses: Vec<IpNet>,
}

/// A route that another program has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkRoute {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub link: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub links: Vec<FloatingLink>,
    /// Their indexes, and those of the other running links that may lead to clients.
    pub outside_links: BTreeSet<u32>,
    /// Of every link.
    pub own_addresses: BTreeSet<IpAddr>,
    pub main_routes: Vec<LinkRoute>,
    /// Of every table, the main one first.
    pub default_routes: Vec<LinkRoute>,
}

/// Keeps the replies of one link's connections on that link, in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Steering {
    pub link: u32,
    pub name: String,
    /// Picks the mark and the routing table.
    pub number: u8,
    pub family: Family,
    /// The link's routes in the main table, except default ones.
    pub routes: Vec<LinkRoute>,
    /// If no route names the link's router, it is learnt from the requests.
    pub router: Option<IpAddr>,
}

/// The next hop that stands for a router of which only the MAC is known.
pub fn stand_in_router(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 119, 1).into(),
        Family::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0x7701).into(),
    }
}

impl Topology {
    /// The link with the narrowest subnet that holds `address`, and the node's own address there.
    pub fn place(&self, address: IpAddr) -> Option<(&FloatingLink, IpAddr)> {
        // DHCPv6 gives an address without its prefix, which only a route then has.
        let on_link =
            self.main_routes.iter().filter(|route| route.gateway.is_none() && route.destination.prefix_len() > 0);
        let routed = on_link.map(|route| (route.link, route.destination));
        let assigned = self.links.iter().flat_map(|link| link.addresses.iter().map(|&net| (link.index, net)));
        let on_subnet = |(index, subnet): (u32, IpNet)| {
            let link = self.links.iter().find(|link| link.index == index)?;
            let own = link.addresses.iter().map(IpNet::addr).find(|own| subnet.contains(own))?;
            Some((subnet.prefix_len(), link, own))
        };
        let holding = assigned.chain(routed).filter(|(_, subnet)| subnet.contains(&address)).filter_map(on_subnet);
        let narrowest = holding.min_by_key(|&(length, link, _)| (u8::MAX - length, link.index));
        narrowest.map(|(_, link, own)| (link, own))
    }

    pub fn router(&self, link: u32, family: Family) -> Option<IpAddr> {
        let of_link = self.default_routes.iter().filter(|it| it.link == link && family.has(it.destination.addr()));
        of_link.filter_map(|route| route.gateway).find(|&gateway| family.has(gateway))
    }

    /// For those of these links from which a reply could stray. On a node with one link, no packet needs a mark.
    pub fn steerings(&self, links: &BTreeSet<(u32, Family)>) -> Vec<Steering> {
        let mut numbers: BTreeMap<u32, u8> = BTreeMap::new();
        let mut all = Vec::new();
        for &(link, family) in links {
            let of_family = self.main_routes.iter().filter(|route| family.has(route.destination.addr()));
            let (own, others): (Vec<LinkRoute>, Vec<LinkRoute>) = of_family.partition(|route| route.link == link);
            let (defaults, routes): (Vec<_>, Vec<_>) = own.iter().partition(|it| it.destination.prefix_len() == 0);
            if others.is_empty() && !defaults.is_empty() {
                continue;
            }
            // A link keeps its number when others come and go, since open connections have it in their marks.
            let mut choices = (0..=u8::MAX).map(|step| (link as u8).wrapping_add(step));
            let free = || choices.find(|number| numbers.values().all(|taken| taken != number));
            let Some(number) = numbers.get(&link).copied().or_else(free) else { continue };
            let Some(name) = self.links.iter().find(|it| it.index == link).map(|it| it.name.clone()) else { continue };
            numbers.insert(link, number);
            all.push(Steering { link, name, number, family, routes, router: self.router(link, family) });
        }
        all
    }
}
