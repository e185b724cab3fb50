//! A Node that is wrong harms no other.

use nodeweir_lab::*;

use crate::networks::{near_and_far, start};
use crate::pod_network::{all_connect, pods};

#[test]
fn a_node_that_shows_a_pods_address_cuts_off_no_other() {
    let cluster = Cluster::start();
    let virtual_node = |name: &str, spec: Value, addresses: &[Value]| {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec});
        cluster.api.apply(&merge(node, json!({"status": {"addresses": addresses}})));
    };
    // Both are older than the real Nodes.
    let with_range = json!({"podCIDR": "10.244.99.0/24"});
    virtual_node("bare", json!({}), &[]);
    virtual_node("with-range", with_range.clone(), &[]);
    let mut nodes = near_and_far(&cluster);
    start(&mut nodes, &[]);
    let [on_a, on_b] = &pods(&nodes);
    let addresses: Vec<_> = on_b.addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
    virtual_node("bare", json!({}), &addresses);
    virtual_node("with-range", with_range, &addresses);

    // As after a reboot, node a has no route to keep.
    nodes[0].agent = None;
    nodes[0].ip("link delete nodeweir-vx4");
    start(&mut nodes, &[]);
    all_connect(&[on_a, on_b]);
    nodes[0].finds("reachability", "warning", &["pod range 10.244.99.0/24 of Node with-range has no route"]);
    let explanation = nodes[0].run(&format!("explain {} --from default/on-a", on_b.at(V4, PORT))).unwrap();
    assert!(explanation.contains("Node b decides the rest"), "{explanation}");

    // The pod does not get a Node's right to send into the tunnel.
    let forged = || nodes[1].metric("nodeweir_forged_packets_total{ip_family=\"IPv4\",kind=\"tunnel\"}");
    on_b.udp(V4).send_to(b"\x08\0\0\0\0nw\0", nodes[0].at(V4, 4789)).unwrap();
    eventually_eq(forged, 1.0);
}

#[test]
fn doctor_names_a_pod_range_that_would_cut_off_the_nodes() {
    let cluster = Cluster::start();
    let mut nodes = near_and_far(&cluster);
    start(&mut nodes, &[]);
    let pods = pods(&nodes);
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "wrong"}, "spec": {"podCIDR": "192.168.20.0/25"},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.168.10.99"}]},
    }));
    for node in &nodes {
        node.finds("reachability", "fault", &["192.168.20.0/25 of Node wrong has no route", "192.168.20.11"]);
    }
    all_connect(&pods.each_ref());
}

#[test]
fn a_range_that_no_agent_serves_gives_way_to_a_node_that_joins_in_it() {
    let cluster = Cluster::start();
    let a = cluster.node("a", Proxy::Nodeweir);
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "stale"}, "spec": {"podCIDR": "192.168.20.8/29"},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.168.10.99"}]},
    }));
    eventually("it has a route", || !a.ip("route show 192.168.20.8/29").is_empty());
    let mut b = cluster.idle_node("b", Subnet::Far);
    b.start(Proxy::Nodeweir, &[]);
    let [client, server] = [a.pod("client"), b.pod("server")];
    client.reaches(Tcp, server.at(V4, PORT), &["server"]);
}

#[test]
fn a_huge_annotation_is_logged_in_short() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", "--allow-network-policy-audit"]);
    let _pod = cluster.pod(&node, "default/web", json!({}));
    let huge = |key: &str| json!({"metadata": {"annotations": {key: "x".repeat(200_000)}}});
    let odd = cluster.idle_node("odd", Subnet::Near);
    cluster.api.patch(&Api::path(&odd.object()), huge("nodeweir.io/on-link"));
    cluster.service("web", huge("nodeweir.io/scheduler"), &[]);
    cluster.api.apply(&merge(policy::policy("default", "web", json!({"podSelector": {}})), huge("nodeweir.io/mode")));
    for word in ["nodeweir.io/on-link", "nodeweir.io/mode", "scheduler"] {
        node.agent().logs(word);
    }
    for text in [node.agent().log(), node.run("status").unwrap()] {
        assert!(text.lines().all(|line| line.len() < 2000), "{} bytes", text.len());
    }
}
