//! Nodes as the chart sets them up by default, in a cluster that uses NetworkPolicy.

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

const ISOLATED: &str = "isolated";

/// In it, isolated pods may talk only to each other.
pub fn cluster() -> Cluster {
    let cluster = Cluster::start();
    let peers = json!([{"podSelector": app(ISOLATED)}]);
    let spec = json!({"podSelector": app(ISOLATED), "ingress": [{"from": peers}], "egress": [{"to": peers}]});
    cluster.api.apply(&policy("default", ISOLATED, spec));
    let dns = json!({"metadata": {"namespace": "kube-system"}, "spec": {"ports": [{"name": "dns", "port": 53}]}});
    cluster.service("kube-dns", dns, &[]);
    cluster
}

/// It has an isolated pod, since a node without one lacks the policy's chains and programs.
pub fn node(cluster: &Cluster, name: &str, more_flags: &[&str]) -> Node {
    let defaults = default_flags();
    let mut flags: Vec<_> = defaults.iter().map(String::as_str).collect();
    flags.extend(more_flags);
    let mut node = idle_node(cluster, name);
    node.start_agent(&flags);
    isolated_pod(cluster, &node, &format!("{name}-bystander"));
    node
}

/// With the kernel's own `rp_filter`. The lab's strict one costs each packet a route lookup that nobody has asked for.
pub fn idle_node(cluster: &Cluster, name: &str) -> Node {
    let node = cluster.idle_node(name, Subnet::Near);
    for links in ["all", "default", "eth0"] {
        node.sysctl(&format!("net/ipv4/conf/{links}/rp_filter"), 0);
    }
    node
}

pub fn open_pod(cluster: &Cluster, node: &Node, name: &str) -> Pod {
    cluster.pod(node, &format!("default/{name}"), json!({}))
}

pub fn isolated_pod(cluster: &Cluster, node: &Node, name: &str) -> Pod {
    cluster.pod(node, &format!("default/{name}"), json!({"metadata": {"labels": {"app": ISOLATED}}}))
}

/// Those of the stock manifest, but for the node's name and folders, which are the lab's to choose.
fn default_flags() -> Vec<String> {
    let manifest = std::fs::read_to_string(project().join("deploy/nodeweir.yaml")).unwrap();
    let objects = serde_saphyr::from_multiple::<Value>(&manifest).unwrap();
    let daemon_set = objects.iter().find(|object| object["kind"] == "DaemonSet").unwrap();
    let arguments = daemon_set["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap();
    let flags = arguments.iter().filter_map(Value::as_str).filter(|argument| argument.starts_with("--"));
    flags.filter(|flag| !flag.starts_with("--hostname-override") && !flag.contains("-dir=")).map(Into::into).collect()
}
