//! NetworkPolicies and ClusterNetworkPolicies: written by hand or at random, and read by an oracle.

mod dice;
mod oracle;

use serde_json::{Value, json};

pub use self::dice::{Dice, PORTS};
pub use self::oracle::World;
use crate::{Cluster, eventually, merge};

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// `more` is merged into the spec, whose subject is at first the pods of the namespace `default`.
pub fn cluster_policy(name: &str, tier: &str, priority: u32, more: Value) -> Value {
    let subject = more.get("subject").cloned().unwrap_or_else(|| namespace("default"));
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": name},
        "spec": merge(more, json!({"tier": tier, "priority": priority, "subject": subject})),
    })
}

pub fn audited(policy: Value) -> Value {
    merge(policy, json!({"metadata": {"annotations": {"nodeweir.io/mode": "audit"}}}))
}

/// A subject or a peer of a cluster policy.
pub fn namespace(name: &str) -> Value {
    json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": name}}})
}

/// A subject or a peer of a cluster policy: the pods with this `app` label, in any namespace.
pub fn pods(name: &str) -> Value {
    json!({"pods": {"podSelector": app(name)}})
}

pub fn everywhere() -> Value {
    json!({"networks": ["0.0.0.0/0", "::/0"]})
}

/// A CRD in the group of cluster policies. It checks nothing, so that tests can also write what no schema has yet.
pub fn definition(kind: &str, version: &str) -> Value {
    // Unless the spec is atomic, an apply can turn an empty object in it into null.
    let spec =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "x-kubernetes-map-type": "atomic"});
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"type": "object", "properties": {"spec": spec}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.policy.networking.k8s.io"), "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": "policy.networking.k8s.io", "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}

impl Cluster {
    pub fn with_cluster_policies() -> Self {
        let cluster = Self::start();
        cluster.define("ClusterNetworkPolicy", "v1alpha2");
        cluster
    }

    /// Installs a [`definition`], and waits until the API server serves it.
    pub fn define(&self, kind: &str, version: &str) {
        let plural = self.api.apply(&definition(kind, version))["spec"]["names"]["plural"].take();
        let path = format!("/apis/policy.networking.k8s.io/{version}/{}", plural.as_str().unwrap());
        eventually("the kind is served", || self.api.send("GET", &path, "", "").is_ok());
    }
}

pub fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

pub fn deny_all(namespace: &str) -> Value {
    policy(namespace, "deny", json!({"policyTypes": ["Ingress", "Egress"]}))
}

/// Peers of one address each, from the `first` on. No two touch, and no pod or node is in any.
pub fn blocks(first: u32, count: u32) -> Vec<Value> {
    let address = |number| std::net::Ipv4Addr::from_bits(0xac10_0000 + 2 * number);
    (first..first + count).map(|number| json!({"ipBlock": {"cidr": format!("{}/32", address(number))}})).collect()
}
