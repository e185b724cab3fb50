//! Keeps the kernel from choosing some of the node's IPv6 addresses as a source, by deprecating them. An address label
//! records which ones are ours to restore. In IPv4 the kernel takes a link's first address anyway.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use netlink_packet_core::NLM_F_REPLACE;
use netlink_packet_route::RouteNetlinkMessage::{GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};

use crate::{Address, Error, Netlink, address_labels};

#[derive(Clone, Copy)]
enum Preference {
    Deprecated,
    WhileValid,
}

impl Netlink {
    /// Call it again after any change of an address, since a DHCP client renews the preference too.
    pub fn shun_sources(&mut self, wanted: &BTreeSet<Ipv6Addr>) -> Result<(), Error> {
        let labelled = address_labels::labelled()?;
        if wanted.is_empty() && labelled.is_empty() {
            return Ok(());
        }
        for answer in self.dump("list addresses", GetAddress(AddressMessage::default()))? {
            let NewAddress(message) = answer else { continue };
            let Some(IpAddr::V6(ip)) = Address::read(&message).map(|address| address.net.addr()) else { continue };
            let is_deprecated = message.header.flags.contains(AddressHeaderFlags::Deprecated);
            if wanted.contains(&ip) && !is_deprecated {
                address_labels::label(ip)?;
                self.set_preference(ip, message, Preference::Deprecated)?;
            } else if labelled.contains(&ip) && !wanted.contains(&ip) {
                self.set_preference(ip, message, Preference::WhileValid)?;
            }
        }
        labelled.difference(wanted).try_for_each(|&ip| address_labels::unlabel(ip))
    }

    /// `message` is the kernel's own, so the address keeps its flags, its metric and its end of life.
    fn set_preference(&mut self, ip: Ipv6Addr, mut message: AddressMessage, new: Preference) -> Result<(), Error> {
        for attribute in &mut message.attributes {
            if let AddressAttribute::CacheInfo(lifetimes) = attribute {
                lifetimes.ifa_preferred = match new {
                    Preference::Deprecated => 0,
                    Preference::WhileValid => lifetimes.ifa_valid,
                };
            }
        }
        self.ask(format_args!("set the preferred lifetime of {ip}"), NewAddress(message), NLM_F_REPLACE).map(drop)
    }
}
