//! Policies in audit mode.

use nodeweir_lab::policy::{app, audited, cluster_policy, everywhere, pods, policy};
use nodeweir_lab::*;

use super::{matrix, node, verdicts};

const SINK: u16 = 4000;

/// Sends some datagrams of each family, all of which must arrive. Returns by how much that raises the policy's count.
#[track_caller]
fn counted(node: &Node, policy: &str, client: &Host, server: &Host) -> u64 {
    let count = || {
        let status = node.status();
        status["policies"].as_array().unwrap().iter().find(|it| it["name"] == policy).unwrap()["wouldDrop"]
            .as_u64()
            .unwrap()
    };
    let before = count();
    let sink = server.sink(SINK);
    let mut arrived = 0;
    for family in Family::ALL {
        (0..5).for_each(|_| _ = client.udp(family).send_to(b"?", server.at(family, SINK)).unwrap());
    }
    eventually("all arrive", || {
        arrived += sink.take().len();
        arrived == 10
    });
    count() - before
}

#[test]
fn an_audited_cluster_policy_counts_what_it_would_drop_and_weakens_nothing() {
    let cluster = Cluster::with_cluster_policies();
    let node = node(&cluster, "a");
    let [client, one, two, three] =
        ["client", "one", "two", "three"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let write = |name, tier, priority, rules: &[(&str, Value)]| {
        let egress: Vec<_> = rules.iter().map(|(action, peer)| json!({"action": action, "to": [peer]})).collect();
        cluster_policy(name, tier, priority, json!({"subject": pods("client"), "egress": egress}))
    };
    let trial = |rules| cluster.api.apply(&audited(write("trial", "Admin", 1, rules)));
    let rules = [("Accept", pods("one")), ("Accept", pods("three")), ("Deny", everywhere())];
    trial(&rules);
    cluster.api.apply(&write("real", "Admin", 2, &[("Deny", pods("three"))]));
    eventually_eq(|| matrix(&[&client, &node], &[&one, &two, &three]), ["yy-", "yyy"]);
    assert_eq!([&one, &two, &node.host].map(|server| counted(&node, "trial", &client, server)), [0, 10, 10]);
    let verdict = verdicts(&node, &format!("{} --from default/client", two.at(V4, PORT)))[0].take();
    assert_eq!(verdict["allowed"], true);
    assert_eq!(verdict["audit"], "rule 3 of ClusterNetworkPolicy trial in the Admin tier");
    let series = r#"nodeweir_policy_audited_packets_total{kind="ClusterNetworkPolicy",namespace="",name="trial",direction="egress"}"#;
    assert!(node.metric(series) >= 20.0);

    // Its Pass would skip the Accept that now keeps a packet from an enforced denial.
    cluster.api.apply(&write("real", "Admin", 2, &[("Accept", pods("one")), ("Accept", pods("two"))]));
    let rules = [("Pass", pods("one"))];
    trial(&rules);
    cluster.api.apply(&write("base", "Baseline", 1, &[("Deny", everywhere())]));
    client.becomes_blocked(Udp, node.at(V4, PORT), (&client, one.at(V4, PORT)));
    assert_eq!([&one, &two].map(|server| counted(&node, "trial", &client, server)), [10, 0]);
    assert!(node.metric(series) >= 30.0, "an edit has reset the count");

    cluster.api.apply(&write("trial", "Admin", 1, &rules));
    eventually_eq(|| matrix(&[&client, &node], &[&one, &two, &three]), ["-y-", "yyy"]);
}

#[test]
fn a_network_policy_is_audited_only_if_the_administrator_allows_it() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let [one, two, three, vault] =
        ["one", "two", "three", "vault"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let admit = |name, peer| {
        policy(
            "default",
            name,
            json!({"podSelector": app("vault"), "ingress": [{"from": [{"podSelector": app(peer)}]}]}),
        )
    };
    let reach = || matrix(&[&one, &two, &three], &[&vault]).concat();
    cluster.api.apply(&audited(admit("trial", "one")));
    eventually_eq(reach, "y--");
    node.agent().logs("--allow-network-policy-audit");

    node.start(Proxy::Nodeweir, &["--network-policy", "--allow-network-policy-audit"]);
    assert_eq!(reach(), "yyy");
    assert_eq!([&one, &two].map(|client| counted(&node, "default/trial", client, &vault)), [0, 10]);

    // What it allows does not add to an enforced policy, and what that allows is not counted.
    cluster.api.apply(&admit("real", "two"));
    eventually_eq(reach, "-y-");
    assert_eq!(counted(&node, "default/trial", &two, &vault), 0);
}
