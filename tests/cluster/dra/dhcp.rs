//! DHCP against dnsmasq.

use std::fs::File;
use std::io::Seek;
use std::thread;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{fails_with, ip};

/// It tells its clients to renew every three seconds. `link` has an address in the range's subnet.
pub fn dnsmasq(host: &Host, link: &str, range: &str, more: &[&str]) -> Process {
    let flags = format!(
        "--no-daemon --conf-file --port=0 --no-ping --leasefile-ro --dhcp-authoritative --interface={link} \
         --dhcp-range={range},2m --dhcp-option=option:T1,3"
    );
    let server = host.spawn("dnsmasq", host.command("dnsmasq").args(flags.split_whitespace()).args(more));
    server.logs("dnsmasq-dhcp: DHCP, ");
    server
}

/// Waits for one more acknowledgement of the address.
pub fn renews(server: &Process, address: &str) {
    let count = || server.lines_with("DHCPACK").iter().filter(|it| it.contains(&format!(") {} ", ip(address)))).count();
    let before = count();
    eventually("the lease is renewed", || count() > before);
}

const PAST: &str = "2020-01-01T00:00:00Z";
const LEASE: &str = "$.attachments[0].dhcp.lease";

fn store(node: &NicNode) -> rusqlite::Connection {
    rusqlite::Connection::open(node.folder("state-dir/dra.db")).unwrap()
}

fn stored_lease(node: &NicNode) -> Value {
    let text: String = store(node).query_one("SELECT record -> ? FROM claims", [LEASE], |row| row.get(0)).unwrap();
    serde_json::from_str(&text).unwrap()
}

/// Restarts the agent as if after a long time, since dnsmasq gives no lease of less than two minutes.
fn change_lease(node: &mut NicNode, fields: Value) {
    node.agent = None;
    let lease = merge(stored_lease(node), fields).to_string();
    store(node).execute("UPDATE claims SET record = json_set(record, ?, json(?))", [LEASE, &lease]).unwrap();
    node.start(&["--pod-network"]);
}

pub fn dhcp() -> Value {
    json!({"interface": {"dhcp": true}})
}

#[test]
fn a_lease_is_obtained_renewed_replaced_and_released() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.ip("link add eth2 type veth peer name veth2\nlink set veth2 up");
    node.start(&["--pod-network"]);
    // The server also advertises itself as a router, which the node must not take for its own.
    node.sysctl("net/ipv6/conf/eth1/accept_ra", 2);
    let before = node.links();
    switch.ip("address add 203.0.113.9 dev lo");
    let far = (ip("203.0.113.9"), PORT).into();
    let _server = switch.serve(PORT);
    let routes = "--dhcp-option=option:classless-static-route,203.0.113.0/24,172.19.0.1,10.244.1.0/25,172.19.0.1";
    let server = dnsmasq(
        &switch,
        "switch",
        "172.19.0.50,172.19.0.59",
        &[routes, "--dhcp-option=option:mtu,1300", "--dhcp-range=fd00:19::,ra-only", "--enable-ra"],
    );

    // A claim on a network with no server holds up no other.
    let lonely = cluster.claim_of(&node, "lonely", &[("eth2", json!({}), dhcp())]);
    let whole = cluster.claim(&node, "whole", json!({}), dhcp());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| node.prepare(&lonely));
        node.prepare(&whole).unwrap();
        let address = whole.says("Prepared")["networkData"]["ips"][0].as_str().unwrap().to_owned();
        renews(&server, &address);
        let pod = node.run_pod(&whole);
        pod.is_seen_as(Tcp, far, &switch, ip(&address));
        assert!(pod.ip("link show net1").contains("mtu 1300"));
        renews(&server, &address);
        node.end_pod(pod, &whole);
        assert!(server.logs("DHCPRELEASE").contains(&ip(&address).to_string()));
        fails_with(waiting.join().unwrap(), "interface.dhcp: on eth2: no DHCP server has answered");
    });
    node.unprepare(&lonely).unwrap();
    assert_eq!(node.sh("cat /proc/sys/net/ipv6/conf/eth1/accept_ra"), "2");
    node.is_as(&before);

    let child = cluster.claim(&node, "child", json!({"mode": "macvlan"}), dhcp());
    let pod = node.run_pod(&child);
    let old = child.addresses().remove(0);
    let web = node.pod("web");
    // The server's route into the pods' range does not count.
    pod.is_seen_as(Tcp, web.at(V4, PORT), &web, pod.address(V4));
    let offers = server.lines_with("DHCPOFFER");
    node.start(&["--pod-network"]);
    renews(&server, &old);
    // Late in a lease any server may extend it, here one whose MAC we do not know.
    change_lease(&mut node, json!({"nextHop": "02:00:00:00:00:99", "renews": PAST, "rebinds": PAST}));
    eventually("the lease is extended", || stored_lease(&node)["rebinds"] != PAST);
    assert_eq!(server.lines_with("DHCPOFFER"), offers);
    assert!(node.run("status").unwrap().contains(&format!("{old} (DHCP until ")));

    drop(server);
    change_lease(&mut node, json!({"renews": PAST, "rebinds": PAST, "expires": PAST}));
    child.says("NoLease");
    eventually("the address is gone", || !pod.ip("address").contains(&old));
    assert!(!pod.ip("route").contains("203.0.113.0"));
    let server = dnsmasq(&switch, "switch", "172.19.0.60,172.19.0.69", &[]);
    let old = child.addresses().remove(0);

    // This server refuses that address, and names itself as the router.
    drop(server);
    let server = dnsmasq(&switch, "switch", "172.19.0.70,172.19.0.79", &[]);
    eventually("the address is new", || child.addresses()[0].starts_with("172.19.0.7"));
    let new = child.addresses().remove(0);
    pod.is_seen_as(Tcp, far, &switch, ip(&new));
    pod.is_seen_as(Tcp, cluster.service("web", json!({}), &[&web]).cluster_ip(V4), &web, pod.address(V4));

    let to = switch.at(V4, 4000);
    let sink = switch.sink(4000);
    Flood::of(vec![(pod.forge(ip(&old)), to, b"with the old address".to_vec())]);
    sink.got_nothing();
    let control = Flood::start(&pod, &[to]);
    sink.gets_some();
    drop(control);

    node.agent = None;
    node.run("cleanup").unwrap();
    assert!(server.logs("DHCPRELEASE").contains(&ip(&new).to_string()));
    node.is_as(&before);
}

#[test]
fn a_lease_ends_while_no_agent_runs_and_the_metadata_follows_the_next() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let server = dnsmasq(&switch, "switch", "172.19.0.50,172.19.0.59", &[]);
    let claim = cluster.claim(&node, "leased", json!({}), dhcp());
    let pod = node.run_pod(&claim);
    let old = claim.addresses().remove(0);
    let seconds_left =
        || -> u64 { pod.sh("ip -4 -json address show net1 | jq '.[0].addr_info[0].valid_life_time'").parse().unwrap() };
    assert!(seconds_left() <= 120);
    // A container has this very file, not its name.
    let mounted = File::open(node.folder(&format!("state-dir/metadata/{}_nic0.json", claim.uid))).unwrap();
    let metadata = || -> Value {
        (&mounted).rewind().unwrap();
        serde_json::Deserializer::from_reader(&mounted).into_iter().next().unwrap().unwrap_or_default()
    };
    let first = metadata();
    assert_eq!(first["requests"][0]["devices"][0]["networkData"]["ips"], json!([old]));

    drop(server);
    let soon = node.sh("date -u -d '20 seconds' +%FT%TZ");
    change_lease(&mut node, json!({"renews": soon, "rebinds": soon, "expires": soon}));
    node.agent = None;
    assert!(seconds_left() <= 20);
    eventually("the address is gone", || !pod.ip("address").contains(&old));

    let _dnsmasq = dnsmasq(&switch, "switch", "172.19.0.60,172.19.0.69", &[]);
    let _server = switch.serve(PORT);
    node.start(&["--pod-network"]);
    eventually("the address is new", || claim.addresses()[0].starts_with("172.19.0.6"));
    let new = claim.addresses().remove(0);
    pod.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(&new));
    eventually_eq(|| metadata()["requests"][0]["devices"][0]["networkData"]["ips"].take(), json!([new]));
    assert!(metadata()["metadata"]["generation"].as_u64() > first["metadata"]["generation"].as_u64());
}

#[test]
fn cleanup_leaves_alone_a_link_that_has_taken_a_nics_name() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let server = dnsmasq(&switch, "switch", "172.19.0.50,172.19.0.59", &[]);
    node.prepare(&cluster.claim(&node, "leased", json!({}), dhcp())).unwrap();
    node.agent = None;

    // As after a reboot.
    node.ip("link set eth1 down\nlink set eth1 name eth2");
    switch.ip("link add port-2 master switch up type veth peer name eth1 netns a");
    node.ip("link set eth1 up\naddress add 172.19.0.9/24 dev eth1");
    let before = node.links();
    node.run("cleanup").unwrap();
    assert_eq!((node.links(), server.lines_with("DHCPRELEASE")), (before, Vec::new()));
}
