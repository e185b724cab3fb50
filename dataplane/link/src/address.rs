use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{self, DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo};
use nodeweir_model::Family;

use crate::error::optional;
use crate::netlink::address_family;
use crate::{Error, Netlink};

pub const LOOPBACK: u32 = 1;
/// The metric that marks an address from `add_passive_address` as ours.
const PASSIVE: u32 = 0x6e77;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
}

impl Address {
    pub(crate) fn read(message: &AddressMessage) -> Option<Self> {
        // On a point-to-point link `Address` is the other end.
        let local =
            message.attributes.iter().find_map(|a| if let AddressAttribute::Local(ip) = a { Some(*ip) } else { None });
        let plain = message
            .attributes
            .iter()
            .find_map(|a| if let AddressAttribute::Address(ip) = a { Some(*ip) } else { None });
        Some(Self { link: message.header.index, net: IpNet::new(local.or(plain)?, message.header.prefix_len).ok()? })
    }

    fn message(self) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = address_family(Family::of(self.net.addr()));
        message.header.index = self.link;
        message.header.prefix_len = self.net.prefix_len();
        // Skip duplicate address detection: our addresses are unique, and it would keep them unusable for a second.
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes = vec![AddressAttribute::Local(self.net.addr()), AddressAttribute::Address(self.net.addr())];
        message
    }
}

impl Netlink {
    pub fn addresses(&mut self) -> Result<Vec<Address>, Error> {
        let answers = self.dump("list addresses", GetAddress(AddressMessage::default()))?;
        Ok(read(&answers).collect())
    }

    /// The addresses of all links, without their prefixes.
    pub fn ips(&mut self) -> Result<Vec<IpAddr>, Error> {
        Ok(self.addresses()?.iter().map(|address| address.net.addr()).collect())
    }

    pub fn add_address(&mut self, address: Address) -> Result<(), Error> {
        self.ask(
            format_args!("add address {}", address.net),
            NewAddress(address.message()),
            NLM_F_CREATE | NLM_F_REPLACE,
        )
        .map(drop)
    }

    /// The kernel removes it after this many seconds, unless another call renews it.
    pub fn add_expiring_address(&mut self, address: Address, seconds: u32) -> Result<(), Error> {
        let mut message = address.message();
        let mut lifetimes = CacheInfo::default();
        // The kernel refuses 0.
        lifetimes.ifa_valid = seconds.max(1);
        lifetimes.ifa_preferred = lifetimes.ifa_valid;
        message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        self.ask(format_args!("add address {}", address.net), NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    /// Adds an address that the node answers on, but never picks as its own source.
    pub fn add_passive_address(&mut self, ip: IpAddr) -> Result<(), Error> {
        let mut message = Address { link: LOOPBACK, net: ip.into() }.message();
        // Host scope keeps an IPv4 address from being chosen as a source. For IPv6, a zero preferred lifetime does.
        message.header.scope = AddressScope::Host;
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = u32::MAX;
        message.attributes.extend([AddressAttribute::CacheInfo(lifetimes), AddressAttribute::RoutePriority(PASSIVE)]);
        self.ask(format_args!("add address {ip}"), NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    /// Deletes and returns those of our passive addresses that are `unwanted`.
    pub fn delete_passive_addresses(&mut self, unwanted: impl Fn(IpAddr) -> bool) -> Result<Vec<Address>, Error> {
        let mut answers = self.dump("list addresses", GetAddress(AddressMessage::default()))?;
        answers.retain(|it| matches!(it, NewAddress(found) if found.attributes.contains(&AddressAttribute::RoutePriority(PASSIVE))));
        let ours: Vec<_> =
            read(&answers).filter(|address| address.link == LOOPBACK && unwanted(address.net.addr())).collect();
        ours.iter().try_for_each(|&address| self.delete_address(address)).map(|()| ours)
    }

    pub fn delete_address(&mut self, address: Address) -> Result<(), Error> {
        optional(self.ask(format_args!("delete address {}", address.net), DelAddress(address.message()), 0)).map(drop)
    }
}

fn read(answers: &[RouteNetlinkMessage]) -> impl Iterator<Item = Address> {
    answers.iter().filter_map(|answer| if let NewAddress(found) = answer { Address::read(found) } else { None })
}
