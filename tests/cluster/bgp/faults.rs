//! `doctor` tells the causes of a missing session apart.

use nodeweir_lab::bgp::{Neighbour, PEERS, ROUTER_ASN, Router};
use nodeweir_lab::*;

use super::{FLAGS, shows, start};

#[test]
fn doctor_tells_wrong_numbers_passwords_and_blocked_ports_apart() {
    let (cluster, _controller, _client) = start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    cluster.set_password("nodeweir-bgp", "ours");
    cluster.set_password("other", "ours");
    let plain = Neighbour::at(node.address(V4));
    let signed = Neighbour { password: Some("theirs"), ..plain.clone() };
    let stranger = Neighbour::at("192.168.10.250".parse().unwrap());
    let password = || json!({"passwordSecret": {"name": "nodeweir-bgp"}});
    // Each case has a router of its own, since most wait for a connection to time out.
    let cases = [
        ("their-asn", Some(&plain), "", json!({"peerASN": 64999}), "AS number is 64512, and not 64999"),
        ("our-asn", Some(&plain), "", json!({"myASN": 64999}), "expects another AS number than 64999"),
        ("wrong-password", Some(&signed), "", password(), "the password is wrong, or else"),
        ("no-password", Some(&signed), "", json!({}), "or else the router wants a password"),
        ("needless-password", Some(&plain), "", password(), "takes connections without a password"),
        ("stranger", Some(&stranger), "", json!({}), "may not expect 192.168.10."),
        ("closed", None, "", json!({}), "the port is closed"),
        ("closed-and-signed", None, "", password(), "the port is closed"),
        ("rejected", None, "tcp dport 179 reject with icmp admin-prohibited", json!({}), "firewall rejects the port"),
        ("dropped", None, "tcp dport 179 drop", json!({}), "a firewall drops port 179, or else"),
        ("dead", None, "drop", password(), "neither BGP nor a ping"),
        ("forbidden", None, "", json!({"passwordSecret": {"name": "other"}}), "the chart's bgp.secrets"),
        ("malformed", None, "", json!({"sourceAddress": "1.2.3.999"}), "sourceAddress"),
        ("foreign-source", None, "", json!({"sourceAddress": "192.0.2.9"}), "cannot send from 192.0.2.9"),
    ];
    let mut routers = Vec::new();
    for (name, neighbour, rule, spec, _) in &cases {
        let host = cluster.host(name, Subnet::Near);
        host.sh("nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }'");
        host.sh(&format!("nft add rule ip wall in counter {rule}"));
        routers.extend(neighbour.map(|neighbour| Router::start(&host, ROUTER_ASN, std::slice::from_ref(neighbour))));
        cluster.peer(name, merge(json!({"peerAddress": host.address(V4)}), spec.clone()));
    }
    let _good = Router::start(&cluster.router, ROUTER_ASN, std::slice::from_ref(&plain));
    cluster.peer("good", json!({"bfd": true}));
    shows(&node, "good", json!({"state": "established"}));
    cluster.peer("twin", json!({}));

    let mut missing = Vec::from_iter(cases.iter().map(|&(name, .., words)| (name, "fault", words)));
    missing.extend([("good", "warning", "its BFD is down"), ("twin", "fault", "BGPPeer good has the same router")]);
    within(std::time::Duration::from_secs(60), || {
        let findings = node.findings();
        let finding = |name| findings.iter().find(|it| it["check"] == format!("bgp-peer/{name}")).cloned();
        missing.retain(|&(name, result, words)| {
            !finding(name).is_some_and(|it| it["result"] == result && it["detail"].to_string().contains(words))
        });
        if missing.is_empty() { Ok(()) } else { Err(Vec::from_iter(missing.iter().map(|it| (*it, finding(it.0))))) }
    });
    assert_eq!(node.health("/readyz").unwrap().status, 200);

    cluster.api.patch(&format!("{PEERS}/good"), json!({"spec": {"peerAddress": "1.2.3.999"}}));
    node.finds("bgp-peer/good", "warning", &["keeps its last good settings", "1.2.3.999"]);
    shows(&node, "good", json!({"state": "established"}));
    assert!(!node.agent().log().contains("ours"));
}
