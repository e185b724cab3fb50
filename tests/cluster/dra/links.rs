//! Children of the uplink, VLANs, ipvlans and bonds.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::conflicts::{avoids_the_squatter, squatter};
use super::dhcp::{dnsmasq, renews};
use super::{fails_with, ip, open_macvlan, pinned};

const FLAGS: [&str; 2] = ["--pod-network", "--dra-uplink"];

/// The attributes `movable` and `uplink` of an offered device.
fn offer(cluster: &Cluster, name: &str) -> Value {
    let slices = cluster.api.get("/apis/resource.k8s.io/v1/resourceslices");
    let devices = slices["items"][0]["spec"]["devices"].as_array().into_iter().flatten();
    let flags = |it: &Value| json!([it["attributes"]["movable"]["bool"], it["attributes"]["uplink"]["bool"]]);
    devices.filter(|it| it["name"] == name).map(flags).next().unwrap_or_default()
}

#[test]
fn the_uplink_has_children_if_the_administrator_says_so_and_never_moves() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    let neighbour = cluster.host("neighbour", Subnet::Near);
    let child = |name, parameters| cluster.claim_of(&node, name, &[("eth0", open_macvlan(), parameters)]);
    let unlimited = |name, asked| cluster.claim_of(&node, name, &[("eth0", json!({"mode": "macvlan"}), asked)]);
    let claim = child("child", pinned(&["192.168.10.200/24", "fd00:10::200/64"]));
    let mac = node.sh("ip -json link show eth0 | jq -r '.[0].address'");
    let refused = [
        (
            cluster.claim_of(&node, "whole", &[("eth0", json!({}), json!({}))]),
            "eth0 cannot move, since it carries the node's uplink",
        ),
        (unlimited("address", pinned(&["192.168.10.201/24"])), "needs the class's limits.addresses"),
        (unlimited("mac", json!({"interface": {"hardwareAddr": "02:00:00:00:00:77"}})), "limits.hardwareAddr"),
        (child("neighbour", pinned(&[&format!("{}/24", neighbour.address(V4))])), "already"),
        (child("own", pinned(&[&format!("{}/24", node.address(V4))])), "is the node's"),
        (child("gateway", pinned(&["192.168.10.1/24"])), "or a gateway's"),
        (child("twin", json!({"interface": {"hardwareAddr": mac}})), "is that of eth0"),
        (child("jumbo", json!({"interface": {"mtu": 9000}})), "that eth0 allows"),
    ];
    node.start(&["--pod-network"]);
    eventually_eq(|| [offer(&cluster, "eth0"), offer(&cluster, "eth1")], [json!(null), json!([true, false])]);
    fails_with(node.prepare(&claim), "device eth0 is no longer on this node");

    node.start(&FLAGS);
    eventually_eq(|| offer(&cluster, "eth0"), json!([false, true]));
    let before = node.links();
    let _server = neighbour.serve(PORT);
    let traffic = Traffic::start(&node, Tcp, &[neighbour.at(V4, PORT)]);
    for (claim, words) in &refused {
        fails_with(node.prepare(claim), words);
        node.unprepare(claim).unwrap();
    }
    let pod = node.run_pod(&claim);
    for (family, address) in Family::ALL.into_iter().zip(claim.addresses()) {
        pod.is_seen_as(Tcp, neighbour.at(family, PORT), &neighbour, ip(&address));
    }
    assert_eq!(node.links(), before);
    node.end_pod(pod, &claim);
    traffic.finish_unharmed();
    node.is_as(&before);
}

#[test]
#[ignore = "needs a kernel with VLAN, ipvlan and bonding; `make test-matrix` runs it"]
fn vlans_ipvlans_and_bonds_carry_packets() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&FLAGS);
    let _servers = (switch.serve(PORT), cluster.router.serve(PORT));
    let _squatter = squatter(&switch);
    avoids_the_squatter(&cluster, &node, "probing", &json!({"mode": "ipvlan"}));
    pods_share_a_vlan_until_the_last_is_gone(&cluster, &node, &switch);
    ipvlan_children_have_leases_of_their_own(&cluster, &node, &switch);
    the_uplink_has_vlans(&cluster, &node);
    a_bond_has_children_only(&cluster, &node, &switch);
}

fn add_vlan(host: &Host, parent: &str, id: u8) -> std::net::SocketAddr {
    host.ip(&format!("link add v{id} link {parent} up type vlan id {id}\naddress add 172.19.{id}.1/24 dev v{id}"));
    (ip(&format!("172.19.{id}.1")), PORT).into()
}

fn pods_share_a_vlan_until_the_last_is_gone(cluster: &Cluster, node: &NicNode, switch: &Host) {
    let before = node.links();
    let [on_100, on_101] = [100, 101].map(|id| add_vlan(switch, "switch", id));
    let shared = || json!({"vlan": 100, "ranges": ["172.19.100.0/24"]});
    let [one, two] = ["one", "two"].map(|name| cluster.claim(node, name, shared(), json!({})));
    let [first, second] = [&one, &two].map(|claim| node.run_pod(claim));
    first.is_seen_as(Tcp, on_100, switch, ip("172.19.100.2"));
    first.is_seen_as(Udp, (ip("172.19.100.3"), PORT).into(), &second, ip("172.19.100.2"));

    // The node itself is not on the VLAN, even for who knows its MAC.
    let mac = node.sh("ip -json link show eth1 | jq -r '.[0].address'");
    let own = node.address(V4);
    node.sysctl("net/ipv4/conf/all/rp_filter", 0);
    switch.ip(&format!("route add {own} dev v100\nneighbour add {own} lladdr {mac} dev v100"));
    let sink = node.sink(4000);
    Flood::start(switch, &[node.at(V4, 4000)]);
    sink.got_nothing();
    let control = Flood::start(&cluster.router, &[node.at(V4, 4000)]);
    sink.gets_some();
    drop(control);

    let server = dnsmasq(switch, "v101", "172.19.101.50,172.19.101.59", &[]);
    let exclusive = || json!({"vlan": 101, "mode": "move", "interface": {"dhcp": true}});
    let [alone, rival] = ["alone", "rival"].map(|name| cluster.claim(node, name, exclusive(), json!({})));
    let third = node.run_pod(&alone);
    assert!(third.sh("ip -details link show net1").contains("vlan protocol 802.1Q id 101"));
    third.is_seen_as(Tcp, on_101, switch, ip(&alone.addresses()[0]));
    fails_with(node.prepare(&rival), "VLAN 101 of device eth1 is held by claim alone");
    node.end_pod(third, &alone);
    server.logs("DHCPRELEASE");

    node.end_pod(first, &one);
    second.is_seen_as(Tcp, on_100, switch, ip("172.19.100.3"));
    node.end_pod(second, &two);
    node.is_as(&before);

    // The administrator's own link for the VLAN serves, and stays.
    node.ip("link set eth1 up\nlink add mine link eth1 up type vlan id 100");
    let before = node.links();
    let pod = node.run_pod(&one);
    pod.is_seen_as(Tcp, on_100, switch, ip("172.19.100.2"));
    node.end_pod(pod, &one);
    node.is_as(&before);
    node.ip("link delete mine");
}

fn ipvlan_children_have_leases_of_their_own(cluster: &Cluster, node: &NicNode, switch: &Host) {
    let before = node.links();
    let server = dnsmasq(switch, "switch", "172.19.0.50,172.19.0.59", &[]);
    let class = || json!({"mode": "ipvlan", "interface": {"dhcp": true}, "ranges": ["fd00:19::/64"]});
    let claims = ["left", "right"].map(|name| cluster.claim(node, name, class(), json!({})));
    let pods = claims.each_ref().map(|claim| node.run_pod(claim));
    let addresses = claims.each_ref().map(nics::Claim::addresses);
    assert_ne!(addresses[0][1], addresses[1][1]);
    for (pod, addresses) in pods.iter().zip(&addresses) {
        pod.is_seen_as(Tcp, switch.at(V6, PORT), switch, ip(&addresses[0]));
        pod.is_seen_as(Tcp, switch.at(V4, PORT), switch, ip(&addresses[1]));
    }
    let expiry = || node.status()["claims"][0]["dhcpLeaseExpires"].take();
    let first = expiry();
    renews(&server, &addresses[0][1]);
    eventually("the answer has arrived", || expiry() != first);
    let other = cluster.claim(node, "other", json!({"mode": "macvlan"}), json!({}));
    fails_with(node.prepare(&other), "device eth1 is held by claim");
    pods.into_iter().zip(&claims).for_each(|(pod, claim)| node.end_pod(pod, claim));
    node.is_as(&before);
}

fn the_uplink_has_vlans(cluster: &Cluster, node: &NicNode) {
    let before = node.links();
    let router = add_vlan(&cluster.router, "br10", 102);
    let class = json!({"vlan": 102, "mode": "ipvlan", "ranges": ["172.19.102.0/24"]});
    let claim = cluster.claim_of(node, "tagged", &[("eth0", class, json!({}))]);
    let pod = node.run_pod(&claim);
    pod.is_seen_as(Tcp, router, &cluster.router, ip("172.19.102.2"));
    assert!(!cluster.api.get("/apis/resource.k8s.io/v1/resourceslices").to_string().contains("nwv"));
    node.end_pod(pod, &claim);
    node.is_as(&before);
}

fn a_bond_has_children_only(cluster: &Cluster, node: &NicNode, switch: &Host) {
    node.ip("link add team up type bond mode active-backup\nlink set eth1 down\nlink set eth1 master team");
    eventually_eq(|| offer(cluster, "team"), json!([false, false]));
    let claim = |name, class| cluster.claim_of(node, name, &[("team", class, pinned(&["172.19.0.9/24"]))]);
    fails_with(node.prepare(&claim("moved", json!({}))), "the kernel will not move the bond link team");
    node.run_pod(&claim("bonded", open_macvlan())).is_seen_as(Tcp, switch.at(V4, PORT), switch, ip("172.19.0.9"));
}
