//! The metrics that move when the network fails, and not only when the agent does.

use nodeweir_lab::*;

use crate::networks::{near_and_far, start};
use crate::pod_network::pods;

#[test]
fn probes_name_the_node_that_pods_cannot_reach() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    start(&mut nodes, &["--probe-period=200ms"]);
    let a = &nodes[0];
    let probed = |result: &str| a.metric(&format!("nodeweir_probed_nodes{{result=\"{result}\"}}"));
    let failures = |result: &str| a.metric(&format!("nodeweir_peer_probe_failures{{peer=\"b\",result=\"{result}\"}}"));
    let drop_at_router = |rule: &str| {
        let chain = "add chain inet harm forward { type filter hook forward priority 0; }";
        cluster
            .router
            .sh(&format!("nft 'flush ruleset; add table inet harm; {chain}; add rule inet harm forward {rule} drop'"));
    };
    eventually_eq(|| probed("reachable"), 1.0);
    drop_at_router("meta length > 1400");
    eventually("large packets are lost", || failures("too-narrow") > 0.0);
    drop_at_router("udp dport 4789");
    eventually("it fails again and again", || failures("unreachable") > 1.0 && probed("reachable") == 0.0);

    let ready = |status| json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    cluster.api.patch("/api/v1/nodes/b/status", ready("Unknown"));
    eventually("it is excused", || probed("not-ready") == 1.0 && a.metric("nodeweir_peer_probe_failures") == 0.0);
    cluster.router.sh("nft flush ruleset");
    eventually_eq(|| probed("reachable"), 1.0);
}

#[test]
fn a_firewall_that_drops_all_forwarded_traffic_shows() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    start(&mut nodes, &["--iptables-sync-period=1s"]);
    let [on_a, on_b] = &pods(&nodes);
    let a = &nodes[0];
    eventually("the firewall is watched", || {
        a.metrics().contains("nodeweir_firewall_blocks{traffic=\"pods' connections\"} 0")
    });
    a.sh("nft 'table inet wall { chain forward { type filter hook forward priority 0; policy drop; }; }'");
    on_a.becomes_blocked(Tcp, on_b.at(V4, PORT), (a, on_b.at(V4, PORT)));
    eventually_eq(|| a.metric("nodeweir_firewall_blocks{traffic=\"pods' connections\"}"), 1.0);
    a.sh("nft delete table inet wall");
    eventually_eq(|| a.metric("nodeweir_firewall_blocks"), 0.0);
}

#[test]
fn addresses_failed_starts_and_conntrack_are_counted() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    cluster.api.delete("/api/v1/nodes/a");
    node.ranges[0] = "10.244.1.0/29".parse().unwrap();
    cluster.api.apply(&node.object());
    node.start(Proxy::Nodeweir, &[]);
    let addresses =
        |node: &Node| ["", "_free"].map(|it| node.metric(&format!("nodeweir_pod_addresses{it}{{ip_family=\"IPv4\"}}")));
    assert_eq!(addresses(&node), [5.0, 5.0]);
    let mut pods = Vec::from_iter((0..5).map(|number| node.pod(&format!("pod-{number}"))));
    eventually_eq(|| addresses(&node), [5.0, 0.0]);

    let surplus = Host::bare("surplus");
    assert_eq!(node.metric("nodeweir_cni_add_failures_total"), 0.0);
    node.cni(&surplus).run("ADD").unwrap_err();
    assert_eq!(node.metric("nodeweir_cni_add_failures_total"), 1.0);
    node.agent = None;
    node.cni(&surplus).run("ADD").unwrap_err();
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!(node.metric("nodeweir_cni_add_failures_total"), 2.0);
    pods.pop().unwrap().remove();
    eventually_eq(|| addresses(&node), [5.0, 1.0]);

    let before = node.metric("nodeweir_conntrack_entries");
    (1..=100).for_each(|port| _ = pods[0].udp(V4).send_to(b"?", pods[1].at(V4, port)).unwrap());
    eventually("the entries are counted", || node.metric("nodeweir_conntrack_entries") >= before + 90.0);
    assert_eq!(
        node.metric("nodeweir_conntrack_limit").to_string(),
        node.sh("sysctl -n net.netfilter.nf_conntrack_max")
    );
}

#[test]
fn other_agents_expect_one_that_has_vanished_until_its_node_is_deleted() {
    let cluster = Cluster::start();
    let mut nodes = ["a", "b", "c", "d"].map(|name| cluster.node(name, Proxy::Nodeweir));
    let _never_had_one = cluster.idle_node("virtual", Subnet::Near);
    let missing = |nodes: &[Node]| {
        let named = |metric: &str| {
            let all = nodes.iter().map(Node::metrics).collect::<String>();
            let names = all
                .lines()
                .filter(|line| line.starts_with(metric))
                .map(|line| line.split('"').nth(1).unwrap().to_owned());
            std::collections::BTreeSet::from_iter(names)
        };
        Vec::from_iter(named("nodeweir_expected_agent").difference(&named("nodeweir_agent_info")).cloned())
    };
    eventually_eq(|| nodes.each_ref().map(|node| node.metric("nodeweir_expected_agent")), [2.0; 4]);
    assert_eq!(missing(&nodes), [""; 0]);
    nodes[0].agent = None;
    nodes[3].agent = None;
    eventually_eq(|| missing(&nodes), ["a", "d"]);
    cluster.api.delete("/api/v1/nodes/d");
    eventually_eq(|| missing(&nodes), ["a"]);
}

#[test]
fn a_namespace_has_its_series_of_drops_before_the_first() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    cluster.namespace("shop", json!({}));
    let _pod = cluster.pod(&node, "shop/web", json!({}));
    let series = r#"nodeweir_dropped_packets_total{namespace="shop",direction="ingress",reason="policy"} 0"#;
    assert!(node.metrics().contains(series));
}
