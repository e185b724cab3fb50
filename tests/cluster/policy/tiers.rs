//! What the conformance suite of ClusterNetworkPolicy leaves out.

use std::net::{SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, cluster_policy, definition, deny_all, everywhere, namespace, pods, policy};
use nodeweir_lab::*;

use super::{matrix, node, verdicts};

const SINK: u16 = 4000;

fn deny_from(peer: Value) -> Value {
    json!({"subject": pods("vault"), "ingress": [{"name": "keep-out", "action": "Deny", "from": [peer]}]})
}

#[test]
fn the_definition_may_come_late_and_go_and_older_kinds_get_a_warning() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let [client, vault] = ["default/client", "default/vault"].map(|name| cluster.pod(&node, name, json!({})));
    let to = vault.at(V4, PORT);
    let source = |node: &Node| node.status()["sources"]["clusternetworkpolicies"]["state"].take();
    assert_eq!(
        (source(&node), node.status()["features"]["network-policy"]["state"].take()),
        (json!("Absent"), json!("Ready"))
    );
    node.run("doctor").unwrap();

    cluster.define("ClusterNetworkPolicy", "v1alpha2");
    cluster.api.apply(&cluster_policy("vault", "Admin", 1, deny_from(pods("client"))));
    within(
        Duration::from_secs(30),
        || if client.ask(Tcp, to) == Outcome::Dropped { Ok(()) } else { Err("it is open") },
    );

    // A server that is starting must not pass for one without the definition.
    let sink = vault.sink(SINK);
    let flood = Flood::start(&client, &[vault.at(V4, SINK)]);
    cluster.api.restart(&cluster, || ());
    eventually_eq(|| source(&node), "Current");
    flood.advance();
    sink.got_nothing();
    drop(flood);

    // The agent misses the policy's own deletion.
    node.agent().signal(Signal::SIGSTOP);
    let path = Api::path(&definition("ClusterNetworkPolicy", "v1alpha2"));
    cluster.api.restart(&cluster, || ());
    cluster.api.delete(&path);
    eventually("the definition is gone", || cluster.api.send("GET", &path, "", "").is_err());
    client.is_blocked(Tcp, to, (&node, to));
    node.agent().signal(Signal::SIGCONT);
    client.reaches(Tcp, to, &["vault"]);
    node.start(Proxy::Nodeweir, &["--network-policy"]);

    cluster.define("AdminNetworkPolicy", "v1alpha1");
    assert_eq!(node.finding("older-policy-kinds")["result"], "ok");
    cluster.api.apply(&json!({"apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy", "metadata": {"name": "old"}}));
    let finding = node.finding("older-policy-kinds");
    assert!(
        finding["result"] == "warning" && finding["detail"].as_str().unwrap().contains("AdminNetworkPolicy"),
        "{finding}"
    );
}

#[test]
fn the_own_node_is_judged_at_all_its_addresses_and_so_is_a_hairpin() {
    let cluster = Cluster::with_cluster_policies();
    let node = node(&cluster, "a");
    let [vault, free] = ["default/vault", "default/free"].map(|name| cluster.pod(&node, name, json!({})));
    let _server = node.serve(PORT);
    let service = cluster.service("vault", json!({}), &[&vault]);
    node.ip("address add 192.0.2.7/32 dev lo");
    let mut addresses: Vec<SocketAddr> = vec!["192.0.2.7:8080".parse().unwrap()];
    addresses
        .extend(Family::ALL.iter().flat_map(|&family| [node.at(family, PORT), (node.gateway(family), PORT).into()]));
    // From a link-local source, no rule could tell which pod it is.
    let link = node.link_of(&vault);
    node.ip(&format!("address add fe80::7/64 dev {link} nodad"));
    vault.ip("address add fe80::8/64 dev eth0 nodad");
    let index = vault.sh("ip -o link show eth0 | cut -d: -f1").parse().unwrap();
    let link_local = SocketAddrV6::new("fe80::7".parse().unwrap(), PORT, 0, index).into();
    vault.reaches(Tcp, link_local, &["a"]);

    let deny = |to| json!({"subject": pods("vault"), "egress": [{"name": "no-nodes", "action": "Deny", "to": [to]}]});
    cluster.api.apply(&cluster_policy("own", "Baseline", 1, deny(json!({"nodes": {}}))));
    addresses.iter().for_each(|&to| vault.becomes_blocked(Tcp, to, (&free, to)));
    vault.is_blocked(Tcp, link_local, (&free, node.at(V6, PORT)));
    // Probes still pass, and so does neighbour discovery.
    [&node.host, &vault].iter().for_each(|host| _ = host.ip("neighbour flush all"));
    Family::ALL.into_iter().for_each(|family| node.reaches(Tcp, vault.at(family, PORT), &["vault"]));
    let verdict = verdicts(&node, &format!("{} --from default/vault", node.at(V4, PORT)))[0].take();
    assert_eq!(
        [&verdict["allowed"], &verdict["tier"], &verdict["policy"]],
        [&json!(false), &json!("Baseline"), &json!("own")]
    );
    assert_eq!(verdict["reason"], "rule 1 (\"no-nodes\") of ClusterNetworkPolicy own in the Baseline tier");

    // A NetworkPolicy that isolates has the last word, and allows the own node. Only the Admin tier comes before it.
    let isolating = cluster.api.apply(&deny_all("default"));
    vault.reaches(Tcp, node.at(V4, PORT), &["a"]);
    let subnet = json!({"networks": [format!("{}/24", node.address(V4))]});
    cluster.api.apply(&cluster_policy("own", "Admin", 1, deny(subnet)));
    addresses[1..3].iter().for_each(|&to| vault.becomes_blocked(Tcp, to, (&free, to)));
    cluster.api.delete(&Api::path(&isolating));

    for (direction, rules) in [(0, deny(pods("vault"))), (1, deny_from(pods("vault")))] {
        cluster.api.apply(&cluster_policy("own", "Admin", 1, rules));
        eventually_eq(|| verdicts(&node, "default/vault --from default/vault")[direction]["allowed"].take(), false);
        for to in Family::ALL.map(|family| service.cluster_ip(family)) {
            vault.becomes_blocked(Tcp, to, (&free, to));
        }
        assert_eq!(vault.ask(Tcp, vault.at(V4, PORT)).label(), "vault");
    }
}

#[test]
fn what_is_not_understood_fails_closed_and_gets_an_event() {
    let cluster = Cluster::with_cluster_policies();
    let node = node(&cluster, "a");
    let [client, one, two] =
        ["client", "one", "two"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let deny = |peer| json!({"action": "Deny", "to": [peer]});
    let write = |name: &str, tier, first: Value, rest: Value| {
        cluster.api.apply(&cluster_policy(name, tier, 1, json!({"subject": pods("client"), "egress": [first, rest]})))
    };
    let cases = [
        (
            "peer",
            json!({"action": "Accept", "to": [pods("one"), {"serviceAccounts": {}}]}),
            deny(pods("one")),
            "-y",
            "serviceAccounts",
        ),
        (
            "pass",
            json!({"action": "Pass", "to": [{}], "protocols": [{"udp": {}}]}),
            deny(pods("one")),
            "--",
            "denies everything",
        ),
        ("action", json!({"action": "Log", "to": [pods("two")]}), deny(pods("none")), "y-", "Log"),
        (
            "flags",
            json!({"action": "Deny", "to": [pods("one")], "protocols": [{"tcp": {"flags": 2}}]}),
            deny(pods("one")),
            "--",
            "flags",
        ),
    ];
    for (name, first, rest, expected, cause) in cases {
        let object = write(name, "Admin", first, rest);
        eventually_eq(|| matrix(&[&client, &node], &[&one, &two]), [expected, "yy"]);
        let path =
            format!("/api/v1/events?fieldSelector=involvedObject.uid={}", object["metadata"]["uid"].as_str().unwrap());
        eventually("the Event names the cause", || {
            cluster.api.get(&path)["items"][0]["message"].to_string().contains(cause)
        });
        assert_eq!(node.status()["refused"][0]["name"], name);
        cluster.api.delete(&Api::path(&object));
    }

    // These are skipped, and hold up no other.
    write("tier", "Platform", deny(everywhere()), deny(everywhere()));
    cluster.api.apply(&cluster_policy("shapeless", "Admin", 1, json!({"ingress": "text"})));
    write("good", "Baseline", deny(pods("one")), deny(pods("one")));
    eventually_eq(|| matrix(&[&client, &node], &[&one, &two]), ["-y", "yy"]);
    assert_eq!(node.metric("nodeweir_refused_objects{kind=\"ClusterNetworkPolicy\"}"), 2.0);
}

#[test]
fn a_denial_holds_from_a_pods_first_packet_through_commits_and_without_the_agent() {
    let cluster = Cluster::with_cluster_policies();
    let mut a = node(&cluster, "a");
    let b = node(&cluster, "b");
    cluster.namespace("hostile", json!({}));
    let guard = |version: u32| {
        let passed = json!({"action": "Pass", "from": [pods(&version.to_string()), pods("friend")]});
        let denied = ["early", "late"].map(|name| json!({"action": "Deny", "from": [pods(name)]}));
        let ingress =
            [passed, denied[0].clone(), denied[1].clone(), json!({"action": "Deny", "from": [namespace("hostile")]})];
        cluster.api.apply(&cluster_policy("vault", "Admin", 1, json!({"subject": pods("vault"), "ingress": ingress})))
    };
    guard(0);
    cluster.api.apply(&cluster_policy(
        "mute",
        "Admin",
        2,
        json!({"subject": pods("mute"), "egress": [{"action": "Deny", "to": [everywhere()]}]}),
    ));
    eventually_eq(|| b.status()["sources"]["clusternetworkpolicies"]["state"].take(), "Current");
    let [vault, friend] = [(&a, "default/vault"), (&b, "default/friend")].map(|it| cluster.pod(it.0, it.1, json!({})));
    let sink = vault.sink(SINK);
    let targets = Family::ALL.map(|family| vault.at(family, SINK));
    let flows = Family::ALL.map(|family| BusyFlow::start(&friend, Tcp, vault.at(family, PORT)));

    // Nobody has reported these pods' addresses, so only their own node knows whose they are.
    let [mute, hostile] = ["default/mute", "hostile/new"].map(|name| cluster.pod_without_status(&b, name, json!({})));
    let mover = cluster.pod(&b, "default/late", json!({}));
    let floods = [&mute, &hostile, &mover].map(|pod| Flood::start(pod, &targets));
    mute.is_blocked(Udp, friend.at(V4, PORT), (&hostile, friend.at(V4, PORT)));
    let reason = verdicts(&a, &format!("{} --from {}", vault.at(V4, PORT), hostile.address(V4)))[0]["reason"].take();
    assert!(reason.as_str().unwrap().contains("shows no pod"), "{reason}");
    cluster.api.patch("/api/v1/namespaces/hostile/pods/new/status", pod_status(&hostile));
    for version in 1..60 {
        guard(version);
        let label = ["early", "late"][version as usize % 2];
        cluster.api.patch("/api/v1/namespaces/default/pods/late", json!({"metadata": {"labels": {"app": label}}}));
    }
    cluster.api.delete("/api/v1/namespaces/hostile/pods/new");
    a.agent = None;
    floods.iter().for_each(Flood::advance);
    a.start(Proxy::Nodeweir, &["--network-policy"]);
    floods.iter().for_each(Flood::advance);
    sink.got_nothing();
    assert_eq!(flows.each_ref().map(BusyFlow::outcomes), [["vault"]; 2]);

    // The fast path has carried these flows.
    let changed = Instant::now();
    cluster.api.apply(&cluster_policy("vault", "Admin", 1, deny_from(pods("friend"))));
    flows.iter().for_each(|flow| _ = flow.lag(changed, "vault", "dropped"));
    sink.gets_some();
}

#[test]
fn the_example_keeps_tenants_apart_until_one_lets_the_other_in() {
    let cluster = Cluster::with_cluster_policies();
    let nodes = ["a", "b"].map(|name| node(&cluster, name));
    let tenants = [("shop", json!("red")), ("store", json!("red")), ("blog", json!("blue")), ("system", Value::Null)];
    let pods = Vec::from_iter(tenants.into_iter().zip(nodes.iter().cycle()).map(|((name, tenant), node)| {
        cluster.namespace(name, if tenant.is_null() { json!({}) } else { json!({"tenant": tenant}) });
        cluster.pod(node, &format!("{name}/{name}"), json!({}))
    }));
    let hosts: Vec<&Host> = pods.iter().map(|pod| &pod.host).collect();
    cluster.apply_file("deploy/examples/tenants-apart.yaml");
    eventually_eq(|| matrix(&hosts, &hosts), ["yy-y", "yy-y", "--yy", "yyyy"]);
    let from = json!([{"namespaceSelector": {}, "podSelector": app("shop")}]);
    cluster.api.apply(&policy("blog", "partner", json!({"ingress": [{"from": from}]})));
    eventually_eq(|| matrix(&hosts, &hosts), ["yyyy", "yy-y", "--yy", "yy-y"]);
}

#[test]
fn policies_stay_in_force_while_their_version_is_not_served() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = node(&cluster, "a");
    let [client, vault] = ["default/client", "default/vault"].map(|name| cluster.pod(&node, name, json!({})));
    cluster.api.apply(&cluster_policy("vault", "Admin", 1, deny_from(pods("client"))));
    client.becomes_blocked(Tcp, vault.at(V4, PORT), (&node, vault.at(V4, PORT)));
    let sink = vault.sink(SINK);
    let flood = Flood::start(&client, &Family::ALL.map(|family| vault.at(family, SINK)));
    let is_stale_and_closed = |node: &Node| {
        let says_why = || node.status()["stale"]["cause"].as_str().is_some_and(|it| it.contains("does not serve"));
        eventually("status says why", says_why);
        assert!(node.run("doctor").unwrap_err().contains("does not serve"));
        flood.advance();
        sink.got_nothing();
    };

    // Nor does an edit that cannot be read lift a denial.
    let typo = json!({"matchExpressions": [{"key": "app", "operator": "in", "values": ["vault"]}]});
    let subject = json!({"spec": {"subject": {"pods": {"podSelector": typo}}}});
    cluster.api.apply(&merge(cluster_policy("vault", "Admin", 1, deny_from(pods("client"))), subject));
    let is_kept = |node: &Node| node.run("status").unwrap().contains("its last readable version stays in force");
    eventually("status names the fault", || is_kept(&node));
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    assert!(is_kept(&node));

    let mut newer = definition("ClusterNetworkPolicy", "v1alpha2");
    let version = newer["spec"]["versions"][0].take();
    newer["spec"]["versions"] = json!([
        merge(version.clone(), json!({"served": false})),
        merge(version, json!({"name": "v1", "storage": false}))
    ]);
    cluster.api.apply(&newer);
    is_stale_and_closed(&node);

    // The next agent has them too, even for a new pod and without the table.
    node.agent = None;
    node.sh("nft flush ruleset");
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    is_stale_and_closed(&node);
    let second = cluster.pod(&node, "default/second", json!({"metadata": {"labels": {"app": "vault"}}}));
    client.is_blocked(Tcp, second.at(V4, PORT), (&node, second.at(V4, PORT)));

    // An agent that has never seen them leaves the table alone.
    node.agent = None;
    std::fs::remove_file(node.folder("state-dir").join("policy-v1.json")).unwrap();
    node.spawn_agent(&["--pod-network", "--network-policy"]);
    eventually("it answers", || node.run("status").is_ok());
    is_stale_and_closed(&node);

    cluster.api.delete("/apis/policy.networking.k8s.io/v1/clusternetworkpolicies/vault");
    sink.gets_some();
    eventually_eq(|| node.status()["stale"].take(), Value::Null);
}
