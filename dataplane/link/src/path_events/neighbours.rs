//! Which flows a neighbour event concerns. An event has only the new MAC, so the old ones are kept here.

use std::collections::BTreeMap;
use std::net::IpAddr;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{NeighbourFlags, NeighbourMessage};
use nodeweir_model::Concern;

use crate::neighbour::{ip_of, mac_of};
use crate::netlink::Message;
use crate::{Error, Mac, Netlink};

pub const GROUPS: u32 = libc::RTMGRP_NEIGH as u32;

/// A dump can skip an entry while others come and go, and the kernel does not say so.
const DUMPS: usize = 2;

/// By link and address.
#[derive(Default)]
pub struct Neighbours(BTreeMap<(u32, IpAddr), Mac>);

impl Neighbours {
    pub fn read(netlink: &mut Netlink) -> Result<Self, Error> {
        let mut this = Self::default();
        for _ in 0..DUMPS {
            for answer in netlink.dump("list neighbours", GetNeighbour(NeighbourMessage::default()))? {
                if let NewNeighbour(entry) = answer {
                    this.set(&entry, mac_of(&entry));
                }
            }
        }
        Ok(this)
    }

    pub fn note(&mut self, event: Message) -> Option<Concern> {
        match event.decode() {
            Some(NewNeighbour(entry) | DelNeighbour(entry)) if entry.header.family == AddressFamily::Bridge => {
                Some(of_forwarding_entry(&entry))
            }
            // An entry that has failed comes without a MAC.
            Some(NewNeighbour(entry)) => self.set(&entry, mac_of(&entry)),
            Some(DelNeighbour(entry)) => self.set(&entry, None),
            // The kernel asks a daemon to resolve an address.
            Some(GetNeighbour(_)) => None,
            _ => Some(Concern::Everything),
        }
    }

    fn set(&mut self, entry: &NeighbourMessage, mac: Option<Mac>) -> Option<Concern> {
        // A proxy entry is no neighbour, but can have the address of one.
        if entry.header.flags.contains(NeighbourFlags::Proxy) {
            return None;
        }
        let link = entry.header.ifindex;
        let Some(ip) = ip_of(entry) else { return Some(Concern::Everything) };
        let old = match mac {
            Some(mac) => self.0.insert((link, ip), mac),
            None => self.0.remove(&(link, ip)),
        };
        old.filter(|&old| Some(old) != mac).map(|mac| Concern::Neighbour { link, mac })
    }
}

/// A tunnel's entry for the MAC of zeros serves every MAC that has none.
fn of_forwarding_entry(entry: &NeighbourMessage) -> Concern {
    let link = entry.header.ifindex;
    mac_of(entry)
        .filter(|&mac| mac != Mac::default())
        .map_or(Concern::Everything, |mac| Concern::Neighbour { link, mac })
}
