//! Uplinks that are narrow or several, and a change from one underlay to another.

use std::collections::BTreeSet;

use nodeweir_lab::*;

use crate::networks::{near_and_far, route_pods_to, start};
use crate::pod_network::{all_connect, is_tunnelled, mtu, pods};

fn narrow_nodes(cluster: &Cluster) -> [Node; 2] {
    let nodes = near_and_far(cluster);
    nodes.iter().for_each(|node| drop(node.ip("link set eth0 mtu 1280")));
    cluster.router.ip("link set port10 mtu 1280\nlink set port11 mtu 1280");
    nodes
}

#[test]
fn both_families_work_over_an_uplink_of_1280_bytes() {
    let cluster = Cluster::start();
    let mut nodes = narrow_nodes(&cluster);
    start(&mut nodes, &[]);
    let pods @ [on_a, on_b] = &pods(&nodes);
    assert_eq!(mtu(on_a), 1280);
    for flags in [&[][..], &["--pod-mtu=1280"]] {
        start(&mut nodes, flags);
        all_connect(&pods.each_ref());
        nodes[0].finds("reachability", "ok", &["1280 bytes"]);
        nodes[0].finds("mtu", "ok", &["fragments", "1230"]);
    }

    // TCP's segments fit as they are.
    let fragments = || nodes.each_ref().map(|node| node.sh("nstat -asz IpFragOKs | grep Frag"));
    let before = fragments();
    for family in Family::ALL {
        assert_eq!(on_a.flow(Tcp, on_b.at(family, PORT)).ask_with(500_000).label(), "on-b");
    }
    assert_eq!(fragments(), before);
}

#[test]
fn tcp_works_where_the_kernel_cannot_fragment_the_tunnel_and_doctor_says_what_does_not() {
    let cluster = Cluster::start();
    let mut nodes = narrow_nodes(&cluster);
    nodes[1].ip("link set eth0 mtu 1500");
    nodes.iter().for_each(|node| cluster.set_address(node, "InternalIP", node.address(V6)));
    start(&mut nodes, &[]);
    let [on_a, on_b] = &pods(&nodes);
    for family in Family::ALL {
        assert_eq!(on_a.flow(Tcp, on_b.at(family, PORT)).ask_with(500_000).label(), "on-b");
        assert_eq!(on_a.flow(Udp, on_b.at(family, PORT)).ask_with(1100).label(), "on-b");
    }
    let finding = nodes[0].finds("mtu", "fault", &["1210"]);
    assert!(finding["fix"].as_str().unwrap().contains("podNetwork.encryption"));
}

#[test]
fn direct_routes_take_every_next_hop() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    nodes.iter().for_each(|node| route_pods_to(&cluster, node));
    cluster.router.ip("link add second up type veth peer name eth1 netns a
         address add 192.168.11.1/24 dev second
         address add fd00:11::1/64 dev second");
    cluster.router.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
    nodes[0].ip("link set eth1 up
         address add 192.168.11.10/24 dev eth1
         address add fd00:11::10/64 dev eth1
         route add 192.168.20.0/24 nexthop via 192.168.10.1 weight 2 nexthop via 192.168.11.1
         route add fd00:20::/64 nexthop via fd00:10::1 weight 2 nexthop via fd00:11::1");
    for family in ["ipv4", "ipv6"] {
        nodes[0].sysctl(&format!("net/{family}/fib_multipath_hash_policy"), 1);
    }
    start(&mut nodes, &["--underlay=direct"]);
    let [on_a, on_b] = &pods(&nodes);
    let a = &mut nodes[0];
    a.sh("nft 'add table inet tally; add chain inet tally eth0; add chain inet tally eth1
          add rule inet tally eth0 counter; add rule inet tally eth1 counter
          add chain inet tally leaving { type filter hook postrouting priority 0; }
          add rule inet tally leaving udp dport 4000 oifname vmap { eth0 : jump eth0, eth1 : jump eth1 }'");
    let links_taken = |a: &Node, family| {
        let counts = || ["eth0", "eth1"].map(|link| a.counted(link));
        let before = counts();
        (0..100).for_each(|_| _ = on_a.udp(family).send_to(b"?", on_b.at(family, 4000)).unwrap());
        let after = counts();
        [0, 1].map(|link| after[link] > before[link])
    };
    all_connect(&[on_a, on_b]);
    assert_eq!(Family::ALL.map(|family| links_taken(a, family)), [[true; 2]; 2]);
    let shown = BTreeSet::from_iter(a.status()["routes"].as_array().unwrap().iter().map(|it| it["link"].to_string()));
    assert!(shown.contains("\"eth1\""));

    // Answers may come in on either link, despite strict filtering.
    cluster.router.ip(&format!("route replace {} via 192.168.11.10", a.ranges[0]));
    all_connect(&[on_a, on_b]);
    cluster.router.ip(&format!("route replace {} via {}", a.ranges[0], a.address(V4)));

    let outside = cluster.host("outside", Subnet::Near);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[on_b]);
    let node_ports = Family::ALL.map(|family| web.node_port(a, family));
    node_ports.iter().for_each(|&to| outside.reaches(Tcp, to, &["on-b"]));
    let second_hops = Vec::from_iter(node_ports.iter().flat_map(|&to| [to; 10]).map(|to| outside.flow(Tcp, to)));
    second_hops.iter().for_each(|flow| assert_eq!(flow.ask().label(), "on-b"));

    // The router still answers the node's address on the first link.
    a.sysctl("net/ipv4/conf/eth0/rp_filter", 2);
    a.ip("route replace 192.168.20.0/24 via 192.168.11.1\nroute replace fd00:20::/64 via fd00:11::1");
    eventually_eq(|| Family::ALL.map(|family| links_taken(a, family)), [[false, true]; 2]);
    assert_eq!(Vec::from_iter(second_hops.iter().map(|flow| flow.ask().label().to_owned())), ["on-b"; 20]);
    a.ip("route replace 192.168.20.0/24 nexthop via 192.168.10.1 nexthop via 192.168.11.1
          route replace fd00:20::/64 nexthop via fd00:10::1 nexthop via fd00:11::1");
    eventually_eq(|| Family::ALL.map(|family| links_taken(a, family)), [[true; 2]; 2]);
    a.agent = None;
    a.run("cleanup").unwrap();
    assert_eq!(a.sh("ip -4 route show proto 119; ip -6 route show proto 119"), "");
}

#[test]
fn connections_through_another_nodes_node_port_outlive_a_change_of_the_underlay() {
    let cluster = Cluster::start();
    let mut nodes = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    let [on_a, on_b] = &pods(&nodes);
    let outside = cluster.host("outside", Subnet::Near);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[on_b]);
    let mut flows = Vec::new();
    for underlay in ["vxlan", "auto", "vxlan", "direct"] {
        for family in Family::ALL {
            let node_port = web.node_port(&nodes[0], family);
            outside.reaches(Tcp, node_port, &["on-b"]);
            let ways = [(&outside, node_port), (&nodes[0].host, web.cluster_ip(family)), (&on_a.host, node_port)];
            flows.extend(ways.map(|(client, server)| (client.flow(Tcp, server), server)));
        }
        flows.iter().for_each(|(flow, _)| assert_eq!(flow.ask().label(), "on-b"));
        start(&mut nodes, &[&format!("--underlay={underlay}")]);
        let paths = || [(0, on_b), (1, on_a)].map(|(node, pod)| is_tunnelled(&nodes[node], pod.address(V6)));
        eventually_eq(paths, [underlay == "vxlan"; 2]);
        Family::ALL.into_iter().for_each(|family| on_a.reaches(Tcp, on_b.at(family, PORT), &["on-b"]));
        for (number, (flow, server)) in flows.iter().enumerate() {
            assert_eq!(flow.ask_with(20_000).label(), "on-b", "connection {number}, to {server}, under {underlay}");
        }
    }
}
