//! The VXLAN links, one for each family of the nodes' addresses.
//!
//! A node's tunnel MAC is derived from its address, so nodes need not publish or learn MACs. All agent versions must
//! therefore agree on everything in this module.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::{Family, Mac};

pub const LINKS: &str = "nodeweir-vx*";
/// "nw" in ASCII.
pub const NETWORK_ID: u32 = 0x6e77;

pub fn name(family: Family) -> String {
    LINKS.replace('*', if family == Family::V4 { "4" } else { "6" })
}

/// The size of the outer IP, UDP and VXLAN headers, and the inner Ethernet header.
pub fn overhead(family: Family) -> u32 {
    if family == Family::V4 { 50 } else { 70 }
}

pub fn mac(node: IpAddr) -> Mac {
    let digest = Sha256::digest(node.to_string());
    Mac([0x02, digest[0], digest[1], digest[2], digest[3], digest[4]])
}

/// The gateway of the route to a node's pod range. It only selects the node's MAC.
pub fn gateway(range: IpNet, node: IpAddr) -> IpAddr {
    let Mac([_, a, b, c, d, e]) = mac(node);
    match range {
        IpNet::V4(range) => range.network().into(),
        // IPv6 refuses a global gateway that another route covers.
        IpNet::V6(_) => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e]).into(),
    }
}

#[test]
fn every_version_derives_this_mac() {
    assert_eq!(mac([192, 168, 10, 10].into()).to_string(), "02:13:ba:ce:56:18");
}
