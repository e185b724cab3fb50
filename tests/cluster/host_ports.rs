use std::net::SocketAddr;

use nodeweir_lab::*;

/// As containerd spells them.
fn mappings(port: u16, host_ip: &str) -> Value {
    let mapping = |it: Protocol| json!({"HostPort": port, "ContainerPort": PORT, "Protocol": it.name().to_lowercase(), "HostIP": host_ip});
    json!({"portMappings": PROTOCOLS.map(mapping)})
}

#[test]
fn a_mapping_works_from_everywhere_when_add_returns() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let outside = cluster.host("outside", Subnet::Far);
    let neighbour = node.pod("neighbour");
    let _server = outside.serve(81);
    for family in Family::ALL {
        neighbour.reaches(Tcp, outside.at(family, 81), &["outside"]);
    }
    let pod = node.pod_with("web", mappings(81, ""));
    for (family, protocol) in Family::ALL.into_iter().flat_map(|family| PROTOCOLS.map(|it| (family, it))) {
        let to = node.at(family, 81);
        assert_eq!(outside.ask(protocol, to), Outcome::from(&pod, outside.address(family)));
        assert_eq!(neighbour.ask(protocol, to), Outcome::from(&pod, neighbour.address(family)));
        assert_eq!(node.ask(protocol, to).label(), "web");
        assert_eq!(pod.ask(protocol, to), Outcome::from(&pod, node.gateway(family)));
        assert_eq!(node.ask(protocol, outside.at(family, 81)).label(), "outside");
        assert_eq!(neighbour.ask(protocol, outside.at(family, 81)).label(), "outside");
    }
    assert_eq!(node.ask(Tcp, "127.0.0.1:81".parse().unwrap()).label(), "web");

    // What serves 127.0.0.1 must not open the node's loopback to the pod.
    pod.sysctl("net/ipv4/conf/all/route_localnet", 1);
    pod.ip(&format!("address flush dev lo\nroute add 127.0.0.1 via {}", node.gateway(V4)));
    let _on_node = node.serve(PORT);
    let loopback = (V4.localhost(), PORT).into();
    pod.is_blocked(Tcp, loopback, (&node, loopback));

    pod.remove();
    assert_eq!(outside.ask(Tcp, node.at(V4, 81)), Outcome::Refused);
}

#[test]
fn a_host_ip_limits_the_mapping() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let outside = cluster.host("outside", Subnet::Near);
    node.ip("address add 192.168.10.200/24 dev eth0\naddress add fd00:10::200/64 dev eth0");
    let _pods = [("four", "192.168.10.200"), ("six", "fd00:10::200")].map(|it| node.pod_with(it.0, mappings(81, it.1)));
    let _private = node.pod_with("private", mappings(82, "127.0.0.1"));
    let label = |client: &Host, to: &str| client.ask(Tcp, to.parse::<SocketAddr>().unwrap()).label();
    outside.reaches(Tcp, "[fd00:10::200]:81".parse().unwrap(), &["six"]);
    assert_eq!(label(&outside, "192.168.10.200:81"), "four");
    assert_eq!(label(&node, "127.0.0.1:82"), "private");
    for to in [node.at(V4, 81), node.at(V6, 81), node.at(V4, 82)] {
        assert_eq!(outside.ask(Tcp, to), Outcome::Refused);
    }
}

#[test]
fn udp_senders_follow_a_replaced_pod() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let outside = cluster.host("outside", Subnet::Near);
    let flows = Family::ALL.map(|family| outside.flow(Udp, node.at(family, 81)));
    let labels = || flows.each_ref().map(|flow| flow.ask().label());
    eventually_eq(labels, ["refused"; 2]);
    let old = node.pod_with("old", mappings(81, ""));
    eventually_eq(labels, ["old"; 2]);
    old.remove();
    let _new = node.pod_with("new", mappings(81, ""));
    eventually_eq(labels, ["new"; 2]);
}

#[test]
fn mappings_come_from_the_database() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--lock-tables=false"]);
    let outside = cluster.host("outside", Subnet::Near);
    let _kept = node.pod_with("kept", mappings(81, ""));
    let gone = node.pod_with("gone", mappings(82, ""));
    node.sh("nft flush ruleset");
    for family in Family::ALL {
        outside.reaches(Tcp, node.at(family, 81), &["kept"]);
    }

    node.agent = None;
    let refused =
        node.cni(&Host::bare("refused")).with(json!({"runtimeConfig": mappings(83, "")})).run("ADD").unwrap_err();
    assert!(refused.code == 11 && refused.message.contains("nodeweir agent"), "{refused:?}");
    assert_eq!(node.ip("link show").matches("nwp").count(), 2);
    gone.remove();
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!([81, 82, 83].map(|port| outside.ask(Tcp, node.at(V4, port)).label()), ["kept", "refused", "refused"]);
}

#[test]
fn mappings_outlive_the_loss_of_the_database() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let outside = cluster.host("outside", Subnet::Near);
    let web = node.pod_with("web", mappings(81, ""));
    let _private = node.pod_with("private", mappings(82, "127.0.0.1"));
    let lose =
        |node: &Node| node.sh(&format!("flock {0} sh -c 'rm {0}/leases.db*'", node.folder("state-dir").display()));
    let targets = Family::ALL.map(|family| node.at(family, 81));
    let traffic = [Tcp, Udp].map(|protocol| Traffic::start(&outside, protocol, &targets));

    lose(&node);
    let _other = node.pod_with("other", mappings(83, ""));
    node.agent = None;
    lose(&node);
    node.start(Proxy::Nodeweir, &[]);
    traffic.into_iter().for_each(|traffic| drop(traffic.finish_unharmed()));

    // They are in the database again, so they also outlive the table. `status` waits for that write.
    node.status();
    node.agent = None;
    node.sh("nft flush ruleset");
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!(targets.map(|to| outside.ask(Sctp, to).label()), ["web"; 2]);
    assert_eq!([82, 83].map(|port| outside.ask(Tcp, node.at(V4, port)).label()), ["refused", "other"]);
    assert_eq!(node.ask(Tcp, "127.0.0.1:82".parse().unwrap()).label(), "private");
    web.remove();
    assert_eq!(outside.ask(Tcp, targets[0]), Outcome::Refused);
}
