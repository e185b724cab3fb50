//! What the commands tell someone who writes policies.

use std::net::{IpAddr, SocketAddr};

use nodeweir_lab::policy::{app, audited, cluster_policy, everywhere, policy};
use nodeweir_lab::*;

use super::names_rig::{Rig, allow_names, at, site};
use super::node;

#[test]
fn an_allow_list_can_be_written_from_an_audit() {
    let records = [at("api.example.net", 60, 1), at("cdn.example.net", 60, 2), at("img.example.net", 60, 2)];
    let rig = Rig::new(&[], &records.concat());
    let egress = json!([{"action": "Deny", "to": [everywhere()]}]);
    rig.cluster.api.apply(&audited(cluster_policy("names", "Admin", 1, json!({"egress": egress}))));
    rig.client.reaches(Tcp, site(V4, 0), &["outside"]);
    // An audit's queries do not depend on the forwarder.
    let input = "chain input { type filter hook input priority 0; th dport 28279 drop; }";
    rig.node.sh(&format!("nft 'table inet wall {{ {input}; }}'"));
    for family in Family::ALL {
        for (name, number) in [("api.example.net", 1), ("cdn.example.net", 2), ("img.example.net", 2)] {
            rig.look_up(name, family);
            rig.first_packet_passes(site(family, number));
        }
        let audited = |number, names: &[&str]| {
            rig.node.records(json!({"verdict": "audit", "address": site(family, number).ip(), "domainNames": names}))
        };
        audited(1, &["api.example.net"]);
        audited(2, &["img.example.net", "cdn.example.net"]);
    }
    assert!(rig.node.run("flows").unwrap().contains(&format!("-> api.example.net ({})", site(V4, 1))));

    // An answer that nobody has asked for names nothing.
    let IpAddr::V4(address) = site(V4, 1).ip() else { unreachable!() };
    let question = b"\0\0\x81\x80\0\x01\0\x01\0\0\0\0\x06forged\x03net\0\0\x01\0\x01";
    let forged = [&question[..], b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04", &address.octets()].concat();
    let socket = rig.client.udp(V4);
    let to = rig.client.at(V4, socket.local_addr().unwrap().port());
    rig.node.forge_socket(rig.dns[0]).send_to(&forged, to).unwrap();
    eventually("the pod has got it", || socket.recv(&mut [0; 99]).is_ok());
    let other_port = SocketAddr::new(address.into(), 4000);
    rig.client.udp(V4).send_to(b"?", other_port).unwrap();
    rig.node.records(json!({"verdict": "audit", "port": 4000, "domainNames": ["api.example.net"]}));
    assert!(!rig.node.run("flows").unwrap().contains("forged"));

    rig.node.sh("nft delete table inet wall");
    let flows = rig.node.flows("--verdict audit");
    let names = flows.iter().flat_map(|flow| flow["domainNames"].as_array().into_iter().flatten());
    let mut names: Vec<_> = names.map(|name| name.as_str().unwrap()).filter(|name| name.starts_with("api")).collect();
    names.dedup();
    rig.cluster.api.apply(&allow_names(&names));
    rig.client.becomes_blocked(Tcp, site(V4, 0), (&rig.free, site(V4, 0)));
    rig.look_up("api.example.net", V4);
    rig.first_packet_passes(site(V4, 1));

    // A drop names what the list lacks.
    rig.look_up("cdn.example.net", V4);
    rig.is_closed(site(V4, 2));
    rig.node.records(json!({"verdict": "dropped", "domainNames": ["cdn.example.net", "img.example.net"]}));
}

#[test]
fn explain_has_a_verdict_for_a_name_that_no_rule_has() {
    let alias = "alias.example.net. 60 CNAME example.org.\n";
    let rig = Rig::new(&[], &[&at("other.example.net", 60, 1), &at("example.org", 60, 2), alias].concat());
    let verdict = |client: &str| {
        let mut report = explain_across(&[&rig.node], &format!("other.example.net:{PORT} --from {client}"));
        (report["verdict"].take(), report["reasons"].to_string())
    };
    rig.is_closed(site(V4, 1));
    let (dropped, reasons) = verdict("default/client");
    assert!(dropped == "dropped" && reasons.contains("rule 3 of ClusterNetworkPolicy names"), "{reasons}");
    assert_eq!(verdict("kube-system/free").0, "allowed");
    assert!(rig.node.run("explain other.example.net").unwrap().contains("no pod of this node has the name"));

    rig.look_up("alias.example.net", V4);
    rig.first_packet_passes(site(V4, 2));
    let question = format!("alias.example.net --from {}", rig.client.address(V4));
    assert_eq!(explain_across(&[&rig.node], &question)["verdict"], "allowed");

    let egress = json!([{"action": "Accept", "to": [{"networks": ["192.168.10.0/24"]}]}]);
    rig.cluster.api.apply(&cluster_policy("near", "Admin", 0, json!({"egress": egress})));
    rig.client.reaches(Tcp, site(V4, 1), &["outside"]);
    let (mixed, reasons) = verdict(&rig.client.address(V4).to_string());
    assert!(mixed == "mixed" && reasons.contains("ClusterNetworkPolicy near"), "{reasons}");
}

#[test]
fn explain_takes_a_pod_and_names_the_ports_that_would_admit_the_client() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| node(&cluster, name));
    let [client, stranger] = ["default/client", "default/stranger"].map(|name| cluster.pod(&a, name, json!({})));
    let container = json!({"name": "main", "image": "none", "ports": [{"name": "admin", "containerPort": 9000}]});
    let db = cluster.pod(&b, "default/db", json!({"spec": {"containers": [container]}}));
    let _server = db.serve(5432);
    let ports = json!([{"port": 5432}, {"port": "admin"}, {"protocol": "UDP", "port": 100, "endPort": 200}]);
    let ingress = json!([{"from": [{"podSelector": app("client")}], "ports": ports}]);
    cluster.api.apply(&policy("default", "db", json!({"podSelector": app("db"), "ingress": ingress})));
    // Its targetPort is wrong.
    let service = cluster.service("store", json!({}), &[&db]);
    client.becomes_blocked(Tcp, service.cluster_ip(V4), (&client, db.at(V4, 5432)));
    stranger.is_blocked(Tcp, db.at(V4, 5432), (&client, db.at(V4, 5432)));

    let ask = |target: &str, from: &str| explain_across(&[&a, &b], &format!("{target} --from default/{from}"));
    let hint = format!("admitted on TCP 5432, TCP 9000, UDP 100-200, but the connection goes to port {PORT}");
    for target in [
        "default/store",
        "default/store:80",
        "store.default",
        "store.default.svc.cluster.local",
        &format!("default/db:{PORT}"),
    ] {
        let report = ask(target, "client");
        assert!(report["verdict"] == "dropped" && report["reasons"].to_string().contains(&hint), "{target}: {report}");
    }
    for target in ["default/db:5432", "pod/default/db:9000"] {
        assert_eq!(
            [ask(target, "client")["verdict"].take(), ask(target, "stranger")["verdict"].take()],
            ["allowed", "dropped"]
        );
    }
    assert!(!ask("default/db:5432", "stranger")["reasons"].to_string().contains("admitted"));
    for (target, error) in [("pod/default/none:80", "no pod default/none"), ("default/store:81", "has no port 81")] {
        assert!(a.run(&format!("explain {target}")).unwrap_err().contains(error), "{target}");
    }
}

#[test]
fn doctor_says_when_nothing_enforces_the_policies() {
    let cluster = Cluster::start();
    let chart = project().join("deploy/helm/nodeweir");
    let flags = "--namespace kube-system --show-only templates/rbac.yaml --set networkPolicy.enabled=false";
    let rbac = run(std::process::Command::new("helm").args(["template", "nodeweir"]).arg(chart).args(flags.split(' ')));
    serde_saphyr::from_multiple::<Value>(&rbac).unwrap().iter().for_each(|object| drop(cluster.api.apply(object)));
    let node = cluster.node("a", Proxy::Nodeweir);
    node.finds("unenforced-policies", "ok", &["none"]);
    cluster.api.apply(&policy("default", "closed", json!({"podSelector": {}})));
    let finding = node.finds("unenforced-policies", "warning", &["does not enforce", "NetworkPolicy"]);
    assert!(finding["fix"].as_str().unwrap().contains("networkPolicy.enabled"));
}
