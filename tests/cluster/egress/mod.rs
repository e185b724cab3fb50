//! Egress addresses, as a host outside the cluster sees them.

mod failover;
mod paths;
mod selection;

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_lab::egress::Partner;
use nodeweir_lab::*;

const FLAGS: [&str; 2] = ["--egress-addresses", "--network-policy"];

fn start() -> (Cluster, Partner) {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let partner = Partner::of(cluster.host("partner", Subnet::Far));
    (cluster, partner)
}

fn addresses_of(host: &Host) -> [IpAddr; 2] {
    Family::ALL.map(|family| host.address(family))
}

/// Its endpoint is no Node.
fn api_service(cluster: &Cluster) -> SocketAddr {
    let service = cluster.api.get("/api/v1/namespaces/default/services/kubernetes");
    SocketAddr::new(service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap(), 443)
}

/// Waits until the node's `status` has these fields for each address.
#[track_caller]
fn shows(node: &Node, addresses: &[IpAddr], expected: Value) {
    for address in addresses {
        within(Duration::from_secs(30), || {
            let rows = node.status()["egressAddresses"].take();
            let row = rows.as_array().unwrap().iter().find(|row| row["address"] == json!(address));
            if row.is_some_and(|row| merge(row.clone(), expected.clone()) == *row) { Ok(()) } else { Err(rows) }
        });
    }
}

/// Waits until the object's condition has this status, and these words in its message.
#[track_caller]
fn has_condition(cluster: &Cluster, name: &str, [kind, status, words]: [&str; 3]) {
    within(Duration::from_secs(30), || {
        let all = cluster.egress_status(name)["conditions"].take();
        let fits = |it: &Value| {
            it["type"] == kind && it["status"] == status && it["message"].as_str().unwrap().contains(words)
        };
        if all.as_array().is_some_and(|all| all.iter().any(fits)) { Ok(()) } else { Err(all) }
    });
}

/// Connections that have been used, and now only wait for the server.
fn idle_connections(pod: &Host, partner: &Partner) -> [Flow; 2] {
    let flows = Family::ALL.map(|family| pod.flow(Tcp, partner.at(family, PORT)));
    flows.iter().for_each(|flow| assert_eq!(flow.ask().label(), partner.name));
    flows
}

/// It sends nothing, since any segment would get a reset.
#[track_caller]
fn are_reset(flows: [Flow; 2]) {
    for flow in flows {
        eventually_eq(|| (&flow.0).read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    }
}

fn cordon(cluster: &Cluster, node: &Node, is_cordoned: bool) {
    cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), json!({"spec": {"unschedulable": is_cordoned}}));
}
