//! WireGuard between nodes, judged by what is on the wire.

mod admission;
mod faults;
mod switching;
mod unavailable;
mod underlays;
mod wire;

use nodeweir_lab::*;

const ON: &str = "--encryption=wireguard";
const KEY: &str = "nodeweir.io/wireguard-key";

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
