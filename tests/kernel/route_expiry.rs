//! Every IPv6 route is found when its lifetime ends, however it has got that lifetime.

use std::net::{Ipv6Addr, SocketAddrV6};

use nodeweir_lab::*;
use nodeweir_link::RouteExpiry;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{DUAL, Rig};

const PREFIX: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 7, 0, 0, 0, 0, 0);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The kernel's collector must not delete the routes before we look.
fn rig() -> Rig {
    let rig = Rig::new(&DUAL);
    rig.node.sysctl("net/ipv6/route/gc_interval", 600);
    rig
}

fn expired(expiry: &mut RouteExpiry) -> Vec<String> {
    let mut destinations = Vec::from_iter(expiry.expired().unwrap().iter().map(|it| it.destination.to_string()));
    destinations.sort();
    destinations
}

/// Offers a default route and an on-link prefix, with these lifetimes in seconds.
fn advertise(router: &Host, default_route: u16, prefix: u32) {
    let header = [&[134, 0, 0, 0, 0, 0][..], &default_route.to_be_bytes(), &[0; 8]].concat();
    let option = [&[3, 4, 64, 0x80][..], &prefix.to_be_bytes(), &[0; 8], &PREFIX.octets()].concat();
    let link = router.sh("ip -json link show eth0 | jq .[0].ifindex").parse().unwrap();
    let socket = router.enter(|| Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))).unwrap();
    socket.set_multicast_hops_v6(255).unwrap();
    socket.send_to(&[header, option].concat(), &SocketAddrV6::new(ALL_NODES, 0, 0, link).into()).unwrap();
}

#[test]
fn routes_that_programs_add_before_and_after_the_start() {
    let rig = rig();
    let before = "route append 2001:db8:1::/64 dev eth0 proto static expires";
    let after = "route append 2001:db8:2::/64 dev eth0 proto dhcp table 7 expires";
    rig.node.ip(&format!("{before} 600"));
    let mut expiry = rig.node.enter(RouteExpiry::open).unwrap();
    assert_eq!(expired(&mut expiry), [""; 0]);
    rig.node.ip(&format!("{after} 600"));
    assert_eq!(expired(&mut expiry), [""; 0]);
    // The kernel refuses a second route, but gives the first this lifetime with no event.
    rig.node.sh(&format!("! ip {before} 1 && ! ip {after} 1"));
    eventually("both are found", || expired(&mut expiry) == ["2001:db8:1::/64", "2001:db8:2::/64"]);
}

#[test]
fn routes_whose_lifetimes_a_router_shortens() {
    let rig = rig();
    let router = rig.lab.host("advertiser", Subnet::Near);
    rig.node.sysctl("net/ipv6/conf/eth0/accept_ra", 2);
    let mut expiry = rig.node.enter(RouteExpiry::open).unwrap();
    eventually("the router has a link-local address", || {
        !router.ip("address show dev eth0 scope link -tentative").trim().is_empty()
    });
    eventually("the node has the prefix", || {
        advertise(&router, 600, u32::MAX);
        rig.node.ip("route show table all").contains(&PREFIX.to_string())
    });
    assert_eq!(expired(&mut expiry), [""; 0]);
    advertise(&router, 1, 1);
    eventually("both are found", || expired(&mut expiry) == ["2001:db8:7::/64", "::/0"]);
}
