//! What differs between versions of Kubernetes. `make test-matrix` runs these against each version.

use std::process::Command;

use nodeweir_lab::policy::{deny_all, policy};
use nodeweir_lab::*;

/// The features of `deploy/nodeweir.yaml`.
const STOCK: [&str; 4] = ["--pod-network", "--network-policy", "--node-local-dns=169.254.20.10", "--dra"];

/// One test, since each costs the start of every version's API server.
#[test]
fn the_stock_features_work() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.ip("link add spare type veth peer name wire");
    node.start_agent(&STOCK);
    what_the_cluster_lacks_is_no_fault(&cluster, &node);
    services_are_proxied_unless_headless_and_policies_hold(&cluster, &node);
    events_are_found_by_their_objects_uid(&cluster);
}

fn what_the_cluster_lacks_is_no_fault(cluster: &Cluster, node: &Node) {
    let serves = |path| cluster.api.send("GET", path, "", "").is_ok();
    let slices = "/apis/resource.k8s.io/v1/resourceslices";
    for (source, path) in [("resourceslices", slices), ("servicecidrs", "/apis/networking.k8s.io/v1/servicecidrs")] {
        let expected = if serves(path) { "Current" } else { "Absent" };
        eventually_eq(|| node.status()["sources"][source]["state"].take(), expected);
    }
    let status = node.status();
    assert_eq!(status["features"]["dra"]["state"], if serves(slices) { "Ready" } else { "Waiting" });
    assert_eq!(status["stale"], Value::Null);
    eventually("devices are offered", || !serves(slices) || cluster.api.get(slices)["items"] != json!([]));
    let diagnosis = node.run("doctor").unwrap_or_else(|text| text);
    assert!(diagnosis.lines().any(|line| line.starts_with("ok") && line.contains("can be listed")), "{diagnosis}");
}

fn services_are_proxied_unless_headless_and_policies_hold(cluster: &Cluster, node: &Node) {
    let [client, pod] = ["default/client", "default/web"].map(|name| cluster.pod(node, name, json!({})));
    let label = |value: Value| json!({"metadata": {"labels": {"service.kubernetes.io/headless": value}}});
    cluster.service("no-address", json!({"spec": {"clusterIP": "None"}}), &[&pod]);
    let [labelled, plain] =
        [("labelled", label(json!(""))), ("plain", json!({}))].map(|(name, more)| cluster.service(name, more, &[&pod]));
    client.reaches(Tcp, plain.cluster_ip(V6), &["web"]);
    let is_blocked = || client.becomes_blocked(Tcp, labelled.cluster_ip(V4), (&client, plain.cluster_ip(V4)));
    is_blocked();
    labelled.patch(label(Value::Null));
    client.reaches(Tcp, labelled.cluster_ip(V4), &["web"]);
    labelled.patch(label(json!("")));
    is_blocked();
    assert_eq!(node.agent().lines_with("malformed"), [""; 0]);

    cluster.api.apply(&deny_all("default"));
    client.becomes_blocked(Tcp, pod.at(V4, PORT), (node, pod.at(V4, PORT)));
}

fn events_are_found_by_their_objects_uid(cluster: &Cluster) {
    let describes = |object: &str, reason: &str| {
        let mut kubectl = Command::new(cache("kind/bin/kubectl"));
        kubectl.env_clear().args(["--cache-dir=/run/lab/kubectl", "describe", object, "--kubeconfig"]);
        kubectl.arg(Api::kubeconfig("admin", Api::URL));
        eventually(&format!("{object} shows {reason}"), || run(&mut kubectl).contains(reason));
    };
    for name in ["first", "second"] {
        cluster.service(name, json!({"spec": {"externalIPs": ["198.51.100.1"]}}), &[]);
    }
    describes("service/second", "AddressConflict");
    describes("node/a", "Starting nodeweir");
    let rules: Vec<_> = (1..=2001).map(|port| json!({"ports": [{"port": port}]})).collect();
    let huge = cluster.api.put(&policy("default", "huge", json!({"podSelector": {}, "ingress": rules})));
    // kubectl describes a NetworkPolicy without its Events, but other tools also find them by the UID.
    let uid = huge["metadata"]["uid"].as_str().unwrap();
    let events = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={uid}");
    eventually_eq(|| cluster.api.get(&events)["items"][0]["reason"].clone(), "RulesRefused");
}
