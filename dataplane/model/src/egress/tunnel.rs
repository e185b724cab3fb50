//! The VXLAN link between a pod's node and its gateway. All agent versions must agree on everything in this module.
//!
//! Its ends are addresses of the pod network, so it takes whatever path that has, and is encrypted whenever that is.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::{Family, Mac, pod_network};

pub const LINK: &str = "nodeweir-eg";
pub const NETWORK_ID: u32 = pod_network::tunnel::NETWORK_ID + 1;
/// Agents tell each other who is a gateway on this UDP port. On TCP it is closed, and its resets show a live kernel.
pub const LIAISON_PORT: u16 = 28280;

/// The zeroth address of a Node's pod range. No pod gets it, and no masquerading gives it to a pod's packet.
pub fn end(pod_ranges: &[IpNet]) -> Option<IpAddr> {
    pod_ranges.iter().map(IpNet::network).min()
}

/// The destination of the frames that ask `gateway` to send them on from `address`. So a gateway need not know any pod.
///
/// It is a multicast address, since the kernel drops frames for any unicast one but the link's own.
pub fn request_mac(gateway: IpAddr, address: IpAddr) -> Mac {
    let digest = Sha256::digest(format!("{gateway} {address}"));
    Mac([0x03, digest[0], digest[1], digest[2], digest[3], digest[4]])
}

/// The next hop of the route to a gateway. It only selects the [`request_mac`].
pub fn next_hop(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        // IPv6 refuses a global gateway that another route covers.
        IpAddr::V6(_) => {
            let digest = Sha256::digest(address.to_string());
            let mut octets = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            octets[8..].copy_from_slice(&digest[..8]);
            Ipv6Addr::from(octets).into()
        }
    }
}

/// A link with less than IPv6's least would lose that family, so the outer packets are fragmented instead.
pub fn mtu(end: IpAddr, pod_network_mtu: u32) -> u32 {
    pod_network_mtu.saturating_sub(pod_network::tunnel::overhead(Family::of(end))).max(Family::V6.least_mtu())
}

#[test]
fn every_version_derives_these() {
    let ranges = ["fd00:244:0:2::/64", "10.244.2.0/24"].map(|range| range.parse().unwrap());
    let gateway = end(&ranges).unwrap();
    assert_eq!(gateway.to_string(), "10.244.2.0");
    assert_eq!(request_mac(gateway, [192, 0, 2, 7].into()).to_string(), "03:36:b3:02:27:fb");
}
