//! MultiNetworkPolicy on claimed NICs.

mod gaps;
mod reports;

use std::net::SocketAddr;

use nodeweir_lab::nics::{self, Claim, NicNode};
use nodeweir_lab::policy::app;
use nodeweir_lab::*;

use super::dhcp::{dnsmasq, renews};
use super::ip;

pub const FLAGS: [&str; 2] = ["--pod-network", "--dra-policy"];
const SINK: u16 = 4000;

/// The claim's device has the addresses that end in `host`.
pub fn claim<'a>(cluster: &'a Cluster, node: &Node, (class, more): (&str, Value), name: &str, host: u8) -> Claim<'a> {
    let addresses = [format!("172.19.0.{host}/24"), format!("fd00:19::{host}/64")];
    let parameters = merge(json!({"interface": {"addresses": addresses}}), more);
    cluster.claim_on(class, node, name, &[("eth1", parameters, json!({}))])
}

fn shared(class: &str) -> (&str, Value) {
    (class, json!({"mode": "macvlan"}))
}

pub fn at(host: u8, family: Family, port: u16) -> SocketAddr {
    (ip(&if family == V4 { format!("172.19.0.{host}") } else { format!("fd00:19::{host}") }), port).into()
}

pub fn only_from(server: &str, client: &str) -> Value {
    json!({"podSelector": app(server), "ingress": [{"from": [{"podSelector": app(client)}]}]})
}

fn closed(pod: &str) -> Value {
    json!({"podSelector": app(pod), "policyTypes": ["Ingress", "Egress"]})
}

/// Waits until none of the flood arrives any more.
pub fn dries_up(flood: &Flood, sink: &Sink) {
    eventually("the policy is in force", || {
        sink.take();
        flood.advance();
        sink.take().is_empty()
    });
}

#[test]
fn peers_count_by_their_claims_on_the_class_and_a_change_cuts_open_connections() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    a.start(&FLAGS);
    b.start(&FLAGS);
    let _server = switch.serve(PORT);
    let web_claim = claim(&cluster, &a, ("red", json!({})), "web", 10);
    let web = cluster.run_shown_pod(&a, &web_claim);
    let claims = [("red", "client", 11), ("red", "stranger", 12), ("blue", "twin", 13)]
        .map(|(class, name, host)| claim(&cluster, &b, shared(class), name, host));
    let [client, stranger, twin] = claims.each_ref().map(|claim| cluster.run_shown_pod(&b, claim));
    let label = |pod: &str, app: &str| {
        cluster
            .api
            .patch(&format!("/api/v1/namespaces/default/pods/{pod}"), json!({"metadata": {"labels": {"app": app}}}))
    };
    label("twin", "client");
    let open = |from: &Host, to: SocketAddr| {
        eventually("the server answers", || matches!(from.ask(Tcp, to), Outcome::Answered(_)));
        from.flow(Tcp, to)
    };
    let allowed = Family::ALL.map(|family| open(&client, at(10, family, PORT)));
    let forbidden = Family::ALL.map(|family| open(&stranger, at(10, family, PORT)));
    let outgoing = Family::ALL.map(|family| open(&web, switch.at(family, PORT)));
    // On this connection the server speaks first after the policy has come, and must not pass for its client.
    let listener = web.enter(|| std::net::TcpListener::bind(at(10, V4, 5000))).unwrap();
    let mut listening = stranger.enter(|| std::net::TcpStream::connect(at(10, V4, 5000))).unwrap();
    let (mut speaking, _) = listener.accept().unwrap();
    assert_eq!(web.sh("nft list tables"), "", "a cluster without the kind has no tables");

    // The definition comes later than the agents.
    cluster.define_nic_policies();
    let policy = cluster.api.apply(&nics::policy("web", "other, default/red", only_from("web", "client")));
    for family in Family::ALL {
        for protocol in [Tcp, Udp] {
            let to = at(10, family, PORT);
            stranger.becomes_blocked(protocol, to, (&client, to));
            twin.is_blocked(protocol, to, (&client, to));
            switch.is_blocked(protocol, to, (&client, to));
        }
        stranger.reaches(Tcp, web.at(family, PORT), &["web"]);
    }
    std::io::Write::write_all(&mut speaking, b"secret").unwrap();
    assert_eq!(forbidden.each_ref().map(|flow| flow.ask().label()), ["dropped"; 2]);
    listening.set_nonblocking(true).unwrap();
    std::io::Read::read(&mut listening, &mut [0; 8]).unwrap_err();
    assert_eq!(allowed.each_ref().map(|flow| flow.ask().label()), ["web"; 2]);
    assert_eq!(outgoing.each_ref().map(|flow| flow.ask().label()), ["switch"; 2]);
    let entry = web.sh(&format!("conntrack --dump --family ipv4 --proto tcp --orig-src 172.19.0.11 --dport {PORT}"));
    assert!(entry.lines().any(|line| line.contains("ESTABLISHED") && line.contains("[ASSURED]")), "{entry}");
    assert!(web.sh("nft list ruleset").contains("nodeweir-nic-"), "the pod's own tools can read the table");

    // The NIC is no way to the pod's other address, nor are broadcasts exempt.
    let sink = web.sink(SINK);
    switch.ip(&format!("route add {} via 172.19.0.10", web.address(V4)));
    let broadcaster = switch.udp(V4);
    broadcaster.set_broadcast(true).unwrap();
    let streams = [(switch.udp(V4), web.at(V4, SINK)), (broadcaster, at(255, V4, SINK))];
    let flood = Flood::of(streams.map(|(socket, to)| (socket, to, to.to_string().into_bytes())).into());
    sink.got_nothing();

    label("client", "former");
    label("stranger", "client");
    client.becomes_blocked(Tcp, at(10, V6, PORT), (&stranger, at(10, V6, PORT)));
    assert_eq!(allowed.each_ref().map(|flow| flow.ask().label()), ["dropped"; 2]);

    let block = json!({"ipBlock": {"cidr": "172.19.0.0/24", "except": ["172.19.0.12/32"]}});
    let egress = json!([{"to": [block], "ports": [{"protocol": "TCP", "port": PORT - 1, "endPort": PORT}]}]);
    cluster.api.apply(&nics::policy("out", "red", json!({"podSelector": app("web"), "egress": egress})));
    web.becomes_blocked(Tcp, at(12, V4, PORT), (&switch, at(12, V4, PORT)));
    web.is_blocked(Udp, switch.at(V4, PORT), (&client, switch.at(V4, PORT)));
    assert_eq!(outgoing.each_ref().map(|flow| flow.ask().label()), ["switch", "dropped"]);
    // Neighbour discovery works in both directions.
    for host in [&web, &stranger] {
        host.ip("neighbour flush dev net1");
    }
    stranger.reaches(Tcp, at(10, V6, PORT), &["web"]);

    // A spec that cannot be read opens nothing, and blocks no other policy.
    cluster.api.apply(&nics::policy("bad", "red", json!({"podSelector": "all", "ingress": [{}]})));
    client.becomes_blocked(Tcp, switch.at(V4, PORT), (&twin, switch.at(V4, PORT)));
    b.agent().logs("podSelector");

    sink.got_nothing();
    cluster.api.delete(&Api::path(&policy));
    cluster.api.delete(&Api::path(&nics::policy_definition()));
    let mut arrived = std::collections::BTreeSet::new();
    eventually("both streams arrive", || {
        arrived.extend(sink.take());
        arrived.len() == 2
    });
    drop(flood);
    client.reaches(Tcp, at(10, V4, PORT), &["web"]);
}

#[test]
fn dhcp_works_under_any_policy_and_a_proxy_in_the_pod_changes_no_port() {
    let cluster = Cluster::start();
    cluster.define_nic_policies();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&FLAGS);
    let server = dnsmasq(&switch, "switch", "172.19.0.50,172.19.0.59", &[]);
    let ingress = json!([{"ports": [{"port": 80}]}]);
    cluster.api.apply(&nics::policy("web", "any", merge(closed("web"), json!({"ingress": ingress}))));
    let leased = cluster.claim(&node, "web", json!({"mode": "macvlan", "interface": {"dhcp": true}}), json!({}));
    let web = cluster.run_shown_pod(&node, &leased);
    let address = leased.addresses().remove(0);
    let expiry = || node.status()["claims"][0]["dhcpLeaseExpires"].take();
    let first = expiry();
    renews(&server, &address);
    eventually("the answer has arrived", || expiry() != first);

    web.sh(&format!(
        "nft 'add table ip mesh; add chain ip mesh in {{ type nat hook prerouting priority dstnat; }}
              add rule ip mesh in tcp dport 80 redirect to :{PORT}'"
    ));
    let [outer, inner] = [80, PORT].map(|port| SocketAddr::new(ip(&address), port));
    switch.reaches(Tcp, outer, &["web"]);
    switch.is_blocked(Tcp, inner, (&switch, outer));
    node.records(json!({"verdict": "dropped", "port": PORT}));
    assert!(node.flows("").iter().all(|record| record["port"] != 68), "the server's answers count as no drops");
}

#[test]
#[ignore = "needs a kernel with VLAN and ipvlan; `make test-matrix` runs it"]
fn ipvlans_and_vlans_are_judged_too() {
    let cluster = Cluster::start();
    cluster.define_nic_policies();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&FLAGS);
    cluster.api.apply(&nics::policy(
        "web",
        "red",
        json!({"podSelector": {}, "ingress": [{"ports": [{"port": PORT}]}]}),
    ));
    let kinds = [
        ("ipvlan", json!({"mode": "ipvlan"})),
        ("macvlan", json!({"vlan": 100})),
        ("vlan", json!({"vlan": 100, "mode": "move"})),
    ];
    for (host, (name, parameters)) in (10..).zip(kinds) {
        if name == "macvlan" {
            switch.ip("address flush dev switch
                link add v100 link switch up type vlan id 100
                address add 172.19.0.1/24 dev v100
                address add fd00:19::1/64 dev v100 nodad");
        }
        let claim = claim(&cluster, &node, ("red", parameters), name, host);
        let pod = cluster.run_shown_pod(&node, &claim);
        let _server = pod.serve(PORT + 1);
        for family in Family::ALL {
            switch.reaches(Tcp, at(host, family, PORT), &[name]);
            switch.is_blocked(Tcp, at(host, family, PORT + 1), (&switch, at(host, family, PORT)));
        }
        node.end_pod(pod, &claim);
    }
}
