//! What `flows`, `explain`, `doctor`, `status` and the metrics say of claimed NICs.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::policy::{audited, cluster_policy};
use nodeweir_lab::*;

use super::{FLAGS, at, claim, closed, only_from, shared};

#[test]
fn the_commands_follow_the_pods_own_routes_and_name_the_policy() {
    let cluster = Cluster::with_cluster_policies();
    cluster.define_nic_policies();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    let flags = [&FLAGS[..], &["--network-policy", "--allow-network-policy-audit"]].concat();
    a.start(&flags);
    b.start(&flags);
    let _server = switch.serve(PORT);
    let claims = [(&a, "web", 10), (&a, "near", 11), (&b, "far", 12)]
        .map(|(node, name, host)| (node, claim(&cluster, node, shared("red"), name, host)));
    let [web, near, far] = claims.each_ref().map(|(node, claim)| cluster.run_shown_pod(node, claim));
    let explain = |node: &Node, from: &str, to: std::net::SocketAddr| {
        let text = node.run(&format!("explain {to} --protocol TCP --from {from} --output json")).unwrap();
        serde_json::from_str::<Value>(&text).unwrap()
    };
    let verdict = |node, from, to| explain(node, from, to)["frontends"][0]["verdict"].take();
    let endpoint = |node, from, to| explain(node, from, to)["frontends"][0]["paths"][0]["endpoints"][0].take();

    // The Admin tier denies the NIC's subnet, but only what leaves by eth0 meets it.
    let outside = cluster.host("outside", Subnet::Far);
    let _outside = outside.serve(PORT);
    let networks = json!(["172.19.0.0/24", "fd00:19::/64", format!("{}/32", outside.address(V4))]);
    let egress = json!([{"action": "Deny", "to": [{"networks": networks}]}]);
    cluster.api.apply(&cluster_policy("deny", "Admin", 1, json!({"egress": egress})));
    web.becomes_blocked(Tcp, outside.at(V4, PORT), (&a, outside.at(V4, PORT)));
    assert_eq!(verdict(&a, "default/web", outside.at(V4, PORT)), "dropped");
    for family in Family::ALL {
        web.reaches(Tcp, switch.at(family, PORT), &["switch"]);
        assert_eq!(verdict(&a, "default/web", switch.at(family, PORT)), "allowed");
        assert_eq!(endpoint(&a, "default/web", switch.at(family, PORT))["source"], json!(at(10, family, 0).ip()));
    }
    a.finds("nic-policies", "warning", &["net1 of pod default/web (class red; egress)", "default/near"]);

    cluster.api.apply(&nics::policy("web", "red", merge(closed("web"), only_from("web", "near"))));
    far.becomes_blocked(Tcp, at(10, V4, PORT), (&near, at(10, V4, PORT)));
    web.is_blocked(Udp, switch.at(V6, PORT), (&near, switch.at(V6, PORT)));
    a.records(json!({
        "verdict": "dropped", "cause": "policy", "direction": "ingress", "interface": "net1", "protocol": "TCP",
        "client": "default/far", "server": "default/web", "address": "172.19.0.10", "policies": ["default/web"],
    }));
    a.records(json!({"direction": "egress", "client": "default/web", "server": null, "address": "fd00:19::1"}));
    let lines = a.run("flows --pod default/far").unwrap();
    assert!(lines.contains("ingress on net1: isolated by MultiNetworkPolicy default/web"), "{lines}");
    let dropped = r#"nodeweir_claim_policy_dropped_packets_total{direction="ingress",namespace="default",claim="web""#;
    assert!(a.metric(dropped) > 0.0);
    let isolated = |it: &Value| json!([it["pod"], it["class"], it["isolated"]]);
    let shown: Vec<Value> = a.status()["claims"].as_array().unwrap().iter().map(isolated).collect();
    assert!(
        shown.contains(&json!(["web", "red", ["ingress", "egress"]])) && shown.contains(&json!(["near", "red", []]))
    );
    assert!(!a.finding("nic-policies").to_string().contains("default/web"));

    let to_web = at(10, V4, PORT);
    assert_eq!(verdict(&a, "default/web", switch.at(V4, PORT)), "dropped");
    assert_eq!(verdict(&a, "172.19.0.10", switch.at(V4, PORT)), "dropped");
    assert_eq!(verdict(&a, "172.19.0.1", to_web), "dropped");
    assert_eq!(verdict(&a, "default/web", to_web), "allowed");
    assert_eq!(verdict(&a, "default/near", to_web), "allowed");
    let ingress = endpoint(&a, "default/near", to_web)["nicPolicy"][1].take();
    assert_eq!(ingress["reason"], "rule 1 of MultiNetworkPolicy default/web");
    // Each node answers for its own pod, and names the other.
    let leaving = endpoint(&b, "default/far", to_web);
    assert_eq!((&leaving["next"], &leaving["source"]), (&json!({"ofPod": "default/web"}), &json!("172.19.0.12")));
    assert_eq!(verdict(&a, "172.19.0.12", to_web), "dropped");
    assert_eq!(explain(&a, "172.19.0.12", to_web)["clientNode"], json!({"ofPod": "default/far"}));

    cluster.api.apply(&audited(nics::policy("trial", "red", closed("near"))));
    eventually("the audit records a connection", || {
        assert_eq!(near.ask(Tcp, switch.at(V4, PORT)).label(), "switch");
        !a.flows("--verdict audit").is_empty()
    });
    a.records(json!({"verdict": "audit", "client": "default/near", "policies": ["default/trial"]}));
    cluster.api.apply(&nics::policy("near", "red", closed("near")));
    eventually_eq(|| a.finding("nic-policies")["result"].take(), "ok");
}
