//! A scenario for each group of tests in the conformance suite of ClusterNetworkPolicy, on both families.

use ipnet::IpNet;
use nodeweir_lab::policy::{cluster_policy, everywhere, namespace, pods, policy};
use nodeweir_lab::*;

use super::{answer_from_own_address, node, passing};

const TIERS: [&str; 2] = ["Admin", "Baseline"];
const OTHER_PORT: u16 = PORT + 1;

/// The subject is in the namespace `default`. Each peer has a namespace of its own, and the last is on the other node.
struct Houses {
    subject: Pod,
    peers: [Pod; 4],
    nodes: [Node; 2],
    _servers: Vec<Server>,
    cluster: Cluster,
}

impl Houses {
    fn new() -> Self {
        let cluster = Cluster::with_cluster_policies();
        let nodes = ["a", "b"].map(|name| node(&cluster, name));
        let named = [("web", "TCP", PORT), ("dns", "UDP", OTHER_PORT)];
        let named =
            named.map(|(name, protocol, port)| json!({"name": name, "protocol": protocol, "containerPort": port}));
        let more = json!({"spec": {"containers": [{"name": "main", "image": "none", "ports": named}]}});
        let subject = cluster.pod(&nodes[0], "default/subject", more.clone());
        let peers = ["accepted", "denied", "passed", "bystander"].map(|name| {
            cluster.namespace(name, json!({}));
            cluster.pod(&nodes[usize::from(name != "accepted")], &format!("{name}/{name}"), more.clone())
        });
        let _servers = peers.iter().chain([&subject]).map(|pod| pod.serve(OTHER_PORT)).collect();
        Self { subject, peers, nodes, _servers, cluster }
    }

    /// Replaces the one policy.
    fn enforce(&self, tier: &str, rules: Value) {
        self.cluster.api.apply(&cluster_policy("main", tier, 10, rules));
    }

    /// Waits until each peer's entry holds: what passes on [`PORT`], and then on [`OTHER_PORT`].
    #[track_caller]
    fn expect(&self, direction: &str, expected: [&str; 4]) {
        let ends = |peer| if direction == "ingress" { (peer, &self.subject.host) } else { (&self.subject.host, peer) };
        let ways = self.peers.iter().map(|peer| ends(&peer.host));
        let mut ways: Vec<_> =
            ways.flat_map(|(client, server)| [PORT, OTHER_PORT].map(|port| (client, server, port))).collect();
        // No policy selects the bystander, so it shows that all servers answer.
        let controls: Vec<_> = ways.iter().map(|&(_, server, port)| (&self.peers[3].host, server, port)).collect();
        ways.extend(controls);
        let observe = || Vec::from_iter(passing(&ways).chunks(2).map(|ports| ports.join(" ")));
        eventually_eq(observe, [expected, [ALL; 4]].concat());
    }
}

const ALL: &str = "tus tus";
const NONE: &str = "--- ---";

fn rule(direction: &str, action: &str, peer: Value) -> Value {
    json!({"action": action, if direction == "ingress" { "from" } else { "to" }: [peer]})
}

fn on(rule: Value, protocols: Value) -> Value {
    merge(rule, json!({"protocols": protocols}))
}

fn each_action_holds_with_and_without_a_port_and_in_its_order(direction: &str) {
    let houses = Houses::new();
    let first = [("Accept", "accepted"), ("Deny", "denied"), ("Pass", "passed")];
    let first = first.map(|(action, peer)| rule(direction, action, namespace(peer)));
    let second = [("Deny", "accepted"), ("Accept", "denied"), ("Deny", "passed")];
    let second = second.map(|(action, peer)| rule(direction, action, pods(peer)));
    for tier in TIERS {
        houses.enforce(tier, json!({direction: ([&first[..], &second].concat())}));
        houses.expect(direction, [ALL, NONE, ALL, ALL]);
        houses.enforce(tier, json!({direction: ([&second[..], &first].concat())}));
        houses.expect(direction, [NONE, ALL, NONE, ALL]);
        for (protocol, only, rest) in
            [("tcp", "t-- ---", "-us tus"), ("udp", "-u- ---", "t-s tus"), ("sctp", "--s ---", "tu- tus")]
        {
            let ported = first.clone().map(|rule| on(rule, json!([{protocol: {"destinationPort": {"number": PORT}}}])));
            houses.enforce(tier, json!({direction: ([&ported[..], &second].concat())}));
            houses.expect(direction, [only, rest, only, ALL]);
        }
    }
}

#[test]
fn ingress_over_each_protocol() {
    each_action_holds_with_and_without_a_port_and_in_its_order("ingress");
}

#[test]
fn egress_over_each_protocol() {
    each_action_holds_with_and_without_a_port_and_in_its_order("egress");
}

#[test]
fn both_directions_in_one_policy_and_named_ports() {
    let houses = Houses::new();
    let numbered = json!([
        {"tcp": {"destinationPort": {"number": PORT}}}, {"udp": {"destinationPort": {"number": OTHER_PORT}}}, {"sctp": {}},
    ]);
    let named = json!([{"destinationNamedPort": "web"}, {"destinationNamedPort": "dns"}]);
    for tier in TIERS {
        for (protocols, only, rest) in [(&numbered, "t-s -us", "-u- t--"), (&named, "t-- -u-", "-us t-s")] {
            let rules = |direction, [one, other]: [&str; 2]| {
                let ported = |action, peer| on(rule(direction, action, namespace(peer)), protocols.clone());
                let deny = |peer| rule(direction, "Deny", namespace(peer));
                [ported("Accept", one), ported("Deny", other), ported("Pass", "passed"), deny(one), deny("passed")]
            };
            let ingress = rules("ingress", ["accepted", "denied"]);
            let egress = rules("egress", ["denied", "accepted"]);
            houses.enforce(tier, json!({"ingress": ingress, "egress": egress}));
            houses.expect("ingress", [only, rest, only, ALL]);
            houses.expect("egress", [rest, only, only, ALL]);
        }
    }
}

#[test]
fn networks_and_nodes() {
    let houses = Houses::new();
    let Houses { subject, peers, nodes: [own, far], cluster, .. } = &houses;
    let relabel = |house| cluster.namespace("passed", json!({"house": house}));
    let _servers = [own, far].map(|node| [PORT, OTHER_PORT, 9000].map(|port| node.serve(port)));
    [subject, &peers[0]].iter().for_each(|pod| answer_from_own_address(own, pod));
    for tier in TIERS {
        relabel("friendly");
        let single: Vec<_> = peers[0].addresses.iter().map(|&ip| IpNet::from(ip)).collect();
        let allowed = [json!({"networks": single}), json!({"namespaces": {"matchLabels": {"house": "friendly"}}})];
        houses.enforce(
            tier,
            json!({"egress": [{"action": "Accept", "to": allowed}, rule("egress", "Deny", everywhere())]}),
        );
        houses.expect("egress", [ALL, NONE, ALL, NONE]);
        relabel("other");
        houses.expect("egress", [ALL, NONE, NONE, NONE]);

        let every_node = json!({"nodes": {}});
        let range = json!({"destinationPort": {"range": {"start": 8000, "end": OTHER_PORT}}});
        let far_node = json!({"nodes": {"matchLabels": {"topology.kubernetes.io/zone": "zone-b"}}});
        let egress = [
            on(rule("egress", "Accept", every_node.clone()), json!([{"tcp": range}])),
            on(rule("egress", "Pass", far_node), json!([{"udp": {"destinationPort": {"number": PORT}}}])),
            rule("egress", "Deny", every_node),
        ];
        houses.enforce(tier, json!({"egress": egress}));
        let ways = [subject, &peers[0]]
            .map(|client| [own, far].map(|node| [PORT, OTHER_PORT, 9000].map(|port| (&client.host, &node.host, port))));
        let expected = [["t--", "t--", "---", "tu-", "t--", "---"], ["tus"; 6]];
        eventually_eq(|| passing(ways.as_flattened().as_flattened()), expected.concat());
        houses.expect("egress", [ALL; 4]);
    }
}

#[test]
fn priorities_and_network_policy_between_the_tiers() {
    let houses = Houses::new();
    let api = &houses.cluster.api;
    let both = |action| json!({"ingress": [rule("ingress", action, pods("denied"))], "egress": [rule("egress", action, pods("denied"))]});
    let set = |name, tier, priority, action| api.apply(&cluster_policy(name, tier, priority, both(action)));
    let expect = |cell| ["ingress", "egress"].map(|direction| houses.expect(direction, [ALL, cell, ALL, ALL]));
    set("pass", "Admin", 60, "Pass");
    set("base", "Baseline", 10, "Accept");
    let deny = set("deny", "Admin", 50, "Deny");
    expect(NONE);
    set("pass", "Admin", 40, "Pass");
    expect(ALL);
    // A tie goes by name.
    set("pass", "Admin", 50, "Pass");
    expect(NONE);

    let open = api.apply(&policy("default", "open", json!({"ingress": [{}], "egress": [{}]})));
    set("base", "Baseline", 10, "Deny");
    let tiers = || {
        houses.nodes[0].status()["policies"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect::<Value>()
    };
    assert_eq!(tiers(), json!(["deny", "pass", "base"]));
    expect(NONE);
    api.delete(&Api::path(&deny));
    expect(ALL);
    api.delete(&Api::path(&open));
    expect(NONE);

    // Unlike a Pass, an Accept is final.
    api.apply(&policy("default", "closed", json!({"policyTypes": ["Ingress", "Egress"]})));
    set("pass", "Admin", 50, "Accept");
    houses.expect("egress", [NONE, ALL, NONE, NONE]);
}
