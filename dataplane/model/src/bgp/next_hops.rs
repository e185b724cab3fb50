//! The addresses to which a router should send the traffic of a node's routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHops {
    pub v4: Option<Ipv4Addr>,
    pub v6: Option<Ipv6Addr>,
    /// The session runs over IPv6, so IPv4 routes can have its address as their next hop (RFC 8950).
    pub can_extend: bool,
}

impl NextHops {
    /// `own` is the session's address. The other family's is one of those `beside` it on its link, best the Node's.
    pub fn choose(own: IpAddr, beside: &[IpAddr], of_node: &[IpAddr]) -> Self {
        let is_routable = |address: &&IpAddr| match address {
            IpAddr::V4(address) => !address.is_loopback() && !address.is_link_local(),
            IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
        };
        let others = beside.iter().filter(|it| it.is_ipv4() != own.is_ipv4()).filter(is_routable);
        let other = others.min_by_key(|address| !of_node.contains(address));
        let mut hops = Self { can_extend: own.is_ipv6(), ..Self::default() };
        for &address in other.into_iter().chain([&own]) {
            match address {
                IpAddr::V4(address) => hops.v4 = Some(address),
                IpAddr::V6(address) => hops.v6 = Some(address),
            }
        }
        hops
    }
}

#[test]
fn the_other_family_gets_the_nodes_address_or_else_the_links_first() {
    let all = |text: &str| Vec::from_iter(text.split_whitespace().map(|it| it.parse::<IpAddr>().unwrap()));
    let own = all("10.0.0.2")[0];
    let v6 = |beside, of_node| NextHops::choose(own, &all(beside), &all(of_node)).v6.map(|it| it.to_string());
    assert_eq!(v6("10.0.0.3 fe80::2 fd00::9 fd00::2", "fd00::2").as_deref(), Some("fd00::2"));
    assert_eq!(v6("10.0.0.3 fe80::2 fd00::9 fd00::2", "fd01::2").as_deref(), Some("fd00::9"));
    assert_eq!(v6("10.0.0.3 fe80::2", "fd01::2"), None);
}
