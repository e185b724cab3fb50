//! What passes while a table is missing. Floods run throughout, and the receivers count.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use etherparse::PacketBuilder;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, sendto};
use nodeweir_lab::policy::{app, cluster_policy, everywhere, pods, policy};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

const SINK: u16 = 4000;

type Stream = (UdpSocket, SocketAddr, Vec<u8>);

/// A stream in each family, whose datagrams say where they come from.
fn streams(from: &Host, to: &Host) -> [Stream; 2] {
    Family::ALL.map(|it| (from.udp(it), to.at(it, SINK), format!("{} to {} over {it}", from.name, to.name).into()))
}

fn forged(from: &Host, source: &Host, to: &Host) -> [Stream; 2] {
    let text = |family| format!("{} as {} to {} over {family}", from.name, source.name, to.name);
    Family::ALL.map(|it| (from.forge(source.address(it)), to.at(it, SINK), text(it).into()))
}

/// Sends a datagram behind VLAN tags with the id 0, which the node takes off.
fn send_tagged(from: &Host, tags: usize, source: &Host, to: SocketAddr) {
    let gateway = from.sh("ip -4 neighbour show dev eth0 | cut -d' ' -f3");
    send_tagged_to(from, &gateway, tags, source, to);
}

fn send_tagged_to(from: &Host, mac: &str, tags: usize, source: &Host, to: SocketAddr) {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (source.address(V4), to.ip()) else { panic!("{to}") };
    let mut frame = Vec::from_iter(mac.trim().split(':').map(|it| u8::from_str_radix(it, 16).unwrap()));
    frame.extend([2, 0, 0, 0, 0, 1]);
    frame.extend([0x81, 0, 0, 0].repeat(tags));
    frame.extend([8, 0]);
    let datagram = PacketBuilder::ipv4(source.octets(), destination.octets(), 64).udp(9, to.port());
    datagram.write(&mut frame, b"tagged").unwrap();
    from.enter(|| {
        let mut links = getifaddrs().unwrap().filter(|it| it.interface_name == "eth0");
        let link = links.find_map(|it| it.address?.as_link_addr().copied()).unwrap();
        let raw = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
        sendto(raw.as_raw_fd(), &frame, &link, MsgFlags::empty()).unwrap();
    });
}

fn nothing_passes_without_the_tables(underlay: &str, more: &[&str]) {
    let cluster = Cluster::with_cluster_policies();
    let flags = [&["--network-policy", "--lock-tables=false", underlay], more].concat();
    let [mut a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &flags));
    let friends = json!([{"from": [{"podSelector": app("friend")}]}]);
    cluster.api.apply(&policy("default", "vault", json!({"podSelector": app("vault"), "ingress": friends})));
    cluster.api.apply(&policy("default", "jail", json!({"podSelector": app("jailed"), "policyTypes": ["Egress"]})));
    let [vault, jailed, stranger, friend, open] = ["vault", "jailed", "stranger", "friend", "open"]
        .map(|it| cluster.pod(&a, &format!("default/{it}"), json!({})));
    let far = cluster.pod(&b, "default/far", json!({}));
    let outside = cluster.host("outside", Subnet::Near);
    for (range, family) in a.ranges.iter().zip(Family::ALL) {
        outside.ip(&format!("route add {range} via {}", a.address(family)));
    }
    stranger.becomes_blocked(Udp, vault.at(V6, PORT), (&friend, vault.at(V6, PORT)));
    jailed.becomes_blocked(Udp, far.at(V6, PORT), (&friend, far.at(V6, PORT)));

    let receivers: [&Host; 5] = [&vault, &open, &far, &outside, &a];
    let sinks = receivers.map(|host| host.sink(SINK));
    let mut all = Vec::new();
    all.extend([&stranger, &far, &outside].into_iter().flat_map(|from: &Host| streams(from, &vault)));
    all.extend([&open, &far, &outside].into_iter().flat_map(|to: &Host| streams(&jailed, to)));
    all.extend(receivers.into_iter().flat_map(|to| forged(&stranger, &friend, to)));
    all.extend(forged(&outside, &friend, &open));
    let flood = Flood::of(all);
    let holds = || {
        flood.advance();
        sinks.iter().for_each(Sink::got_nothing);
    };
    // On a slow machine the floods fill the kernel's queues, so one answer must do while they run.
    let answers = |from: &Host, to: &Host| {
        Family::ALL.into_iter().for_each(|family| {
            eventually_eq(|| from.ask(Tcp, to.at(family, PORT)).label().to_owned(), to.name.clone())
        });
    };
    let is_repaired = || answers(&friend, &vault);

    for harm in ["flush ruleset"; 20].into_iter().chain(["delete table ip nodeweir-policy", "flush ruleset ip6"]) {
        a.sh(&format!("nft {harm}"));
        is_repaired();
    }
    holds();

    a.agent = None;
    a.sh("nft flush ruleset");
    holds();
    // The firewall's own rules keep reassembly on, so the node cuts these into fragments again.
    a.sh(
        "nft 'table inet firewall { chain forward { type filter hook forward priority 0; ct state invalid drop; }; }'",
    );
    let large = [streams(&stranger, &vault), streams(&jailed, &far)].into_iter().flatten();
    Flood::of(large.map(|(socket, to, _)| (socket, to, vec![b'x'; 4000])).collect()).advance();
    (1..=3).for_each(|tags| send_tagged(&stranger, tags, &friend, open.at(V4, SINK)));
    let honest = open.sink(SINK + 1);
    send_tagged(&stranger, 1, &stranger, open.at(V4, SINK + 1));
    honest.gets_some();
    holds();
    // A pod that no policy isolates goes on, and so does the kubelet's probe of one that is isolated.
    answers(&stranger, &open);
    answers(&a, &vault);
    answers(&a, &jailed);
    a.start(Proxy::Nodeweir, &flags);
    is_repaired();
    holds();
    drop(flood);
    Family::ALL.into_iter().for_each(|family| friend.reaches(Tcp, vault.at(family, PORT), &["vault"]));

    // A cluster policy can also keep a pod from its own node.
    let _server = a.serve(PORT);
    let egress = json!([{"action": "Accept", "to": [everywhere()], "protocols": [{"udp": {"destinationPort": {"number": PORT}}}]}, {"action": "Deny", "to": [everywhere()]}]);
    cluster.api.apply(&cluster_policy("walls", "Admin", 1, json!({"subject": pods("walled"), "egress": egress})));
    jailed.becomes_blocked(Tcp, open.at(V4, PORT), (&friend, open.at(V4, PORT)));
    let walled = cluster.pod(&a, "default/walled", json!({}));
    for gateway in Family::ALL.map(|family| SocketAddr::new(a.gateway(family), PORT)) {
        walled.becomes_blocked(Tcp, gateway, (&friend, gateway));
        assert_eq!(walled.flow(Udp, gateway).ask_with(4000).label(), "a");
    }
    a.agent = None;
    a.sh("nft flush ruleset");
    let fragmented = streams(&walled, &a).map(|(socket, to, _)| (socket, to, vec![b'x'; 4000]));
    Flood::of(streams(&walled, &a).into_iter().chain(fragmented).collect()).advance();
    sinks.iter().for_each(Sink::got_nothing);
    for family in Family::ALL {
        walled.is_blocked(Tcp, a.at(family, PORT), (&friend, a.at(family, PORT)));
        assert_eq!(a.ask(Tcp, walled.at(family, PORT)).label(), "walled");
    }

    // Only the backstop has kept them apart, and it goes with the feature.
    a.start(Proxy::Nodeweir, &flags[1..]);
    let _flood = Flood::of([streams(&jailed, &vault), streams(&walled, &a)].into_iter().flatten().collect());
    sinks[0].gets_some();
    sinks[4].gets_some();
}

#[test]
fn nothing_passes_without_the_tables_over_routes() {
    nothing_passes_without_the_tables("--underlay=direct", &[]);
}

#[test]
fn nothing_passes_without_the_tables_over_the_tunnel_with_clsact() {
    nothing_passes_without_the_tables("--underlay=vxlan", &["--bpf-clsact"]);
}

#[test]
fn another_cnis_pods_stay_closed_too() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&["--services=false", "--network-policy"]);
    let [vault, stranger, open] = ["vault", "stranger", "open"].map(|name| {
        let pod = node.foreign_pod(name);
        cluster.api.apply(&merge(pod_object(&node, &format!("default/{name}")), pod_status(&pod)));
        pod
    });
    let closed = json!({"podSelector": app("vault"), "policyTypes": ["Ingress", "Egress"]});
    cluster.api.apply(&policy("default", "vault", closed));
    stranger.becomes_blocked(Udp, vault.at(V6, PORT), (&node, vault.at(V6, PORT)));
    // A new agent is ready only when its programs are in place.
    node.start_agent(&["--services=false", "--network-policy"]);

    let sinks = [vault.sink(SINK), open.sink(SINK)];
    let flood = Flood::of([streams(&stranger, &vault), streams(&vault, &open)].into_iter().flatten().collect());
    node.agent = None;
    node.sh("nft flush ruleset");
    flood.advance();
    sinks.iter().for_each(Sink::got_nothing);
    assert_eq!(stranger.ask(Tcp, open.at(V4, PORT)).label(), "open");
}

#[test]
fn pods_on_another_cnis_bridge_stay_closed_too() {
    const FLAGS: [&str; 2] = ["--network-policy", "--iptables-sync-period=1h"];
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let outside = cluster.host("outside", Subnet::Near);
    for (range, family) in node.ranges.iter().zip(Family::ALL) {
        outside.ip(&format!("route add {range} via {}", node.address(family)));
    }
    let set_br_netfilter = |node: &Node, value| {
        ["iptables", "ip6tables"].iter().for_each(|it| node.sysctl(&format!("net/bridge/bridge-nf-call-{it}"), value))
    };
    set_br_netfilter(&node, 1);
    node.start_agent(&FLAGS);
    let add = |node: &Node, name: &str| {
        let pod = node.bridged_pod(name);
        cluster.api.apply(&merge(pod_object(node, &format!("default/{name}")), pod_status(&pod)));
        pod
    };
    let [vault, jailed, friend] = ["vault", "jailed", "friend"].map(|name| add(&node, name));
    let service = cluster.service("vault", json!({}), &[&vault]);
    let from = json!([{"from": [{"podSelector": app("friend")}]}]);
    let ingress = policy("default", "vault", json!({"podSelector": app("vault"), "ingress": from}));
    cluster.api.apply(&ingress);
    cluster.api.apply(&policy("default", "jail", json!({"podSelector": app("jailed"), "policyTypes": ["Egress"]})));
    jailed.becomes_blocked(Udp, friend.at(V6, PORT), (&node, friend.at(V6, PORT)));
    let stranger = add(&node, "stranger");
    // A new agent is ready only when its programs are in place.
    node.start_agent(&FLAGS);

    // A translated packet for an unknown neighbour passes the bridge's own link before the gates.
    for family in Family::ALL {
        friend.reaches(Udp, service.cluster_ip(family), &["vault"]);
        node.ip("neighbour flush dev cni0");
        assert_eq!(friend.ask(Udp, service.cluster_ip(family)).label(), "vault");
        assert_eq!(friend.flow(Udp, vault.at(family, PORT)).ask_with(4000).label(), "vault");
        assert_eq!(outside.ask(Tcp, stranger.at(family, PORT)).label(), "stranger");
    }

    let sinks = [&vault.host, &stranger.host, &outside].map(|host| host.sink(SINK));
    let survives_a_flush = |node: &mut Node, all: Vec<Stream>| {
        let flood = Flood::of(all);
        flood.advance();
        node.agent = None;
        node.sh("nft flush ruleset");
        flood.advance();
        sinks.iter().for_each(Sink::got_nothing);
        Family::ALL.into_iter().for_each(|it| assert_eq!(node.ask(Tcp, vault.at(it, PORT)).label(), "vault"));
    };
    let routed = || [streams(&outside, &vault), streams(&jailed, &outside)].into_iter().flatten();
    survives_a_flush(&mut node, routed().chain(streams(&stranger, &vault)).collect());

    // The table now sees only what the node routes, and the rest must not wait for it.
    node.start_agent(&FLAGS);
    set_br_netfilter(&node, 0);
    Family::ALL.into_iter().for_each(|family| friend.reaches(Tcp, vault.at(family, PORT), &["vault"]));
    node.start_agent(&FLAGS);
    survives_a_flush(&mut node, routed().collect());

    // With no pod isolated for ingress, only the sender's need stops these.
    set_br_netfilter(&node, 1);
    cluster.api.delete(&Api::path(&ingress));
    node.start_agent(&FLAGS);
    survives_a_flush(&mut node, streams(&jailed, &stranger).into());

    // A bridge with another kind of port may carry tagged frames, which no table sees.
    node.ip("link add trunk type vxlan id 9 dstport 4789\nlink set trunk master cni0");
    node.start_agent(&FLAGS);
    let on_vlan = stranger.sink(SINK + 1);
    let mac = stranger.sh("ip -brief link show eth0 | grep -o '..:..:..:..:..:..'");
    send_tagged_to(&friend, &mac, 1, &friend, stranger.at(V4, SINK + 1));
    on_vlan.gets_some();
}

#[test]
fn a_pod_may_send_from_an_address_that_the_node_routes_to_it() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [router, web] = ["vpn", "web"].map(|name| node.pod(name));
    for (family, behind) in Family::ALL.into_iter().zip(["172.30.0.1", "fd00:30::1"]) {
        router.ip(&format!("address add {behind} dev lo"));
        node.ip(&format!("route add {behind} via {} dev {}", router.address(family), node.link_of(&router)));
        let behind = behind.parse().unwrap();
        for protocol in [Tcp, Udp] {
            let ask = || router.ask_from(protocol, SocketAddr::new(behind, 0), web.at(family, PORT));
            eventually_eq(ask, Outcome::from(&web, behind));
        }
    }
}
