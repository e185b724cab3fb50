//! No two machines have one address in silence.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::dhcp::dnsmasq;
use super::{fails_with, ip, pinned};

const SQUATTER: &str = "02:00:00:00:19:66";

/// A machine outside the cluster, which has the addresses that end in 10.
pub fn squatter(switch: &Host) -> Host {
    let host = Host::bare("squatter");
    switch.ip(&format!("link add port-s master switch up type veth peer name eth0 address {SQUATTER} netns squatter"));
    host.ip("link set eth0 up\naddress add 172.19.0.10/24 dev eth0\naddress add fd00:19::10/64 dev eth0 nodad");
    eventually("it has a carrier", || host.ip("link show eth0").contains("state UP"));
    host
}

/// A device of this class gets none of the [`squatter`]'s addresses.
pub fn avoids_the_squatter(cluster: &Cluster, node: &NicNode, name: &str, class: &Value) {
    let before = node.links();
    for (family, address) in [(4, "172.19.0.10/24"), (6, "fd00:19::10/64")] {
        let class = merge(class.clone(), pinned(&[address]));
        let claim = cluster.claim(node, &format!("{name}-{family}"), class, json!({}));
        fails_with(node.prepare(&claim), &format!("the machine {SQUATTER} has {} already", ip(address)));
        node.unprepare(&claim).unwrap();
        claim.delete();
    }
    cluster.has_no_leases();
    let ranges =
        json!([{"cidr": "172.19.0.0/24", "start": "172.19.0.10"}, {"cidr": "fd00:19::/64", "start": "fd00:19::10"}]);
    let claim = cluster.claim(node, name, merge(class.clone(), json!({"ranges": ranges})), json!({}));
    let pod = node.run_pod(&claim);
    assert_eq!(claim.addresses(), ["172.19.0.11/24", "fd00:19::11/64"]);
    node.end_pod(pod, &claim);
    claim.delete();
    cluster.has_no_leases();
    node.is_as(&before);
}

#[test]
fn an_address_that_another_machine_has_is_refused_skipped_or_declined() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let squatter = squatter(&switch);
    avoids_the_squatter(&cluster, &node, "moved", &json!({}));
    avoids_the_squatter(&cluster, &node, "child", &json!({"mode": "macvlan"}));

    let reservation = "--dhcp-host=02:00:00:00:19:02,172.19.0.10";
    let server = dnsmasq(&switch, "switch", "172.19.0.50,172.19.0.59", &[reservation]);
    let class = json!({"mode": "macvlan", "interface": {"dhcp": true, "hardwareAddr": "02:00:00:00:19:02"}});
    let leased = cluster.claim(&node, "leased", class, json!({}));
    let _pod = node.run_pod(&leased);
    assert!(server.logs("DHCPDECLINE").contains("172.19.0.10"));
    assert!(leased.addresses()[0].starts_with("172.19.0.5"));

    let narrow =
        json!({"mode": "macvlan", "ranges": [{"cidr": "172.19.0.0/24", "start": "172.19.0.10", "end": "172.19.0.10"}]});
    let patient = cluster.claim(&node, "patient", narrow, json!({}));
    fails_with(node.prepare(&patient), "no free address");
    squatter.ip("address flush dev eth0");
    node.prepare(&patient).unwrap();

    // The node does not hear the probes of its NIC's children.
    node.ip("address add 172.19.0.9/24 dev eth1");
    let class = |more| merge(merge(json!({"mode": "macvlan"}), more), pinned(&["172.19.0.9/24"]));
    let twin = cluster.claim(&node, "twin", class(json!({})), json!({}));
    fails_with(node.prepare(&twin), "has 172.19.0.9 already");
    node.unprepare(&twin).unwrap();
    twin.delete();
    node.prepare(&cluster.claim(&node, "anycast", class(json!({"probe": false})), json!({}))).unwrap();
}

#[test]
fn a_machine_that_answers_for_every_address_holds_none() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    switch.ip("route add local default dev lo");
    let claim = cluster.claim(&node, "in-cloud", json!({}), pinned(&["172.19.0.10/24"]));
    let _pod = node.run_pod(&claim);
    assert_eq!(claim.addresses(), ["172.19.0.10/24"]);
}

#[test]
fn a_late_carrier_brings_a_probe_and_an_announcement() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let squatter = squatter(&switch);
    let known = || switch.ip("neighbour show 172.19.0.10");
    switch.ip(&format!("neighbour replace 172.19.0.10 lladdr {SQUATTER} nud stale dev switch\nlink set port-a down"));
    let claim = cluster.claim(&node, "late", json!({}), pinned(&["172.19.0.10/24"]));
    let _pod = node.run_pod(&claim);
    claim.says("NoCarrier");

    switch.ip("link set port-a up");
    assert!(claim.says("AddressConflict").to_string().contains(SQUATTER));
    cluster.api.has_event(("Pod", "late"), "AddressConflict", SQUATTER);
    assert_eq!(node.metric("nodeweir_claim_ready"), 0.0);

    squatter.ip("address flush dev eth0");
    claim.says("Attached");
    switch.ip("link set port-a down");
    let mac = claim.says("NoCarrier")["networkData"]["hardwareAddress"].take();
    switch.ip(&format!("neighbour replace 172.19.0.10 lladdr {SQUATTER} nud stale dev switch\nlink set port-a up"));
    eventually("the address is announced", || known().contains(mac.as_str().unwrap()));
}

#[test]
fn a_lost_lease_that_another_claim_has_taken_is_reported() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    [&mut a, &mut b].into_iter().for_each(|node| node.start(&["--pod-network"]));
    let first = cluster.claim(&a, "first", json!({}), pinned(&["172.19.0.7/24"]));
    // With no pod yet, it answers no probe.
    a.prepare(&first).unwrap();
    a.agent = None;
    cluster.api.delete("/apis/networking.k8s.io/v1/ipaddresses/172.19.0.7");
    let second = cluster.claim(&b, "second", json!({}), pinned(&["172.19.0.7/24"]));
    b.prepare(&second).unwrap();

    a.spawn_agent(&["--pod-network", "--dra"]);
    let problem = "claim default/first uses 172.19.0.7, but claim default/second has its lease";
    cluster.api.has_event(("Pod", "first"), "AddressConflict", problem);
    eventually("status shows it", || a.status()["features"]["dra-leases"].to_string().contains(problem));
    eventually("the agent is ready", || a.health("/readyz").is_some_and(|reply| reply.status == 200));

    b.unprepare(&second).unwrap();
    second.delete();
    let holder = || cluster.api.send("GET", "/apis/networking.k8s.io/v1/ipaddresses/172.19.0.7", "", "");
    eventually_eq(|| holder().unwrap_or_default()["spec"]["parentRef"]["name"].take(), "first");
}
