//! Permanent neighbours, such as those that take a packet through a VXLAN link.

use std::net::IpAddr;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use nodeweir_model::Family;

use crate::error::optional;
use crate::netlink::address_family;
use crate::{Error, Mac, Neighbour, Netlink};

pub(crate) fn ip_of(message: &NeighbourMessage) -> Option<IpAddr> {
    message.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some((*ip).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some((*ip).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
            let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()
        }
        _ => None,
    })
}

pub(crate) fn mac_of(message: &NeighbourMessage) -> Option<Mac> {
    message.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(bytes) => bytes[..].try_into().ok().map(Mac),
        _ => None,
    })
}

fn read(message: &NeighbourMessage) -> Option<Neighbour> {
    let ip = ip_of(message)?;
    let mac = mac_of(message)?;
    Some(match message.header.family {
        AddressFamily::Bridge => Neighbour::Remote { ip, mac },
        _ => Neighbour::Gateway { ip, mac },
    })
}

fn message(neighbour: Neighbour, link: u32) -> NeighbourMessage {
    let (Neighbour::Gateway { ip, mac } | Neighbour::Remote { ip, mac }) = neighbour;
    let mut message = NeighbourMessage::default();
    match neighbour {
        Neighbour::Gateway { .. } => message.header.family = address_family(Family::of(ip)),
        Neighbour::Remote { .. } => {
            message.header.family = AddressFamily::Bridge;
            message.header.flags = NeighbourFlags::Own;
        }
    }
    message.header.ifindex = link;
    message.header.state = NeighbourState::Permanent;
    message.attributes =
        vec![NeighbourAttribute::Destination(ip.into()), NeighbourAttribute::LinkLayerAddress(mac.0.into())];
    message
}

impl Netlink {
    pub fn neighbours(&mut self, link: u32) -> Result<Vec<Neighbour>, Error> {
        let mut found = Vec::new();
        for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
            let mut request = NeighbourMessage::default();
            request.header.family = family;
            for answer in self.dump("list neighbours", GetNeighbour(request))? {
                if let NewNeighbour(entry) = answer
                    && entry.header.ifindex == link
                    && entry.header.state == NeighbourState::Permanent
                    && let Some(neighbour) = read(&entry)
                {
                    found.push(neighbour);
                }
            }
        }
        Ok(found)
    }

    pub fn set_neighbour(&mut self, link: u32, neighbour: Neighbour) -> Result<(), Error> {
        // A multicast MAC may have many remotes, so the kernel refuses to replace one.
        let is_multicast = matches!(neighbour, Neighbour::Remote { mac, .. } if mac.0[0] & 1 == 1);
        let flags = NLM_F_CREATE | if is_multicast { NLM_F_APPEND } else { NLM_F_REPLACE };
        self.ask(format_args!("set {neighbour:?}"), NewNeighbour(message(neighbour, link)), flags).map(drop)
    }

    pub fn delete_neighbour(&mut self, link: u32, neighbour: Neighbour) -> Result<(), Error> {
        optional(self.ask(format_args!("delete {neighbour:?}"), DelNeighbour(message(neighbour, link)), 0)).map(drop)
    }
}
