//! The VXLAN link of one underlay family.
//!
//! A node's MAC follows from its address, so nodes need to publish nothing and learn nothing.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use nodeweir_link::{Address, Error, Mac, Neighbour, Netlink, Target, Vxlan, sysctl};
use nodeweir_model::Family;
use sha2::{Digest, Sha256};

pub const LINKS: &str = "nodeweir-vx*";
/// "nw" in ASCII.
pub const NETWORK_ID: u32 = 0x6e77;

pub fn name(family: Family) -> String {
    LINKS.replace('*', if family == Family::V4 { "4" } else { "6" })
}

/// The outer IP, UDP and VXLAN headers, and the inner Ethernet header.
pub fn overhead(family: Family) -> u32 {
    if family == Family::V4 { 50 } else { 70 }
}

/// Nodes of different versions must agree on this.
fn mac(node: IpAddr) -> Mac {
    let digest = Sha256::digest(node.to_string());
    Mac([0x02, digest[0], digest[1], digest[2], digest[3], digest[4]])
}

pub struct Tunnel {
    link: u32,
    neighbours: BTreeSet<Neighbour>,
}

impl Tunnel {
    /// The `gateways` go on the link, so that what the node sends through it is answered through it.
    pub fn ensure(
        netlink: &mut Netlink,
        local: IpAddr,
        port: u16,
        uplink_mtu: u32,
        gateways: &[IpAddr],
    ) -> Result<Self, Error> {
        let family = Family::of(local);
        let (name, settings) = (name(family), Vxlan { id: NETWORK_ID, port, local: Some(local) });
        let link = match netlink.link(&name)? {
            Some(link) if link.vxlan == Some(settings) && link.mac == mac(local) => link,
            _ => netlink.delete_link(&name).and_then(|()| netlink.create_vxlan(&name, mac(local), settings))?,
        };
        let mtu = uplink_mtu.saturating_sub(overhead(family));
        if link.mtu != mtu {
            netlink.set_mtu(&name, mtu)?;
        }
        if gateways.iter().any(IpAddr::is_ipv6) {
            sysctl::enable_ipv6(&name)?;
        }
        if !link.up {
            netlink.set_up(&name)?;
        }
        let wanted: Vec<_> =
            gateways.iter().map(|&gateway| Address { link: link.index, net: gateway.into() }).collect();
        let mut present = netlink.addresses()?;
        present
            .retain(|address| address.link == link.index && address.net.prefix_len() == address.net.max_prefix_len());
        wanted
            .iter()
            .filter(|address| !present.contains(address))
            .try_for_each(|&address| netlink.add_address(address))?;
        present
            .iter()
            .filter(|address| !wanted.contains(address))
            .try_for_each(|&address| netlink.delete_address(address))?;
        Ok(Self { link: link.index, neighbours: BTreeSet::new() })
    }

    /// Where to route `range`, which is on `node`.
    pub fn towards(&mut self, range: IpNet, node: IpAddr) -> Target {
        let mac @ Mac([_, a, b, c, d, e]) = mac(node);
        // The gateway only selects a MAC. IPv6 refuses a global one that another route covers.
        let ip = match range {
            IpNet::V4(range) => range.network().into(),
            IpNet::V6(_) => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e]).into(),
        };
        self.neighbours.extend([Neighbour::Gateway { ip, mac }, Neighbour::Remote { ip: node, mac }]);
        Target::Gateway { address: ip, link: self.link }
    }

    /// Leaves the link with just the neighbours that [`towards`](Self::towards) asked for.
    pub fn commit(self, netlink: &mut Netlink) -> Result<(), Error> {
        let present: BTreeSet<_> = netlink.neighbours(self.link)?.into_iter().collect();
        present
            .difference(&self.neighbours)
            .try_for_each(|&neighbour| netlink.delete_neighbour(self.link, neighbour))?;
        self.neighbours.difference(&present).try_for_each(|&neighbour| netlink.set_neighbour(self.link, neighbour))
    }
}

#[test]
fn every_version_derives_this_mac() {
    assert_eq!(mac([192, 168, 10, 10].into()).to_string(), "02:13:ba:ce:56:18");
}
