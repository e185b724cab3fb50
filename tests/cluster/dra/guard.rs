//! A pod is not its neighbours' DHCP server or router.

use std::net::SocketAddr;

use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::UdpGsoSegment;
use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

use super::dhcp::{dhcp, dnsmasq};
use super::{fails_with, pinned};

const UDP: i32 = libc::IPPROTO_UDP;
const ICMPV6: i32 = libc::IPPROTO_ICMPV6;
const OPTIONS: i32 = libc::IPPROTO_DSTOPTS;

/// What follows an IP header.
struct Packet {
    /// Of its chain on the switch.
    name: &'static str,
    /// The match by which that chain counts it.
    rule: &'static str,
    family: Family,
    protocol: i32,
    payload: Vec<u8>,
}

fn datagram(port: u16, first_byte: u8) -> Vec<u8> {
    [&[0x12, 0x34][..], &port.to_be_bytes(), &[0, 12, 0, 0, first_byte, 0, 0, 0]].concat()
}

fn message(kind: u8) -> Vec<u8> {
    [&[kind][..], &[0; 39]].concat()
}

fn behind_options(protocol: i32, payload: Vec<u8>) -> Vec<u8> {
    [vec![protocol as u8, 0, 1, 4, 0, 0, 0, 0], payload].concat()
}

fn packet((name, rule, family, protocol, payload): (&'static str, &'static str, Family, i32, Vec<u8>)) -> Packet {
    Packet { name, rule, family, protocol, payload }
}

fn of_servers() -> [Packet; 8] {
    [
        ("answer", "udp dport 68", V4, UDP, datagram(68, 2)),
        ("relayed", "udp dport 67 @th,64,8 2", V4, UDP, datagram(67, 2)),
        ("answer6", "ip6 nexthdr udp udp dport 546", V6, UDP, datagram(546, 7)),
        ("relayed6", "udp dport 547 @th,64,8 13", V6, UDP, datagram(547, 13)),
        ("advertisement", "ip6 nexthdr icmpv6 icmpv6 type 134", V6, ICMPV6, message(134)),
        ("redirection", "icmpv6 type 137", V6, ICMPV6, message(137)),
        ("hidden", "ip6 nexthdr 60 icmpv6 type 134", V6, OPTIONS, behind_options(ICMPV6, message(134))),
        ("hidden6", "ip6 nexthdr 60 udp dport 546", V6, OPTIONS, behind_options(UDP, datagram(546, 7))),
    ]
    .map(packet)
}

fn of_clients() -> [Packet; 3] {
    [
        ("request", "udp dport 67 @th,64,8 1", V4, UDP, datagram(67, 1)),
        ("request6", "udp dport 547 @th,64,8 1", V6, UDP, datagram(547, 1)),
        ("ordinary", "ip6 nexthdr 60 udp dport 4000", V6, OPTIONS, behind_options(UDP, datagram(4000, 0))),
    ]
    .map(packet)
}

/// The names of the servers' packets that arrive, while all of the clients' do.
fn passing(pod: &Host, switch: &Host) -> Vec<&'static str> {
    let mut streams = Vec::new();
    switch.sh("nft 'flush ruleset; add table inet tally'");
    for Packet { name, rule, family, protocol, payload } in of_servers().into_iter().chain(of_clients()) {
        switch.sh(&format!(
            "nft 'add chain inet tally {name} {{ type filter hook prerouting priority 0; }}
                  add rule inet tally {name} {rule} counter drop'"
        ));
        let to: SocketAddr = switch.at(family, 0);
        let socket = pod.enter(|| Socket::new(Domain::for_address(to), Type::RAW, Some(protocol.into()))).unwrap();
        streams.push((socket, to.into(), payload));
    }
    // The kernel cuts this into a request and a relayed answer only after the guard.
    let offloaded = pod.udp(V4);
    setsockopt(&offloaded, UdpGsoSegment, &1).unwrap();
    let relay = switch.at(V4, 67);
    let _flood = Background::start(move |()| {
        _ = offloaded.send_to(&[1, 2], relay);
        streams.iter().for_each(|(socket, to, payload)| _ = socket.send_to(payload, to));
    });
    eventually("a client's packets arrive", || of_clients().iter().all(|packet| switch.counted(packet.name) > 1000));
    of_servers().iter().map(|packet| packet.name).filter(|name| switch.counted(name) > 0).collect()
}

#[test]
fn a_pod_configures_its_neighbours_only_if_its_class_has_no_guard() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    // As on a wire, the switch gets single datagrams.
    node.sh("ethtool --features eth1 tx off");
    let client = cluster.claim(&node, "client", json!({"mode": "macvlan"}), dhcp());
    let class = |guard, addresses| merge(json!({"mode": "macvlan", "guard": guard}), pinned(addresses));

    let guarded = cluster.claim(&node, "guarded", class(true, &["172.19.0.2/24", "fd00:19::2/64"]), json!({}));
    let pod = node.run_pod(&guarded);
    assert_eq!(passing(&pod, &switch), [""; 0]);
    let server = dnsmasq(&pod, "net1", "172.19.0.50,172.19.0.59", &[]);
    fails_with(node.prepare(&client), "no DHCP server has answered");
    server.logs("DHCPOFFER");

    let open = cluster.claim(&node, "open", class(false, &["172.19.0.3/24", "fd00:19::3/64"]), json!({}));
    let router = node.run_pod(&open);
    assert_eq!(passing(&router, &switch), of_servers().map(|packet| packet.name));
    let _server = dnsmasq(&router, "net1", "172.19.0.60,172.19.0.69", &[]);
    let _client = node.run_pod(&client);
    assert!(client.addresses()[0].starts_with("172.19.0.6"));
}
