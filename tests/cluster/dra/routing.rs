//! Routes, rules, neighbours and settings inside the pod.

use std::net::SocketAddr;

use nodeweir_lab::nics::{self, NicNode, SWITCH};
use nodeweir_lab::*;

use super::{fails_with, ip, pinned};

const OWN: [&str; 2] = ["172.19.0.2/24", "fd00:19::2/64"];
/// Behind the switch.
const FAR: [&str; 2] = ["203.0.113.9", "2001:db8::9"];

fn defaults(table: u32) -> Value {
    let route = |family: Family| json!({"destination": family.everything(), "gateway": SWITCH[family as usize], "table": table});
    Family::ALL.map(route).into()
}

fn far(family: Family) -> SocketAddr {
    (ip(FAR[family as usize]), PORT).into()
}

/// Runs `scenario` on a node whose spare NIC leads to a switch, with [`FAR`] behind that.
fn beside_a_switch(scenario: impl FnOnce(&Cluster, &NicNode, &Host)) {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    switch.ip(&format!("address add {} dev lo\naddress add {} dev lo", FAR[0], FAR[1]));
    let _server = switch.serve(PORT);
    scenario(&cluster, &node, &switch);
}

#[test]
fn a_nic_returns_with_the_nodes_routes() {
    beside_a_switch(returns_with_the_nodes_routes);
}

#[test]
fn a_nic_takes_the_default_route_and_never_the_clusters() {
    beside_a_switch(|cluster, node, switch| {
        takes_the_default_from_a_bridge(cluster, node, switch);
        takes_the_default(cluster, node, switch, "main", json!({"routes": defaults(0)}));
        takes_the_default(cluster, node, switch, "by-rule", json!({"routes": defaults(7), "rules": [{"table": 7}]}));
    });
}

#[test]
fn a_wide_subnet_and_rules_by_source_leave_other_traffic_alone() {
    beside_a_switch(|cluster, node, switch| {
        a_subnet_around_the_cluster_leaves_that_alone(cluster, node);
        routes_by_source(cluster, node, switch);
    });
}

#[test]
fn a_nic_has_the_settings_that_it_asks_for_or_is_refused() {
    beside_a_switch(|cluster, node, switch| {
        has_neighbours_and_settings_of_its_own(cluster, node, switch);
        what_the_kernel_refuses_is_refused_at_preparation(cluster, node);
    });
}

fn returns_with_the_nodes_routes(cluster: &Cluster, node: &NicNode, switch: &Host) {
    node.ip("link set eth1 up
         address add 172.19.0.9/32 dev eth1
         address add fd00:19::9/64 dev eth1 nodad
         route add 172.19.0.0/24 dev eth1
         route add 203.0.113.0/24 via 172.19.0.1 src 172.19.0.9 metric 7 mtu 1300
         route add 2001:db8::/64 via fd00:19::1 src fd00:19::9
         route add 10.1.0.0/16 via 172.30.0.1 dev eth1 onlink table 1000
         route add 10.2.0.0/16 nexthop via 172.19.0.1 weight 2 nexthop via 192.168.10.1
         route add 2001:db8:2::/64 nexthop via fd00:10::1 nexthop via fd00:19::1
         address add 192.168.10.77/32 dev eth0
         route add 10.3.0.0/16 dev eth1 src 192.168.10.77");
    let claim = cluster.claim(node, "borrower", json!({}), pinned(&["172.19.0.99/24"]));
    let pod: Pod = node.run_pod(&claim);
    // The kernel will refuse the route that has this source, which must not stop the others.
    node.ip("address del 192.168.10.77/32 dev eth0");
    node.end_pod(pod, &claim);
    claim.delete();
    node.is_seen_as(Tcp, far(V4), switch, ip("172.19.0.9"));
    node.is_seen_as(Tcp, far(V6), switch, ip("fd00:19::9"));
    let routes: String = node.sh("ip -4 route show table all; ip -6 route");
    for route in [
        "203.0.113.0/24 via 172.19.0.1 dev eth1 src 172.19.0.9 metric 7 mtu 1300",
        "10.1.0.0/16 via 172.30.0.1 dev eth1 table 1000 onlink",
        "nexthop via 172.19.0.1 dev eth1 weight 2",
        "nexthop via fd00:19::1 dev eth1 weight 1",
    ] {
        assert!(routes.contains(route), "{route} is not among\n{routes}");
    }
    node.ip("route del 10.2.0.0/16\nroute del 2001:db8:2::/64\naddress flush dev eth1\nlink set eth1 down");
}

fn takes_the_default(cluster: &Cluster, node: &NicNode, switch: &Host, name: &str, more: Value) {
    let claim = cluster.claim(node, name, json!({}), merge(json!({"interface": {"addresses": OWN}}), more));
    let pod = node.run_pod(&claim);
    // The pod is older than this node, and so than its range.
    let other = cluster.node(&format!("of-{name}"), Proxy::Nodeweir);
    let web = other.pod(&format!("web-{name}"));
    let outside = cluster.host(&format!("outside-{name}"), Subnet::Far);
    let service = cluster.service(name, json!({}), &[&web]);
    let local = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local"}});
    let entry = cluster.service(&format!("entry-{name}"), local, &[&pod]);
    for family in Family::ALL {
        pod.is_seen_as(Tcp, far(family), switch, ip(OWN[family as usize]));
        pod.is_seen_as(Udp, service.cluster_ip(family), &web, pod.address(family));
        pod.is_seen_as(Tcp, web.at(family, PORT), &web, pod.address(family));
        outside.is_seen_as(Tcp, entry.node_port(node, family), &pod, outside.address(family));
    }

    // A pod that outlives its NIC has its old way out again.
    let _server = outside.serve(PORT);
    node.unprepare(&claim).unwrap();
    Family::ALL.into_iter().for_each(|it| pod.is_seen_as(Tcp, outside.at(it, PORT), &outside, node.address(it)));
    assert!(!pod.ip("rule").contains("lookup 7"));
    claim.delete();
    cluster.has_no_leases();
}

/// The pod's subnet is then one of the cluster's ranges, and also its only way to its gateway.
fn takes_the_default_from_a_bridge(cluster: &Cluster, node: &NicNode, switch: &Host) {
    let subnet = "10.250.0.0/24";
    cluster
        .api
        .apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "b"}, "spec": {"podCIDR": subnet}}));
    let routes = json!([{"destination": "0.0.0.0/0", "gateway": SWITCH[0]}]);
    let claim = cluster.claim(node, "bridged", json!({"routes": routes}), pinned(&["172.19.0.4/24"]));
    node.prepare(&claim).unwrap();
    let ipam = json!({"type": "host-local", "subnet": subnet, "dataDir": node.folder("host-local")});
    let bridge = json!({"isDefaultGateway": true, "ipam": ipam});
    let pod = node.attach("bridged", |pod| Call::new(node, pod, json!({})).reference("bridge", bridge));
    node.runtime.run(&pod);
    node.runtime.create_container(&pod).unwrap();
    let web = node.pod("beside-bridge");
    pod.is_seen_as(Tcp, far(V4), switch, ip("172.19.0.4"));
    eventually_eq(|| pod.ask(Tcp, web.at(V4, PORT)).label(), "beside-bridge");
    node.end_pod(pod, &claim);
    claim.delete();
    cluster.api.delete("/api/v1/nodes/b");
}

fn a_subnet_around_the_cluster_leaves_that_alone(cluster: &Cluster, node: &NicNode) {
    let claim = cluster.claim(node, "wide", json!({}), pinned(&["10.0.0.2/8"]));
    let pod = node.run_pod(&claim);
    let web = node.pod("web");
    pod.is_seen_as(Tcp, cluster.service("web", json!({}), &[&web]).cluster_ip(V4), &web, pod.address(V4));
    node.end_pod(pod, &claim);
}

fn routes_by_source(cluster: &Cluster, node: &NicNode, switch: &Host) {
    let rules = OWN.map(|source| json!({"priority": 100, "source": source, "table": 100}));
    let class = json!({"interface": {"addresses": OWN}, "routes": defaults(100), "rules": rules});
    let claim = cluster.claim(node, "by-source", class, json!({}));
    let pod = node.run_pod(&claim);
    let outside = cluster.host("outside", Subnet::Far);
    let _server = outside.serve(PORT);
    for family in Family::ALL {
        let client = SocketAddr::new(far(family).ip(), 0);
        let to = (ip(OWN[family as usize]), PORT).into();
        eventually_eq(|| switch.ask_from(Tcp, client, to), Outcome::from(&pod, client.ip()));
        pod.is_seen_as(Tcp, outside.at(family, PORT), &outside, node.address(family));
    }
    node.end_pod(pod, &claim);
}

fn has_neighbours_and_settings_of_its_own(cluster: &Cluster, node: &NicNode, switch: &Host) {
    let settings = || {
        node.sh("grep -r . /proc/sys/net/ipv4/conf/all /proc/sys/net/ipv4/conf/default /proc/sys/net/ipv4/conf/eth1")
    };
    let before = settings();
    let parameters = json!({
        "interface": {"name": "eth1", "addresses": ["172.19.0.3/24"], "hardwareAddr": "02:00:00:00:19:03"},
        "neighbors": [{"destination": SWITCH[0], "hardwareAddr": "02:00:00:00:19:01"}],
        "sysctls": {"ipv4.arp_ignore": "8"},
    });
    let claim = cluster.claim(node, "tuned", merge(json!({"mode": "macvlan"}), parameters), json!({}));
    let pod = node.run_pod(&claim);
    assert_eq!(settings(), before);

    // The switch answers no ARP, so only the neighbour entry gets packets there. The pod answers none either.
    switch.sysctl("net/ipv4/conf/switch/arp_ignore", 8);
    switch.sysctl("net/ipv4/conf/switch/drop_gratuitous_arp", 1);
    let sink = switch.sink(4000);
    let flood = Flood::start(&pod, &[switch.at(V4, 4000)]);
    sink.gets_some();
    drop(flood);
    let sink = pod.sink(4000);
    let _flood = Flood::start(switch, &[(ip("172.19.0.3"), 4000).into()]);
    sink.got_nothing();
    switch.ip("neighbour replace 172.19.0.3 lladdr 02:00:00:00:19:03 dev switch");
    sink.gets_some();
    node.end_pod(pod, &claim);
}

fn what_the_kernel_refuses_is_refused_at_preparation(cluster: &Cluster, node: &NicNode) {
    let before = node.links();
    let to_broadcast = json!([{"destination": "10.78.0.0/16", "gateway": "10.77.0.255"}]);
    for (name, parameters, words) in [
        (
            "gateway",
            json!({"interface": {"addresses": ["10.77.0.2/24"]}, "routes": to_broadcast}),
            "routes: cannot set the route to 10.78.0.0/16",
        ),
        ("unknown", json!({"sysctls": {"ipv4.ip_forward": "1"}}), "sysctls: ipv4.ip_forward"),
        ("value", json!({"sysctls": {"ipv6.mtu": "9"}}), "sysctls: ipv6.mtu"),
    ] {
        let claim = cluster.claim(node, name, json!({}), parameters);
        fails_with(node.prepare(&claim), words);
        node.unprepare(&claim).unwrap();
        node.is_as(&before);
    }
}
