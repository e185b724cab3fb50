//! BGP against a real router, with traffic through the routes that it installs. `make test-matrix` runs these with FRR.

mod announcements;
mod ecmp;
mod faults;
mod floods;
mod restarts;
mod sessions;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_lab::bgp::ROUTED_RANGES;
use nodeweir_lab::*;

const FLAGS: [&str; 1] = ["--load-balancer"];

/// A cluster with a controller, the pool `routed`, and a client beyond the lab's router.
fn start() -> (Cluster, Process, Host) {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let controller = cluster.controller(&[]);
    cluster.pool("routed", &ROUTED_RANGES, json!({"announce": ["BGP"]}));
    let client = cluster.host("client", Subnet::Far);
    (cluster, controller, client)
}

fn ips(frontends: [SocketAddr; 2]) -> [IpAddr; 2] {
    frontends.map(|frontend| frontend.ip())
}

fn cordon(cluster: &Cluster, node: &Node, is_cordoned: bool) {
    cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), json!({"spec": {"unschedulable": is_cordoned}}));
}

/// Waits until the node's `status` has these fields for the BGPPeer.
#[track_caller]
fn shows(node: &Node, peer: &str, expected: Value) {
    within(Duration::from_secs(40), || {
        let rows = node.status()["bgpSessions"].take();
        let row = rows.as_array().unwrap().iter().find(|row| row["peer"] == peer);
        if row.is_some_and(|row| merge(row.clone(), expected.clone()) == *row) { Ok(()) } else { Err(rows) }
    });
}

#[track_caller]
fn explains(node: &Node, service: &str, sentence: &str) {
    within(Duration::from_secs(30), || match node.run(&format!("explain default/{service}")) {
        Ok(text) if text.contains(sentence) => Ok(()),
        other => Err(other),
    });
}
