//! LoadBalancer Services: the controller's addresses, and the nodes' answers for them.

mod allocation;
mod answers;
mod failover;
mod links;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_lab::load_balancer::{NEAR_RANGES, holders};
use nodeweir_lab::*;

const FLAGS: [&str; 2] = ["--load-balancer", "--network-policy"];

/// A cluster with a controller and the pool `near`.
fn start() -> (Cluster, Process) {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let controller = cluster.controller(&[]);
    cluster.pool("near", &NEAR_RANGES, json!({}));
    (cluster, controller)
}

/// Waits until exactly one of the nodes answers, and returns its place.
#[track_caller]
fn holder(nodes: &[Node], address: IpAddr) -> usize {
    within(Duration::from_secs(30), || match &Vec::from_iter(holders(nodes, address))[..] {
        [one] => Ok(nodes.iter().position(|node| node.name == *one).unwrap()),
        others => Err(format!("{others:?} answer for {address}")),
    })
}

/// Waits until only `node` answers for each, and `client` sends its packets there.
#[track_caller]
fn is_served_by(node: &Node, nodes: &[Node], client: &Host, frontends: &[SocketAddr]) {
    for to in frontends {
        eventually_eq(|| holders(nodes, to.ip()), BTreeSet::from([node.name.clone()]));
        eventually("the Service answers", || matches!(client.ask(Udp, *to), Outcome::Answered(_)));
        eventually_eq(|| client.neighbour(to.ip()), node.mac("eth0"));
    }
}

fn patch_node(cluster: &Cluster, node: &Node, patch: Value) {
    cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), patch);
}

/// Drains the others for a moment.
fn move_to(cluster: &Cluster, place: usize, nodes: &[Node], frontends: &[SocketAddr]) {
    let cordon = |is_cordoned: bool| {
        for node in nodes.iter().filter(|node| node.name != nodes[place].name) {
            patch_node(cluster, node, json!({"spec": {"unschedulable": is_cordoned}}));
        }
    };
    cordon(true);
    frontends.iter().for_each(|to| eventually_eq(|| holder(nodes, to.ip()), place));
    cordon(false);
}

/// Waits until the node's `status` has these fields for each address.
#[track_caller]
fn shows(node: &Node, frontends: &[SocketAddr], expected: Value) {
    for to in frontends {
        within(Duration::from_secs(30), || {
            let rows = node.status()["floatingAddresses"].take();
            let row = rows.as_array().unwrap().iter().find(|row| row["address"] == json!(to.ip()));
            if row.is_some_and(|row| merge(row.clone(), expected.clone()) == *row) { Ok(()) } else { Err(rows) }
        });
    }
}
