//! `doctor`'s probes of the other nodes.

use nodeweir_lab::*;

/// Waits until the check has this result, and its detail has each of the `words`. Returns its fix.
#[track_caller]
fn finds(node: &Node, result: &str, words: &[&str]) -> String {
    node.finds("reachability", result, words)["fix"].as_str().unwrap_or_default().into()
}

/// Has the router drop what it forwards and `rule` matches, while `test` runs.
fn while_router_drops(cluster: &Cluster, rule: &str, test: impl FnOnce()) {
    let chain = "chain forward { type filter hook forward priority 0;";
    cluster.router.sh(&format!("nft 'table inet harm {{ {chain} {rule} drop; }}; }}'"));
    test();
    cluster.router.sh("nft delete table inet harm");
}

#[test]
fn doctor_names_the_node_whose_tunnel_is_blocked_or_narrow() {
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    let near = cluster.node("near", Proxy::Nodeweir);
    let mut far = cluster.idle_node("far", Subnet::Far);
    [&mut a, &mut far].into_iter().for_each(|node| node.start(Proxy::Nodeweir, &[]));
    finds(&a, "ok", &["all 2 other Nodes", "1450 bytes"]);
    a.run("doctor").unwrap();

    while_router_drops(&cluster, "udp dport 4789", || {
        let report = a.run("doctor").unwrap_err();
        assert!(
            report.contains("Node far answers at 192.168.20.12, but not through the tunnel: UDP port 4789 is blocked")
        );
        assert!(report.ends_with("found a fault in: reachability") && !report.contains("Node near"), "{report}");
    });
    while_router_drops(&cluster, "meta length > 1400", || {
        let fix =
            finds(&a, "fault", &["large packets to Node far are lost: pods' MTU is 1450, and an MTU of 1350 works"]);
        assert!(fix.contains("--pod-mtu=1350 (the chart's podNetwork.mtu)"));
        // The advice holds for real pods.
        let client = near.pod("client");
        let server = far.pod("server");
        let answer = |size: usize| client.flow(Udp, server.at(V4, PORT)).ask_with(size - 28).label();
        assert_eq!([1350, 1360].map(answer), ["server", "dropped"]);
    });

    far.start(Proxy::Nodeweir, &["--vxlan-port=8472"]);
    finds(
        &a,
        "fault",
        &["pods cannot reach Node far, whose settings differ: --vxlan-port is 8472 there and 4789 here"],
    );
    far.start(Proxy::Nodeweir, &["--pod-mtu=1400"]);
    finds(&a, "warning", &["Node far answers, but its settings differ: --pod-mtu is 1400 there and 1450 here"]);

    // Pods' packets do not meet a firewall's input chain, so one that drops pings is no fault.
    far.start(Proxy::Nodeweir, &[]);
    far.sh(
        "nft 'table inet wall { chain input { type filter hook input priority 0; icmp type echo-request drop; }; }'",
    );
    finds(&a, "ok", &["except for 1 ranges that answer no ping"]);
}

#[test]
fn doctor_probes_direct_routes_with_and_without_pods() {
    let cluster = Cluster::start();
    let [a, mut b] = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    finds(&a, "ok", &["all 1 other Nodes", "1500 bytes"]);
    // The other node's allowance of ICMP errors runs out on the way.
    (0..4).for_each(|_| assert_eq!(a.finding("reachability")["result"], "ok"));

    let _pods = [a.pod("one"), b.pod("two")];
    cluster.router.ip("link set port11 mtu 1400");
    finds(&a, "fault", &["large packets to Node b are lost: pods' MTU is 1500, and an MTU of 1400 works"]);
    cluster.router.ip("link set port11 mtu 1500");

    // As a cloud's check of source addresses does.
    let check = "chain raw { type filter hook prerouting priority -400; iif eth0 ip saddr 10.244.0.0/16 drop; }";
    b.sh(&format!("nft 'table ip cloud {{ {check}; }}'"));
    assert!(finds(&a, "fault", &["Node b answers at", "pods' addresses are lost"]).contains("--underlay=vxlan"));
    b.sh("nft delete table ip cloud");

    b.start(Proxy::Nodeweir, &["--underlay=vxlan"]);
    finds(&a, "warning", &["--underlay is vxlan there and auto here"]);
    let mut a = a;
    a.start(Proxy::Nodeweir, &["--underlay=direct"]);
    finds(
        &a,
        "fault",
        &["pods cannot reach Node b, whose settings differ", "--underlay is vxlan there and direct here"],
    );
}

#[test]
fn in_a_large_cluster_doctor_takes_a_sample_and_excuses_nodes_that_are_down() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let add = |number: u8, ready: &str| {
        cluster.api.apply(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("ghost-{number}")},
            "spec": {"podCIDR": format!("10.245.{number}.0/24")},
            "status": {
                "addresses": [{"type": "InternalIP", "address": format!("192.168.20.{number}")}],
                "conditions": [{"type": "Ready", "status": ready}],
            },
        }))
    };
    (100..140).for_each(|number| _ = add(number, "Unknown"));
    finds(&node, "warning", &["is not Ready", "and 26 more", "a sample of 32 of 40 Nodes"]);
    add(140, "True");
    finds(&node, "fault", &["Node ghost-140 answers neither at 192.168.20.140 nor through the tunnel"]);
}
