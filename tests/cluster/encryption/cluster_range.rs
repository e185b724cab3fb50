//! Packets for a Node that the agent has not heard of. These run on any kernel, since routes alone stop them.

use std::net::SocketAddr;

use nodeweir_lab::*;

use super::wire::{Chatter, Path, Wire};
use super::{ON, config_map, kubeadm_config, let_agents_read_config_maps};
use crate::drop_in::chart;

const FLAGS: [&str; 2] = ["--pod-network", ON];
const RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:244::/48"];

fn to_unknown_node(client: &Host) -> [Path; 2] {
    let pods: [&str; 2] = ["10.244.77.2", "fd00:244:0:77::2"];
    Path::both(&client.name, client, |family| SocketAddr::new(pods[family as usize].parse().unwrap(), PORT))
}

#[track_caller]
fn has_ranges_from(node: &Node, source: &str) {
    let ranges = || {
        node.run("status --output json").map(|it| serde_json::from_str::<Value>(&it).unwrap()["clusterRanges"].take())
    };
    eventually_eq(ranges, Ok(json!(RANGES.map(|range| json!({"range": range, "source": source})))));
    eventually_eq(|| node.status()["features"]["cluster-range"]["state"].take(), "Ready");
    node.finds("cluster-range", "ok", &[RANGES[0], RANGES[1], source]);
}

#[test]
fn an_agent_that_knows_no_range_is_not_ready_and_drops_nothing_until_the_cluster_states_one() {
    let cluster = Cluster::start();
    let outside = cluster.host("outside", Subnet::Near);
    let [mut a, b] = ["a", "b"].map(|name| cluster.node(name, Proxy::Nodeweir));
    let [client, server] = [a.pod("client"), b.pod("server")];
    let working = Chatter::start(&Path::both("known", &client, |family| server.at(family, PORT)));
    let paths: Vec<Path> = [to_unknown_node(&client), to_unknown_node(&a)].concat();
    let wire = Wire::tap(&cluster, &outside);
    let chatter = Chatter::start(&paths);

    // Without the right to read, and then with ranges that would cut off the node or its Services.
    a.spawn_agent(&FLAGS);
    a.agent().logs("clusterCidrs");
    a.finds(
        "cluster-range",
        "fault",
        &["IPv4 pod range is unknown", "cannot read ConfigMap kube-system/kubeadm-config"],
    );
    let_agents_read_config_maps(&cluster);
    cluster.api.apply(&kubeadm_config("10.0.0.0/8,::/0"));
    a.finds("cluster-range", "fault", &["10.0.0.0/8 in ConfigMap kube-system/kubeadm-config"]);
    assert!(a.health("/readyz").is_some_and(|reply| reply.status == 503 && reply.body.contains("cluster-range")));
    working.is_answered();
    a.pod("late").reaches(Tcp, server.at(V4, PORT), &["server"]);
    wire.shows(&paths);
    drop(working);

    cluster.api.apply(&config_map("kube-proxy", "config.conf", &format!("clusterCIDR: {}", RANGES.join(","))));
    has_ranges_from(&a, "ConfigMap kube-system/kube-proxy");
    chatter.advance();
    wire.look();
    chatter.advance();
    wire.shows_nothing();
    // Without WireGuard the pod network is not ready either.
    let has_wireguard: bool = outside.try_sh("ip link add trial type wireguard").is_ok();
    eventually_eq(|| a.health("/readyz").unwrap().status == 200, has_wireguard);

    a.spawn_agent(&[&FLAGS[..], &[&format!("--cluster-cidr={}", RANGES.join(","))]].concat());
    has_ranges_from(&a, "--cluster-cidr");
}

#[test]
fn kubeadms_range_holds_through_a_restart_without_the_api_server_or_the_config_map() {
    let cluster = Cluster::start();
    let objects: Vec<Value> = chart(&json!({"podNetwork": {"encryption": "wireguard"}})).unwrap();
    objects.iter().for_each(|object| drop(cluster.api.apply(object)));
    cluster.api.apply(&kubeadm_config(&RANGES.join(",")));
    let outside = cluster.host("outside", Subnet::Near);
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let paths: Vec<Path> = [to_unknown_node(&client), to_unknown_node(&node)].concat();
    let wire = Wire::tap(&cluster, &outside);
    let chatter = Chatter::start(&paths);
    wire.shows(&paths);

    node.spawn_agent(&FLAGS);
    has_ranges_from(&node, "ConfigMap kube-system/kubeadm-config");
    chatter.advance();
    wire.look();
    cluster.api.delete(&Api::path(&kubeadm_config("")));
    node.agent = None;
    node.sh("nft 'table inet harm { chain output { type filter hook output priority 0; tcp dport 6443 reject; }; }'");
    node.spawn_agent(&FLAGS);
    node.agent().logs("cannot reach the API server");
    chatter.advance();
    node.sh("nft delete table inet harm");
    has_ranges_from(&node, "ConfigMap kube-system/kubeadm-config");

    // Nor can a Node lift the guard by taking an address in it.
    let other = cluster.idle_node("b", Subnet::Near);
    cluster.set_address(&other, "InternalIP", "10.244.99.1".parse().unwrap());
    eventually("the agent has seen it", || node.sh("nft list table ip nodeweir-masquerade").contains("10.244.99.1"));
    chatter.advance();
    wire.shows_nothing();

    node.agent = None;
    node.run("cleanup").unwrap();
    assert!(!node.folder("state-dir/cluster-ranges.json").exists());
    wire.shows(&to_unknown_node(&node));
}
