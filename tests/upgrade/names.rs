//! Connections that the released agent has let in by a domain name.

use nodeweir_lab::policy::{cluster_policy, everywhere, pods};
use nodeweir_lab::*;

use super::released;

const FLAGS: [&str; 3] = ["--pod-network", "--network-policy", "--domain-name-grace=1s"];

#[test]
fn learnt_addresses_and_connections_to_expired_ones_survive() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.program = released("nodeweir");
    node.start_agent(&FLAGS);
    let [short, long] = ["short", "long"].map(|name| cluster.host(name, Subnet::Near));
    let _sites = [short.serve(PORT), long.serve(PORT)];
    let server = cluster.pod(&node, "kube-system/dns", json!({}));
    let records = dns::records("short.example.com", 2, &short) + &dns::records("long.example.com", 600, &long);
    let (service, _coredns) = dns::start_cluster_dns_with(&cluster, &server, &records);
    let egress = json!([
        {"action": "Accept", "to": [pods("dns")]},
        {"action": "Accept", "to": [{"domainNames": ["*.example.com"]}]},
        {"action": "Deny", "to": [everywhere()]},
    ]);
    cluster.api.apply(&cluster_policy("names", "Admin", 1, json!({"egress": egress})));
    let client = cluster.pod(&node, "default/client", json!({}));
    client.becomes_blocked(Tcp, short.at(V4, PORT), (&server, short.at(V4, PORT)));
    client.resolves_through(&service, "cluster");
    let flows = Family::ALL.map(|family| {
        for name in ["long.example.com", "short.example.com"] {
            client.flow(Udp, service.cluster_ip(V4)).look_up(name, family).unwrap();
        }
        client.flow(Tcp, short.at(family, PORT))
    });
    client.becomes_blocked(Tcp, short.at(V6, PORT), (&server, short.at(V6, PORT)));

    node.program = binary("nodeweir");
    for _ in 0..2 {
        node.start_agent(&FLAGS);
        for (family, flow) in Family::ALL.into_iter().zip(&flows) {
            assert_eq!(flow.ask().label(), "short");
            assert_eq!(client.ask(Tcp, long.at(family, PORT)).label(), "long");
            client.is_blocked(Tcp, short.at(family, PORT), (&server, short.at(family, PORT)));
        }
    }
}
