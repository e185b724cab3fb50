//! ClusterNetworkPolicy: a packet's cost under many policies, and the delay that the DNS forwarder adds.

use std::net::SocketAddr;
use std::time::Instant;

use nodeweir_lab::policy::{cluster_policy, everywhere, namespace, pods};
use nodeweir_lab::*;
use nodeweir_model::policy::RECORD_LIMIT;

use crate::figure::{Figure, median};
use crate::policy::{ORDINARY_PATH, datagram_costs};
use crate::report::{Column, Table};
use crate::trial::settled;

const POLICIES: u32 = 100;

/// The rules of policy `number`, none of which matches the benchmark's packets.
type Rules = fn(u32) -> Vec<Value>;

fn rule(number: u32, peer: Value) -> Value {
    json!({"action": (["Accept", "Deny"][number as usize % 2]), "to": [peer]})
}

fn on_port(rule: Value, number: u32) -> Value {
    merge(rule, json!({"protocols": [{"udp": {"destinationPort": {"number": 10_000 + 2 * number}}}]}))
}

fn by_selector(number: u32) -> Value {
    rule(number, namespace(&format!("n{number}")))
}

fn by_port(number: u32) -> Value {
    on_port(rule(number, json!({"namespaces": {}})), number)
}

fn mixed(number: u32) -> Value {
    let by_network = rule(number, json!({"networks": [format!("172.16.{}.{}/32", number / 100, number % 100 * 2)]}));
    [by_selector(number), by_network, by_port(number)][number as usize % 3].take()
}

/// The kernel has not seen any of these ports, so it tries every rule. The time includes a new conntrack entry's.
fn first_datagram_cost(client: &Host, server: &Host) -> Figure {
    let sender = client.udp(V4);
    median((5000..5500).map(|port| {
        let receiver = server.bind_udp(port);
        let started = Instant::now();
        sender.send_to(b"?", server.at(V4, port)).and_then(|_| receiver.recv(&mut [0])).unwrap();
        started.elapsed()
    }))
}

/// Each case has a client of its own, which all its policies select. Only the last policy's last rule but one accepts.
fn packets() -> Table {
    let cluster = Cluster::with_cluster_policies();
    let node = cluster.node_with("a", Proxy::Nodeweir, &[ORDINARY_PATH, "--network-policy"]);
    let cases: [(&str, u32, Rules); 6] = [
        ("1 policy", 1, |_| Vec::new()),
        ("100 policies, each for other pods as peers", POLICIES, |it| vec![by_selector(it)]),
        ("100 policies, each for all pods on another port", POLICIES, |it| vec![by_port(it)]),
        ("100 policies, for pods, networks and ports in turn", POLICIES, |it| vec![mixed(it)]),
        ("The same, with 10 rules in each", POLICIES, |it| (10 * it..10 * it + 10).map(mixed).collect()),
        ("100 policies for other pods, of which every third is a Pass", POLICIES, |it| {
            vec![merge(by_selector(it), if it % 3 == 0 { json!({"action": "Pass"}) } else { json!({}) })]
        }),
    ];
    let server = cluster.pod(&node, "default/server", json!({}));
    let clients = Vec::from_iter(cases.iter().enumerate().map(|(case, &(_, count, rules))| {
        for number in 0..count {
            let last =
                [json!({"action": "Accept", "to": [pods("server")]}), json!({"action": "Deny", "to": [everywhere()]})];
            let egress = if number + 1 == count { last.into() } else { rules(number) };
            let spec = json!({"subject": pods(&format!("client{case}")), "egress": egress});
            cluster.api.put(&cluster_policy(&format!("case{case}-{number}"), "Admin", number, spec));
        }
        cluster.pod(&node, &format!("default/client{case}"), json!({}))
    }));
    settled(node.agent());
    clients.iter().for_each(|client| client.is_blocked(Tcp, node.at(V4, PORT), (client, server.at(V4, PORT))));
    assert_eq!(node.status()["refused"], json!([]));

    let costs = datagram_costs(&Vec::from_iter(clients.iter().map(|client| (&client.host, &server.host))));
    let rows = cases.iter().zip(&clients).zip(&costs).map(|(((label, ..), client), cost)| {
        let mut row = Column::new(label);
        let ratio = cost.as_secs_f64() / costs[0].as_secs_f64();
        row.add(
            "A packet, and its ratio to one policy's",
            Figure::Compared { value: 1e6 * cost.as_secs_f64(), unit: "µs", ratio },
        );
        row.add("The first packet to a port", first_datagram_cost(client, &server));
        row
    });
    Table::grid(
        "cluster-policy",
        "A packet's cost under cluster policies",
        "All of which select the pod",
        Vec::from_iter(rows),
    )
}

fn names() -> Table {
    // So many new addresses take a pod to its limit.
    const QUERIES: u32 = RECORD_LIMIT as u32;
    let cluster = Cluster::with_cluster_policies();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let [named, free, server] =
        ["default/named", "default/free", "kube-system/dns"].map(|name| cluster.pod(&node, name, json!({})));
    let records = "*.example.com. 600 A 192.0.2.1\n*.example.net. 600 A 192.0.2.2";
    let (service, _server) = dns::start_cluster_dns_with(&cluster, &server, records);
    let egress = json!([
        {"action": "Accept", "to": [pods("dns"), {"domainNames": ["*.example.com"]}]},
        {"action": "Deny", "to": [everywhere()]},
    ]);
    cluster.api.apply(&cluster_policy("names", "Admin", 1, json!({"subject": pods("named"), "egress": egress})));
    named.becomes_blocked(Tcp, free.at(V4, PORT), (&node, free.at(V4, PORT)));
    named.resolves_through(&service, "cluster");

    let time = |client: &Host, protocol, to: SocketAddr, name: &str| {
        let flow = client.flow(protocol, to);
        let started = Instant::now();
        assert_eq!(flow.look_up(name, V4).unwrap().len(), 1);
        started.elapsed()
    };
    let cases = [
        ("UDP, a name that no rule has", Udp, "N.example.net"),
        ("UDP, an address that is open already", Udp, "www.example.com"),
        ("UDP, a new address", Udp, "N.example.com"),
        ("UDP, a new address, with the pod at its limit", Udp, "N.more.example.com"),
        ("TCP, a name that no rule has", Tcp, "N.example.net"),
        ("TCP, a new address, with the pod at its limit", Tcp, "N.tcp.example.com"),
    ];
    let rows = cases.map(|(label, protocol, pattern)| {
        let name = |number: u32| pattern.replace('N', &number.to_string());
        let pair = |number| [&free, &named].map(|client| time(client, protocol, service.cluster_ip(V4), &name(number)));
        let pairs = Vec::from_iter((0..QUERIES).map(pair));
        let mut row = Column::new(label);
        let mut added: Vec<_> = pairs.iter().map(|[direct, forwarded]| forwarded.saturating_sub(*direct)).collect();
        added.sort();
        row.add("Direct", median(pairs.iter().map(|pair| pair[0])));
        row.add("Added, median", Figure::Time(added[added.len() / 2]));
        row.add("Added, 99th percentile", Figure::Time(added[added.len() * 99 / 100]));
        row
    });
    Table::grid("names", "The delay that the DNS forwarder adds", "Query", rows)
}

pub fn run() -> Vec<Table> {
    // A lab belongs to its thread.
    [packets, names].map(|part| std::thread::spawn(part).join().unwrap()).into()
}
