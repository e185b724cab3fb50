//! NetworkPolicy objects: written by hand or at random, and read by an oracle.

mod dice;
mod oracle;

use serde_json::{Value, json};

pub use self::dice::{Dice, PORTS};
pub use self::oracle::World;

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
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
