//! The pod network on the networks that nodes really have.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use crate::pod_network::{all_connect, is_tunnelled, pods};

const ON_LINK: &str = "nodeweir.io/on-link";
const NODE_NETWORKS: [&str; 4] = ["192.168.10.0/24", "192.168.20.0/24", "fd00:10::/64", "fd00:20::/64"];

pub fn near_and_far(cluster: &Cluster) -> [Node; 2] {
    [("a", Subnet::Near), ("b", Subnet::Far)].map(|(name, subnet)| cluster.idle_node(name, subnet))
}

pub fn start(nodes: &mut [Node], flags: &[&str]) {
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, flags));
}

pub fn route_pods_to(cluster: &Cluster, node: &Node) {
    for range in &node.ranges {
        cluster.router.ip(&format!("route add {range} via {}", node.address(Family::of(range.addr()))));
    }
}

#[test]
fn nodes_that_see_their_link_differently_agree_on_a_path() {
    let cluster = Cluster::start();
    let mut nodes = ["a", "b", "c"].map(|name| cluster.idle_node(name, Subnet::Near));
    // As on many clouds, b has only its gateway on-link.
    nodes[1].ip("route add 192.168.10.1 dev eth0\nroute delete 192.168.10.0/24
                 route add fd00:10::1 dev eth0\nroute delete fd00:10::/64");
    start(&mut nodes, &[]);
    // Pods that start before the tunnel would get too large an MTU for it.
    eventually("each node has heard from b", || nodes.iter().all(|node| node.cni(node).configuration["mtu"] == 1450));
    let pods @ [on_a, on_b, on_c] = &pods(&nodes);
    let [a, b, _] = &mut nodes;
    all_connect(&pods.each_ref());
    for family in Family::ALL {
        assert_eq!([on_b, on_c].map(|pod| is_tunnelled(a, pod.address(family))), [true, false]);
    }
    eventually_eq(|| a.finding("node-paths")["result"].take(), "ok");

    // A malformed annotation counts as none, and the Node's own agent writes it again.
    let annotate = |name: &str, text: Value| {
        cluster.api.patch(&format!("/api/v1/nodes/{name}"), json!({"metadata": {"annotations": {ON_LINK: text}}}))
    };
    let idle = cluster.idle_node("idle", Subnet::Near);
    ["a", "idle"].into_iter().for_each(|name| drop(annotate(name, json!("10.0.0.0/8,,\u{0}/99"))));
    let published = || cluster.api.get("/api/v1/nodes/a")["metadata"]["annotations"][ON_LINK].take();
    eventually_eq(published, "192.168.10.0/24,fd00:10::/64");
    let route = || a.ip(&format!("route show {}", idle.ranges[0]));
    eventually("the idle node has a direct route", || route().contains(&format!("via {} ", idle.address(V4))));
    let detail = || a.finding("node-paths")["detail"].to_string();
    eventually("doctor names it", || detail().contains("1 in all, such as idle"));

    b.ip("route add 192.168.10.0/24 dev eth0\nroute add fd00:10::/64 dev eth0");
    eventually("both ends go direct", || [&a, &b].iter().all(|node| !node.ip("link show").contains("nodeweir-vx")));
    all_connect(&[on_a, on_b]);

    // An agent that may not publish its prefixes halts a rolling update, and says what it lacks.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodeweir";
    let mut rules = cluster.api.get(role)["rules"].take();
    rules.as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "nodes/status");
    a.agent = None;
    cluster.api.patch(role, json!({"rules": rules}));
    annotate("a", Value::Null);
    a.spawn_agent(&["--pod-network"]);
    a.agent().logs("may not patch nodes/status");
    eventually_eq(|| a.health("/readyz").map(|reply| reply.body), Some("waiting for node-status".to_owned()));
    a.finds("node-paths", "fault", &["nodes/status"]);
    assert_eq!(a.status()["features"]["pod-network"]["state"], "Ready");
    a.pod("late").reaches(Tcp, on_b.at(V4, PORT), &["on-b"]);
}

#[test]
fn ipv4_routes_may_have_an_ipv6_gateway() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    for (node, subnet) in nodes.iter().zip([Subnet::Near, Subnet::Far]) {
        route_pods_to(&cluster, node);
        node.ip(&format!("route replace 0.0.0.0/0 via inet6 {} dev eth0", subnet.address(V6, 1)));
    }
    // As BGP without IPv4 addresses makes them.
    nodes[0].ip("route add 192.168.20.0/24 via inet6 fd00:10::1 dev eth0");
    start(&mut nodes, &[]);
    let pods = pods(&nodes);
    all_connect(&pods.each_ref());

    start(&mut nodes, &["--underlay=direct"]);
    all_connect(&pods.each_ref());
    assert!(!is_tunnelled(&nodes[0], pods[1].address(V4)));
    assert_eq!(nodes[1].status()["routes"][0]["gateway"], "fd00:20::1");
    nodes[1].agent = None;
    nodes[1].run("cleanup").unwrap();
    assert_eq!(nodes[1].ip("route show proto 119"), "");
}

#[test]
fn pods_reach_an_excluded_node_behind_the_tunnel_despite_strict_reverse_path_filtering() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    let rules = |node: &Node| node.sh("ip -4 rule; ip -6 rule");
    let at_first = rules(&nodes[0]);
    // The last release's rule, which also takes the packets that have no mark.
    nodes[1].ip(&format!("rule add from {} table 28279 priority 28279", nodes[1].ranges[0]));
    start(&mut nodes, &[&format!("--masquerade-exclude={}", NODE_NETWORKS.join(","))]);
    let [on_a, on_b] = &pods(&nodes);
    let [a, b] = &mut nodes;
    let _server = b.serve(PORT);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[on_b]);
    let local = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local"}});
    let local = cluster.service("local", local, &[on_b]);
    let on_host = cluster.service("on-host", json!({}), &[]);
    on_host.set_slice("main", &[json!({"addresses": b.addresses})]);
    for harm in
        ["true", "ip -4 rule delete priority 28279", "ip -6 rule delete priority 28279", "ip link delete nodeweir-vx4"]
    {
        a.sh(harm);
        for family in Family::ALL {
            on_a.is_seen_as(Tcp, b.at(family, PORT), b, on_a.address(family));
            on_a.is_seen_as(Tcp, on_host.cluster_ip(family), b, on_a.address(family));
            on_a.reaches(Tcp, web.node_port(b, family), &["on-b"]);
            a.is_seen_as(Tcp, b.at(family, PORT), b, a.address(family));
            a.is_seen_as(Tcp, local.node_port(b, family), on_b, a.address(family));
            a.reaches(Tcp, web.node_port(b, family), &["on-b"]);
        }
    }
    all_connect(&[on_a, on_b]);

    a.start(Proxy::Nodeweir, &[]);
    on_a.is_seen_as(Tcp, b.at(V4, PORT), b, a.address(V4));
    for node in [&mut *a, &mut *b] {
        node.agent = None;
        node.run("cleanup").unwrap();
    }
    assert_eq!([rules(a), rules(b)], [&*at_first; 2]);
}

#[test]
fn nodes_may_have_only_an_address_that_nat_gives_them() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    let public = [1, 2].map(|host| IpAddr::from([192, 168, 30, host]));
    nodes.iter().zip(public).for_each(|(node, public)| cluster.put_behind_nat(node, public));
    start(&mut nodes, &["--nodeport-addresses=primary"]);
    let pods = pods(&nodes);
    // A hostPort must not capture the tunnel on the private address either.
    let mapping = json!({"portMappings": [{"hostPort": 4789, "containerPort": 4000, "protocol": "udp"}]});
    let tenant = nodes[0].pod_with("tenant", mapping);
    let sink = tenant.sink(4000);
    all_connect(&pods.each_ref());
    nodes[1].reaches(Tcp, pods[0].at(V4, PORT), &["on-a"]);
    sink.got_nothing();

    let finding = nodes[0].finding("node-address");
    assert!(finding["result"] == "fault" && finding["fix"].as_str().unwrap().contains("--nodeport-addresses"));
    nodes[0].start(Proxy::Nodeweir, &["--nodeport-addresses=192.168.10.0/24"]);
    assert_eq!(nodes[0].finding("node-address")["result"], "ok");
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&pods[1]]);
    let node_port = SocketAddr::new(public[0], web.node_port(&nodes[0], V4).port());
    cluster.host("outside", Subnet::Far).reaches(Tcp, node_port, &["on-b"]);

    nodes[0].ip("route delete default");
    eventually_eq(|| nodes[0].finding("node-address")["result"].take(), "warning");
}

#[test]
fn an_ip_block_means_the_same_on_every_underlay() {
    let cluster = Cluster::start();
    let a = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let webhook = cluster.pod(&a, "default/webhook", json!({}));
    let allow = |blocks: Vec<Value>| {
        let peers: Vec<_> = blocks.into_iter().map(|block| json!({"ipBlock": block})).collect();
        let spec = json!({"podSelector": app("webhook"), "ingress": [{"from": peers}], "egress": [{"to": peers}]});
        cluster.api.apply(&policy("default", "webhook", spec));
    };
    allow(NODE_NETWORKS.map(|cidr| json!({"cidr": cidr})).into());
    // These join after the policy is in force.
    let mut others = [("tunnelled", Subnet::Far), ("direct", Subnet::Near)].map(|it| cluster.idle_node(it.0, it.1));
    start(&mut others, &[]);
    let remote_pods = pods(&others);
    let _servers = others.each_ref().map(|node| node.serve(PORT));
    let outside = cluster.host("outside", Subnet::Near);
    let service = cluster.service("webhook", json!({"spec": {"type": "NodePort"}}), &[&webhook]);
    let check = |admits_nodes: bool| {
        for ((node, pod), family) in
            others.iter().zip(&remote_pods).flat_map(|it| Family::ALL.map(|family| (it, family)))
        {
            let to = webhook.at(family, PORT);
            let gateway = SocketAddr::new(node.gateway(family), PORT);
            if admits_nodes {
                node.reaches(Tcp, to, &["webhook"]);
                outside.reaches(Tcp, service.node_port(node, family), &["webhook"]);
                webhook.reaches(Tcp, node.at(family, PORT), &[&node.name]);
                pod.becomes_blocked(Tcp, to, (node, to));
            } else {
                pod.reaches(Tcp, to, &["webhook"]);
                node.becomes_blocked(Tcp, to, (pod, to));
            }
            // Neither a block nor a way round an `except` opens the gateway to the pod.
            webhook.becomes_blocked(Tcp, gateway, (pod, gateway));
            let report = a.run(&format!("explain {to} --from {} --output json", gateway.ip())).unwrap();
            let report: Value = serde_json::from_str(&report).unwrap();
            assert_eq!(report["frontends"][0]["paths"][0]["endpoints"][0]["policy"][0]["allowed"], admits_nodes);
        }
    };
    check(true);
    allow(Vec::from(Family::ALL.map(|family| {
        let except: Vec<_> = NODE_NETWORKS.iter().filter(|it| it.contains(':') == (family == V6)).collect();
        json!({"cidr": family.everything(), "except": except})
    })));
    check(false);
}

#[test]
fn a_socket_keeps_one_public_port_if_the_operator_asks() {
    let cluster = Cluster::start();
    let [mut node, other_node] = near_and_far(&cluster);
    let hosts = ["one", "two"].map(|name| cluster.host(name, Subnet::Far));
    node.start(Proxy::Nodeweir, &[]);
    let pod = node.pod("client");
    let public = node.host.clone();
    // A random port is the socket's own once in 64,000 times, so several sockets try.
    let keeps_ports = |peers: &[&Host], family| {
        (0..3).all(|_| {
            let socket = pod.udp(family);
            peers.iter().all(|peer| {
                let server = peer.udp(family);
                server.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
                socket.send_to(b"who am I?", peer.at(family, server.local_addr().unwrap().port())).unwrap();
                let seen = server.recv_from(&mut [0; 16]).unwrap().1;
                assert_eq!(seen.ip(), public.address(family));
                seen.port() == socket.local_addr().unwrap().port()
            })
        })
    };
    assert_eq!(Family::ALL.map(|family| keeps_ports(&hosts.each_ref(), family)), [false; 2]);
    node.start(Proxy::Nodeweir, &["--masquerade-ports=keep"]);
    assert_eq!(Family::ALL.map(|family| keeps_ports(&hosts.each_ref(), family)), [true; 2]);
    assert_eq!(Family::ALL.map(|family| keeps_ports(&[&other_node], family)), [false; 2]);
}

#[test]
fn no_packet_leaves_with_a_pods_address_when_its_connection_is_forgotten() {
    let cluster = Cluster::start();
    let [plain, spared] = ["plain", "spared"].map(|name| cluster.host(name, Subnet::Far));
    let _servers = [plain.serve(PORT), spared.serve(PORT)];
    let excluded = format!("--masquerade-exclude={}/32,{}/128", spared.address(V4), spared.address(V6));
    let node = cluster.node_with("a", Proxy::Nodeweir, &[&excluded]);
    route_pods_to(&cluster, &node);
    let pod = node.pod("client");
    for host in [&plain, &spared] {
        host.sh(&format!(
            "nft 'add table inet tally; add chain inet tally ends
             add rule inet tally ends tcp flags & (fin | rst) != 0 counter
             add chain inet tally arrivals {{ type filter hook prerouting priority raw; }}
             add rule inet tally arrivals ip saddr {} jump ends
             add rule inet tally arrivals ip6 saddr {} jump ends'",
            pod.address(V4),
            pod.address(V6)
        ));
    }
    // Another program's traffic, of which the node sees only one direction.
    let neighbour = cluster.host("neighbour", Subnet::Near);
    for place in ["ipv4/conf/all", "ipv4/conf/eth0", "ipv6/conf/eth0"] {
        neighbour.sysctl(&format!("net/{place}/accept_redirects"), 0);
    }

    for (liberal, family) in [0, 1].into_iter().flat_map(|liberal| Family::ALL.map(|family| (liberal, family))) {
        node.sysctl("net/netfilter/nf_conntrack_tcp_be_liberal", liberal);
        let dropped = || node.metric(&format!("nodeweir_masquerade_invalid_packets_total{{ip_family=\"{family}\"}}"));
        // Closing a socket sends a FIN, or without lingering a reset.
        for linger in [None, Some(Duration::ZERO)] {
            let dropped_before = dropped();
            let passed_before = spared.counted("ends");
            for host in [&plain, &spared] {
                let flow = pod.flow(Tcp, host.at(family, PORT));
                flow.0.set_linger(linger).unwrap();
                node.sh(&format!("conntrack -D -p tcp -s {} -d {}", pod.address(family), host.address(family)));
            }
            eventually("the excluded host gets its packet", || spared.counted("ends") > passed_before);
            assert_eq!(plain.counted("ends"), 0, "{family}, be_liberal {liberal}, linger {linger:?}");
            eventually("the drop is counted", || dropped() > dropped_before);
        }
        neighbour.ip(&format!("route replace {} via {}", plain.address(family), node.address(family)));
        neighbour.is_seen_as(Tcp, plain.at(family, PORT), &plain, neighbour.address(family));
    }
}
