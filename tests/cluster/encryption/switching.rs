//! A running cluster turns encryption on and off, one node at a time.

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use super::wire::{Chatter, Connections, Path, Wire};
use super::{KEY, ON, annotations, kubeadm_cluster, peer, says_encrypted, sees};

const POLICY: &str = "--network-policy";

/// Every way from node `a` to `pod`, or to its `node`.
fn paths(cluster: &Cluster, [a, node]: [&Node; 2], [client, pod]: [&Pod; 2], outside: &Host) -> Vec<Path> {
    let node_port = || json!({"spec": {"type": "NodePort"}});
    let of_pod = cluster.service(&pod.name, node_port(), &[pod]);
    let of_host = cluster.service(&node.name, node_port(), &[]);
    of_host.set_slice("main", &[json!({"addresses": node.addresses, "nodeName": node.name})]);
    for (service, server) in [(&of_pod, &pod.host), (&of_host, &node.host)] {
        Family::ALL.into_iter().for_each(|it| client.reaches(Tcp, service.node_port(a, it), &[&server.name]));
    }
    let paths = [
        Path::both("pod to pod", client, |family| pod.at(family, PORT)),
        Path::both("pod to Service", client, |family| of_pod.cluster_ip(family)),
        Path::both("pod to node", client, |family| node.at(family, PORT)),
        Path::both("pod to a host's Service", client, |family| of_host.cluster_ip(family)),
        Path::both("pod to another's NodePort", client, |family| of_pod.node_port(node, family)),
        Path::both("node to pod", a, |family| pod.at(family, PORT)),
        Path::both("node to Service", a, |family| of_pod.cluster_ip(family)),
        Path::both("second hop", outside, |family| of_pod.node_port(a, family)),
        Path::both("second hop to a host", outside, |family| of_host.node_port(a, family)),
    ];
    paths.concat()
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn every_path_is_encrypted_and_every_connection_outlives_the_switch() {
    let cluster = kubeadm_cluster();
    let outside = cluster.host("outside", Subnet::Near);
    // In the clear, a reaches b directly, and c through VXLAN.
    let places = [("secret-a", Subnet::Near), ("secret-b", Subnet::Near), ("secret-c", Subnet::Far)];
    let [mut a, mut b, mut c] = places.map(|(name, subnet)| cluster.idle_node(name, subnet));
    [&mut a, &mut b, &mut c].into_iter().for_each(|node| node.start(Proxy::Nodeweir, &[POLICY]));
    let [client, near, far] = [(&a, "client"), (&b, "near"), (&c, "far")]
        .map(|(node, name)| cluster.pod(node, &format!("default/secret-{name}"), json!({})));
    let _servers = [b.serve(PORT), c.serve(PORT)];
    let to_b = paths(&cluster, [&a, &b], [&client, &near], &outside);
    let to_c = paths(&cluster, [&a, &c], [&client, &far], &outside);
    let all = [&to_b[..], &to_c].concat();
    let wire = Wire::tap(&cluster, &outside);
    let older = Connections::open(&all);
    let chatter = Chatter::start(&all);
    chatter.is_answered();
    wire.shows(&all);
    eventually("the fast path has flows to forget", || a.metric("nodeweir_fast_path_hits_total") > 0.0);

    a.start(Proxy::Nodeweir, &[POLICY, ON]);
    assert_eq!(peer(&a, &b)["reason"], "its agent runs without encryption");
    a.finds("fast-path", "ok", &["TCP is not cached until all Nodes encrypt"]);
    eventually_eq(|| a.metric("nodeweir_fast_path_connections"), 0.0);
    a.finds(
        "encryption",
        "warning",
        &["in the clear for Node secret-b (its agent runs without encryption), Node secret-c"],
    );
    b.finds("encryption", "warning", &["Node secret-a encrypts"]);
    older.all_answer(0);

    b.start(Proxy::Nodeweir, &[POLICY, ON]);
    [(&a, &b), (&b, &a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    sees(&a, &c, "clear");
    assert_eq!(a.metric("nodeweir_encryption_peers{state=\"clear\"}"), 1.0);
    older.all_answer(0);
    wire.look();
    wire.shows(&to_c);

    // Nodes need not agree on the port.
    c.start(Proxy::Nodeweir, &[POLICY, ON, "--wireguard-port=51000"]);
    [(&a, &c), (&c, &a), (&b, &c), (&c, &b)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    older.all_answer(0);
    chatter.is_answered();
    wire.look();

    let newer = Connections::open(&all);
    // The pods are older than the link, and their MTU is too large for it.
    [&older, &newer].into_iter().for_each(|connections| connections.all_answer(20_000));
    chatter.advance();
    chatter.is_answered();
    works_with_the_rest(&cluster, [&a, &c], [&client, &near, &far]);
    wire.shows_nothing();
    assert!(!a.ip("link show").contains("nodeweir-vx"));
    hosts_reach_node_ports(&cluster, [&a, &b], [&near, &far]);

    for node in [&mut a, &mut b, &mut c] {
        node.start(Proxy::Nodeweir, &[POLICY]);
        eventually("the link is gone", || !node.ip("link show").contains("nodeweir-wg"));
        [&older, &newer].into_iter().for_each(|connections| connections.all_answer(0));
    }
    wire.look();
    wire.shows(&all);
    chatter.is_answered();
    for node in [&a, &b, &c] {
        assert_eq!((annotations(&cluster, node).get(KEY), node.status()["encryption"].take()), (None, json!([])));
        assert!(!node.folder("state-dir/wireguard.key").exists());
        assert_eq!(node.sh("ip -4 route show proto 110; ip -6 route show proto 110; ip rule show priority 119"), "");
    }
}

fn works_with_the_rest(cluster: &Cluster, [a, c]: [&Node; 2], [client, near, far]: [&Pod; 3]) {
    let fresh = cluster.pod(a, "default/secret-fresh", json!({}));
    assert!(fresh.ip("link show eth0").contains("mtu 1440 "));
    let spec = json!({"podSelector": app(&fresh.name), "ingress": [{"from": [{"podSelector": app(&far.name)}]}]});
    cluster.api.apply(&policy("default", "fresh", spec));
    for family in Family::ALL {
        let to = fresh.at(family, PORT);
        PROTOCOLS.into_iter().for_each(|protocol| far.is_seen_as(protocol, to, &fresh, far.address(family)));
        near.becomes_blocked(Tcp, to, (far, to));
        // A refusal quotes the question, and so must be encrypted too.
        let refused = client.flow(Udp, c.at(family, PORT + 1));
        refused.0.send(b"secret-refused\n").unwrap();
        eventually_eq(|| refused.ask(), Outcome::Refused);
    }

    let row = peer(a, c);
    assert_eq!([&row["publicKey"], &row["endpoint"]], [&annotations(cluster, c)[KEY], &json!(c.at(V4, 51000))]);
    assert!(row["lastHandshake"].is_string() && row["sentBytes"].as_u64() > Some(20_000), "{row}");
    for name in ["last_handshake_seconds", "received_bytes_total", "sent_bytes_total"] {
        assert!(a.metric(&format!("nodeweir_wireguard_{name}{{peer=\"secret-c\"}}")) > 0.0, "{name}");
    }
    let explanation = a.run(&format!("explain {} --from default/{}", far.at(V4, PORT), client.name)).unwrap();
    assert!(says_encrypted(&explanation), "{explanation}");
    a.finds("encryption", "ok", &["all 2 other Nodes"]);
    a.finds("reachability", "warning", &["--wireguard-port is 51000 there and 51820 here"]);
}

/// Their first hop is in the clear, so the answer must not take the way of pods' packets to a node.
fn hosts_reach_node_ports(cluster: &Cluster, [a, b]: [&Node; 2], pods: [&Pod; 2]) {
    for pod in pods {
        let spec = json!({"spec": {"type": "NodePort"}});
        let service = cluster.service(&format!("from-host-{}", pod.name), spec, &[pod]);
        Family::ALL.into_iter().for_each(|family| a.reaches(Tcp, service.node_port(b, family), &[&pod.name]));
    }
}
