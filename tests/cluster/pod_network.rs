//! Pods on three nodes, of which `a` and `b` share a link and `c` is behind a router.

use std::net::IpAddr;

use nodeweir_lab::*;

fn three_nodes(cluster: &Cluster, flags: &[&str]) -> [Node; 3] {
    let mut nodes =
        [("a", Subnet::Near), ("b", Subnet::Near), ("c", Subnet::Far)].map(|it| cluster.idle_node(it.0, it.1));
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, flags));
    nodes
}

pub fn pods<const N: usize>(nodes: &[Node; N]) -> [Pod; N] {
    nodes.each_ref().map(|node| node.pod(&format!("on-{}", node.name)))
}

pub fn mtu(pod: &Pod) -> Value {
    serde_json::from_str::<Value>(&pod.sh("ip -json link show eth0")).unwrap()[0]["mtu"].take()
}

pub fn is_tunnelled(node: &Node, to: IpAddr) -> bool {
    node.ip(&format!("route get {to}")).contains("nodeweir-vx")
}

pub fn all_connect(pods: &[&Pod]) {
    for (client, server) in pods.iter().flat_map(|client| pods.iter().map(move |server| (client, server))) {
        for family in server.addresses.iter().map(|&ip| Family::of(ip)) {
            client.is_seen_as(Tcp, server.at(family, PORT), server, client.address(family));
            // Fragments of the full MTU both ways, and a stream of full segments.
            assert_eq!(client.flow(Udp, server.at(family, PORT)).ask_with(5000).label(), server.name);
            assert_eq!(client.flow(Tcp, server.at(family, PORT)).ask_with(500_000).label(), server.name);
        }
    }
}

#[test]
fn each_peer_gets_the_path_that_suits_it() {
    let cluster = Cluster::start();
    let nodes @ [a, b, c] = &three_nodes(&cluster, &[]);
    let [on_a, on_b, on_c] = &pods(nodes);
    // What a pod's kernel sends as its link comes up can be ahead of the link's routes.
    let forged = || nodes.each_ref().map(|node| node.metric("nodeweir_forged_packets_total"));
    let at_first = forged();
    all_connect(&[on_a, on_b, on_c]);
    for family in Family::ALL {
        assert_eq!([on_b, on_c].map(|pod| is_tunnelled(a, pod.address(family))), [false, true]);
        for (node, pod) in [(a, on_c), (c, on_a), (b, on_a)] {
            node.reaches(Tcp, pod.at(family, PORT), &[&pod.name]);
            let _server = node.serve(PORT);
            pod.reaches(Tcp, node.at(family, PORT), &[&node.name]);
        }
    }
    assert_eq!([on_a, on_b, on_c].map(mtu), [1450; 3]);

    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[on_c]);
    let outside = cluster.host("outside", Subnet::Near);
    for (family, protocol) in Family::ALL.into_iter().flat_map(|family| PROTOCOLS.map(|it| (family, it))) {
        outside.reaches(protocol, web.node_port(a, family), &["on-c"]);
        a.reaches(protocol, web.cluster_ip(family), &["on-c"]);
        on_a.is_seen_as(protocol, web.cluster_ip(family), on_c, on_a.address(family));
    }
    assert_eq!(forged(), at_first);
}

#[test]
fn a_flag_forces_either_path() {
    let cluster = Cluster::start();
    let mut nodes = three_nodes(&cluster, &["--underlay=vxlan"]);
    let pods = pods(&nodes);
    all_connect(&pods.each_ref());
    assert!(is_tunnelled(&nodes[0], pods[1].address(V4)));

    for node in &mut nodes {
        node.start(Proxy::Nodeweir, &["--underlay=direct"]);
        for range in &node.ranges {
            cluster.router.ip(&format!("route add {range} via {}", node.address(Family::of(range.addr()))));
        }
    }
    all_connect(&pods.each_ref());
    assert!(!nodes[0].ip("link show").contains("nodeweir-vx"));
    assert_eq!(mtu(&nodes[0].pod("late")), 1500);
}

#[test]
fn tunnels_run_over_ipv6_and_follow_the_uplinks_mtu() {
    let cluster = Cluster::start();
    let mut nodes = [("a", Subnet::Near), ("c", Subnet::Far)].map(|it| cluster.idle_node(it.0, it.1));
    for node in &mut nodes {
        node.host.addresses.retain(IpAddr::is_ipv6);
        node.ip("link set eth0 mtu 1400");
        cluster.api.apply(&node.object());
    }
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[]));
    let pods = pods(&nodes);
    all_connect(&pods.each_ref());
    assert_eq!(mtu(&pods[0]), 1330);
}

#[test]
fn routes_follow_nodes_and_come_back() {
    let cluster = Cluster::start();
    let mut nodes = three_nodes(&cluster, &[]);
    let [on_a, on_b, on_c] = pods(&nodes);
    let [a, b, c] = &mut nodes;
    all_connect(&[&on_a, &on_b, &on_c]);

    a.ip("route delete 10.244.2.0/24\nroute delete fd00:244:0:2::/64\nlink delete nodeweir-vx4");
    all_connect(&[&on_a, &on_b, &on_c]);

    for (node, subnet) in [(&mut *b, Subnet::Near), (&mut *c, Subnet::Far)] {
        let old = node.address(V4);
        let new = subnet.address(V4, 99);
        node.sysctl("net/ipv4/conf/all/promote_secondaries", 1);
        node.ip(&format!("address add {new}/24 dev eth0"));
        node.host.addresses[0] = new;
        cluster.api.apply(&node.object());
        node.ip(&format!("address delete {old}/24 dev eth0"));
        node.start(Proxy::Nodeweir, &[]);
    }
    all_connect(&[&on_a, &on_b, &on_c]);

    // A Node's ranges change only by its being made anew.
    on_b.remove();
    cluster.api.delete("/api/v1/nodes/b");
    eventually("the stale routes go", || !a.ip("route show table all").contains("10.244.2.0"));
    b.ranges = ["10.244.9.0/24", "fd00:244:0:9::/64"].map(|range| range.parse().unwrap()).into();
    cluster.api.apply(&b.object());
    // The Node's addresses come a moment after its ranges, and with them the tunnel and its MTU.
    let settings = || ["/ranges/0", "/mtu"].map(|key| b.cni(b).configuration.pointer(key).cloned().unwrap());
    eventually_eq(settings, [json!("10.244.9.0/24"), json!(1450)]);
    all_connect(&[&on_a, &b.pod("new"), &on_c]);

    // What changed while the agent was down is put right too.
    a.agent = None;
    cluster.api.delete("/api/v1/nodes/c");
    a.start(Proxy::Nodeweir, &[]);
    assert!(!a.ip("route show table all").contains("10.244.3.0"));
    assert!(!a.ip("link show").contains("nodeweir-vx"));
}

#[test]
fn a_node_that_joins_is_written_alone_and_other_programs_changes_are_still_repaired() {
    let cluster = Cluster::start();
    let nodes = three_nodes(&cluster, &["--iptables-sync-period=1h"]);
    let on_a = nodes[0].pod("on-a");
    let a = &nodes[0];
    let has_route = |node: &Node| a.ip(&format!("route show {} proto 119", node.ranges[0])).contains("via");
    let configuration = a.folder("cni-conf-dir/05-nodeweir.conflist");
    // Only a full sync brings this file back. Those that the start has caused may still be running.
    let mut far = cluster.idle_node("d", Subnet::Far);
    eventually("it has a route", || has_route(&far));
    eventually("a Node leaves and joins without a full sync", || {
        let _ = std::fs::remove_file(&configuration);
        cluster.api.delete("/api/v1/nodes/d");
        eventually("its route goes", || !has_route(&far));
        cluster.api.put(&far.object());
        eventually("its route is back", || has_route(&far));
        !configuration.exists()
    });
    let mut near = cluster.idle_node("e", Subnet::Near);
    far.start(Proxy::Nodeweir, &[]);
    near.start(Proxy::Nodeweir, &[]);
    all_connect(&[&on_a, &far.pod("on-d"), &near.pod("on-e")]);

    // The same event as that of the agent's own write.
    cluster.api.delete("/api/v1/nodes/d");
    eventually("its route goes", || !has_route(&far));
    cluster.api.put(&far.object());
    eventually("its route is back", || has_route(&far));
    a.ip(&format!("route delete {}", far.ranges[0]));
    eventually("the route is repaired", || has_route(&far) && configuration.exists());
}

#[test]
fn what_leaves_the_cluster_is_masqueraded_unless_excluded() {
    let cluster = Cluster::start();
    let [plain, spared] = ["plain", "spared"].map(|name| cluster.host(name, Subnet::Far));
    let _servers = [plain.serve(PORT), spared.serve(PORT)];
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start(
        Proxy::Nodeweir,
        &[&format!("--masquerade-exclude={}/32,{}/128", spared.address(V4), spared.address(V6))],
    );
    let pod = node.pod("client");
    for _ in ["at first", "after a flush"] {
        for (family, range) in Family::ALL.into_iter().zip(&node.ranges) {
            cluster.router.ip(&format!("route replace {range} via {}", node.address(family)));
            pod.is_seen_as(Tcp, plain.at(family, PORT), &plain, node.address(family));
            pod.is_seen_as(Udp, spared.at(family, PORT), &spared, pod.address(family));
        }
        node.sh("nft flush ruleset");
    }
}

#[test]
fn a_pods_own_route_comes_back() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let web = node.pod("web");
    for family in Family::ALL {
        let address = web.address(family);
        let to = web.at(family, PORT);
        for harm in [format!("route delete {address}"), format!("route replace {address} dev eth0")] {
            node.ip(&harm);
            client.reaches(Tcp, to, &["web"]);
        }
        node.agent = None;
        node.ip(&format!("route delete {address}"));
        assert_ne!(client.ask(Tcp, to).label(), "web");
        node.start(Proxy::Nodeweir, &[]);
        client.reaches(Tcp, to, &["web"]);
    }
}
