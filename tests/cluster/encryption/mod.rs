//! WireGuard between nodes, judged by what is on the wire.

mod cluster_range;
mod faults;
mod guest;
mod load_balancer;
mod switching;
mod unavailable;
mod underlays;
mod wire;

use nodeweir_lab::*;

const ON: &str = "--encryption=wireguard";
const KEY: &str = "nodeweir.io/wireguard-key";

/// A cluster that states its pod ranges as kubeadm does, and lets the agents read them.
fn kubeadm_cluster() -> Cluster {
    let cluster = Cluster::start();
    let_agents_read_config_maps(&cluster);
    cluster.api.apply(&kubeadm_config("10.244.0.0/16,fd00:244::/48"));
    cluster
}

/// In place of the chart's role, since a guest has no helm.
fn let_agents_read_config_maps(cluster: &Cluster) {
    let rbac = |kind: &str, more: Value| {
        let metadata: Value = json!({"namespace": "kube-system", "name": "nodeweir"});
        cluster.api.apply(&merge(
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata}),
            more,
        ));
    };
    rbac("Role", json!({"rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}]}));
    rbac(
        "RoleBinding",
        json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "nodeweir"},
            "subjects": [{"kind": "ServiceAccount", "name": "nodeweir", "namespace": "kube-system"}],
        }),
    );
}

fn kubeadm_config(pod_subnet: &str) -> Value {
    let text =
        format!("kind: ClusterConfiguration\nnetworking:\n  podSubnet: {pod_subnet}\n  serviceSubnet: 10.96.0.0/14\n");
    config_map("kubeadm-config", "ClusterConfiguration", &text)
}

fn config_map(name: &str, key: &str, text: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "kube-system", "name": name}, "data": {key: text}})
}

fn annotations(cluster: &Cluster, node: &Node) -> Value {
    cluster.api.get(&Api::path(&node.object()))["metadata"]["annotations"].take()
}

/// The row of `status` for another Node.
fn peer(node: &Node, other: &Node) -> Value {
    let status = node.status();
    status["encryption"].as_array().unwrap().iter().find(|it| it["node"] == other.name).cloned().unwrap_or_default()
}

#[track_caller]
fn sees(node: &Node, other: &Node, state: &str) {
    eventually_eq(|| peer(node, other)["state"].take(), state);
}

/// Whether the text of `explain` has the connection encrypted.
fn says_encrypted(explanation: &str) -> bool {
    explanation.lines().any(|line| line.contains("on the wire") && line.ends_with("encrypted"))
}
