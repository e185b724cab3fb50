//! The way to the gateway and out of it: underlays, encryption, firewalls, MTUs, and addresses that are on a link.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use nodeweir_lab::egress::{Partner, near_addresses, on_nodes};
use nodeweir_lab::load_balancer::{holders, second_link};
use nodeweir_lab::*;

use super::{FLAGS, addresses_of, has_condition, shows, start};

/// The first datagrams only teach each end the path's MTU.
fn large_datagram_passes(pod: &Host, to: SocketAddr, size: usize) {
    let socket = pod.udp(Family::of(to.ip()));
    socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    let mut datagram = vec![0; size];
    eventually_eq(|| socket.send_to(&datagram, to).and_then(|_| socket.recv(&mut datagram)).ok(), Some(size));
}

fn large_packets_pass(pod: &Host, partner: &Partner) {
    for family in Family::ALL {
        let to = partner.at(family, PORT);
        assert_eq!(pod.flow(Tcp, to).ask_with(100_000).label(), partner.name);
        for size in [1400, 1440, 20_000] {
            large_datagram_passes(pod, to, size);
        }
    }
}

fn give(node: &Host, verb: &str, addresses: [IpAddr; 2], link: &str) {
    node.ip(&format!("address {verb} {}/24 dev {link}\naddress {verb} {}/64 dev {link}", addresses[0], addresses[1]));
}

#[test]
fn an_address_on_a_link_stays_there_and_works_through_tunnels_and_firewalls() {
    let (cluster, partner) = start();
    let flags = [&FLAGS[..], &["--underlay=vxlan"]].concat();
    let [mut a, mut b] = ["a", "b"].map(|name| {
        let mut node = cluster.idle_node(name, Subnet::Near);
        for iptables in ["iptables-nft", "ip6tables-nft"] {
            node.sh(&format!(
                "{iptables} -P FORWARD DROP && {iptables} -A INPUT ! -p udp -j ACCEPT && {iptables} -P INPUT DROP"
            ));
        }
        // As beside a VPN.
        node.sysctl("net/ipv4/conf/all/src_valid_mark", 1);
        node.start(Proxy::Nodeweir, &flags);
        node
    });
    let shop = near_addresses(230);
    give(&b, "add", shop, "eth0");
    cluster.egress_address("shop", &shop, json!({}));
    let web = cluster.pod(&a, "shop/web", json!({}));
    let beside = cluster.pod(&b, "default/beside", json!({}));
    let stream = partner.stream_from(&web, 7001);
    let mut stages = Stages::default();

    stages.run("its node is the gateway, and that node's other pods do not get it", || {
        partner.sees(&web, &shop);
        partner.stream_from(&beside, 7002).has_come_from(&addresses_of(&b));
        eventually_eq(|| cluster.egress_status("shop")["ipv6"]["fixed"].take(), true);
        [&a, &b].into_iter().for_each(|node| drop(node.finds("firewall", "ok", &[])));
    });
    stages.run("nor in IPv6 towards another kind of address, also after a renewal", || {
        let global = "2001:db8:20::7";
        partner.ip(&format!("address add {global}/128 dev eth0 nodad"));
        cluster.router.ip(&format!("route add {global} via {}", partner.address(V6)));
        let to = SocketAddr::new(global.parse().unwrap(), PORT);
        beside.is_seen_as(Tcp, to, &partner, b.address(V6));
        b.ip(&format!("address change {}/64 dev eth0 valid_lft 9000 preferred_lft 9000", shop[1]));
        [&beside.host, &b.host].into_iter().for_each(|host| host.is_seen_as(Tcp, to, &partner, b.address(V6)));
        assert!(!b.ip(&format!("address show to {}", shop[1])).contains("forever"));
        cluster.egress_address("shop", &shop[..1], json!({}));
        eventually("the address is preferred again", || !b.ip("address show dev eth0").contains("deprecated"));
        cluster.egress_address("shop", &shop, json!({}));
        partner.sees(&web, &shop);
    });
    stages.run("path MTU discovery, also beyond the gateway", || {
        large_packets_pass(&web, &partner);
        cluster.router.ip("link set br20 mtu 1300");
        large_packets_pass(&web, &partner);
        cluster.router.ip("link set br20 mtu 1500");
    });
    stages.run("nothing moves when that node is lost", || {
        cluster.set_port(&b, "nomaster");
        has_condition(&cluster, "shop", ["Ready", "False", "Node b, the gateway of"]);
        stream.moves(&shop, &[]);
        shop.iter().for_each(|&address| assert_eq!(holders([&a], address), [].into()));
        cluster.set_port(&b, "master br10");
        stream.moves(&[], &shop);
        has_condition(&cluster, "shop", ["Ready", "True", ""]);
    });
    stages.run("the gateway follows the address", || {
        cluster.egress_address("shop", &shop, json!({"announce": []}));
        give(&b, "delete", shop, "eth0");
        stream.moves(&shop, &[]);
        give(&a, "add", shop, "eth0");
        cluster.router.ip("neighbour flush dev br10");
        stream.moves(&[], &shop);
        shows(&b, &shop, json!({"gateway": "a"}));
        partner.sees(&web, &shop);
    });
    drop(stream);
    stages.run("an address on a second link leaves by that link's router", || {
        let (_edge, client) = second_link();
        let client = Partner::of(client);
        b.ip("link set eth1 up");
        give(&b, "add", ["172.30.0.11", "fd00:30::11"].map(|text| text.parse().unwrap()), "eth1");
        b.ip("route add default via 172.30.0.1 metric 2000\nroute add default via fd00:30::1 metric 2000");
        let second: [IpAddr; 2] = ["172.30.0.200", "fd00:30::200"].map(|text| text.parse().unwrap());
        cluster.egress_address("shop", &second, on_nodes(&["b"]));
        client.sees(&web, &second);
        client.stream_from(&web, 7003).has_come_from(&second);
        large_packets_pass(&web, &client);
    });
    stages.run("cleanup", || {
        for node in [&mut a, &mut b] {
            node.agent = None;
            node.run("cleanup").unwrap();
            let all = "nft list ruleset; ip link; ip rule; ip -6 rule; ip route show table all; ip addrlabel";
            assert_eq!(node.sh(&format!("({all}) | grep -i 'nodeweir-\\|proto 121\\|28279' || true")), "");
        }
    });
}

#[test]
fn a_cluster_without_ipv4_has_its_tunnel_in_ipv6() {
    let (cluster, partner) = start();
    let [a, _gateway] = ["a", "gateway"].map(|name| {
        let mut node = cluster.idle_node(name, Subnet::Near);
        cluster.api.delete(&Api::path(&node.object()));
        node.ranges.remove(0);
        cluster.api.apply(&node.object());
        node.start(
            Proxy::Nodeweir,
            &["--egress-addresses", "--bpf-clsact", "--lock-tables=false", "--masquerade-exclude=fd00:20::/64"],
        );
        node
    });
    let shop = &near_addresses(230)[1..];
    cluster.router.ip(&format!("route add {} via {}", a.ranges[0], a.address(V6)));
    cluster.namespace("shop", json!({}));
    let web = cluster.pod(&a, "shop/web", json!({}));
    // The partner knows the pod's own address, and goes on sending to it.
    let [near, far] = [&web.host, &*partner].map(|host| host.forge_socket(host.at(V6, 7002)));
    let outward = Flood::of(vec![(near, partner.at(V6, 7002), b"out".into())]);
    eventually_eq(|| partner.sources(7002), [web.address(V6)].into());
    let _inward = Flood::of(vec![(far, web.at(V6, 7002), b"in".into())]);
    cluster.egress_address("shop", shop, on_nodes(&["gateway"]));
    partner.sees(&web, shop);
    partner.sh("nft flush set inet seen v6");
    outward.advance();
    assert_eq!(partner.sources(7002), [].into());

    let stream = partner.stream_from(&web, 7001);
    large_datagram_passes(&web, partner.at(V6, PORT), 20_000);
    a.agent().signal(nix::sys::signal::Signal::SIGSTOP);
    a.sh("nft delete table ip6 nodeweir-egress");
    stream.moves(shop, &[]);
    a.agent().signal(nix::sys::signal::Signal::SIGCONT);
    stream.moves(&[], shop);
}

#[test]
fn without_its_tunnel_a_node_drops_the_selected_pods_packets_and_serves_the_others() {
    let (cluster, partner) = start();
    let [a, _gateway] = ["a", "gateway"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &["--egress-addresses"]));
    cluster.namespace("shop", json!({}));
    let web = cluster.pod(&a, "shop/web", json!({}));
    let stream = partner.stream_from(&web, 7001);
    let tunnel_port = a.enter(|| UdpSocket::bind("0.0.0.0:4789").unwrap());
    let shop = near_addresses(230);
    cluster.egress_address("shop", &shop, on_nodes(&["gateway"]));
    stream.moves(&addresses_of(&a), &[]);
    partner.sees(&cluster.pod(&a, "default/other", json!({})), &addresses_of(&a));
    a.finds("egress-addresses", "fault", &["shop", "nodeweir-eg"]);
    stream.has_come_from(&[]);
    drop(tunnel_port);
    stream.moves(&[], &shop);

    // A tunnel that is running stays in use when the agent fails to check it.
    let setting = "/proc/sys/net/ipv4/conf/nodeweir-eg/rp_filter";
    a.sh(&format!("nsenter --mount --target {} mount --bind /dev/null {setting}", a.agent().id()));
    give(&a, "add", near_addresses(231), "eth0");
    a.finds("egress-addresses", "fault", &["shop", "rp_filter"]);
    stream.moves(&shop, &shop);
    partner.sees(&web, &shop);
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn with_encryption_the_hop_to_the_gateway_is_encrypted() {
    let (cluster, partner) = start();
    let flags = ["--egress-addresses", "--encryption=wireguard", "--cluster-cidr=10.244.0.0/16,fd00:244::/48"];
    let [a, _gateway] = ["a", "gateway"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &flags));
    let shop = near_addresses(230);
    cluster.egress_address("shop", &shop, on_nodes(&["gateway"]));
    let web = cluster.pod(&a, "shop/web", json!({}));
    a.sh("nft 'add table inet tally
          add chain inet tally clear
          add rule inet tally clear counter
          add chain inet tally arriving { type filter hook prerouting priority -500; }
          add rule inet tally arriving iifname eth0 meta l4proto udp udp dport != 51820 jump clear
          add chain inet tally leaving { type filter hook postrouting priority 500; }
          add rule inet tally leaving oifname eth0 meta l4proto udp udp dport != 51820 jump clear'");
    partner.sees(&web, &shop);
    large_packets_pass(&web, &partner);
    // It comes last, since it fills WireGuard's queues on an emulated processor.
    partner.stream_from(&web, 7001).has_come_from(&shop);
    assert_eq!(a.counted("clear"), 0);
}
