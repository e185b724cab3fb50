//! Where an address is, as the node's routes see it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use nodeweir_link::{Netlink, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressLocation {
    /// It is one of the node's own.
    Node,
    /// A pod of this node has it, whatever its plugin.
    Pod,
    Elsewhere,
    Unroutable,
}

impl AddressLocation {
    /// This blocks.
    pub fn of_each(addresses: &BTreeSet<IpAddr>) -> Result<BTreeMap<IpAddr, Self>> {
        let mut netlink = Netlink::open()?;
        let uplinks = netlink.default_links()?;
        let mut links = netlink.links()?;
        links.retain(|link| ["veth", "bridge"].contains(&&*link.kind) && !uplinks.contains(&link.index));
        let location = |&ip: &IpAddr| {
            let location = match netlink.route_to(ip, None)?.map(|route| route.target) {
                _ if ip.is_loopback() => Self::Node,
                Some(Target::Local) => Self::Node,
                Some(Target::Link(index)) if links.iter().any(|link| link.index == index) => Self::Pod,
                Some(Target::Link(_) | Target::Gateway { .. }) => Self::Elsewhere,
                Some(Target::Unreachable) | None => Self::Unroutable,
            };
            Ok((ip, location))
        };
        addresses.iter().map(location).collect()
    }

    pub fn is_here(self) -> bool {
        matches!(self, Self::Node | Self::Pod)
    }
}
