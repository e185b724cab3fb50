//! Whose rights an address has.

use nodeweir_lab::policy::{app, cluster_policy, pods, policy};
use nodeweir_lab::*;

use super::{node, verdicts};

const SINK: u16 = 4000;

fn admit_only(namespace: &str, server: &str, client: &str) -> Value {
    let ingress = json!([{"from": [{"namespaceSelector": {}, "podSelector": app(client)}]}]);
    policy(namespace, server, json!({"podSelector": app(server), "ingress": ingress}))
}

fn flood(from: &Host, to: &Host) -> Flood {
    Flood::start(from, &Family::ALL.map(|family| to.at(family, SINK)))
}

#[test]
fn no_pod_gets_an_address_that_the_api_server_shows_for_another() {
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    // Room for five pods.
    cluster.api.delete("/api/v1/nodes/a");
    a.ranges = vec!["10.244.1.0/29".parse().unwrap()];
    cluster.api.apply(&a.object());
    a.start(Proxy::Nodeweir, &["--network-policy"]);
    let b = node(&cluster, "b");
    let [trusted, second, ..] =
        ["trusted", "second", "x", "y", "z"].map(|name| cluster.pod(&a, &format!("default/{name}"), json!({})));
    let vault = cluster.pod(&b, "default/vault", json!({}));
    cluster.api.apply(&admit_only("default", "vault", "trusted"));
    second.becomes_blocked(Udp, vault.at(V4, PORT), (&trusted, vault.at(V4, PORT)));

    // The pod has lost its sandbox, and its status still has the address.
    let address = trusted.address(V4);
    trusted.remove();
    let refusal = a.cni(&Host::bare("early")).run("ADD").unwrap_err();
    assert!(refusal.code == 11 && refusal.message.contains("still shows"), "{refusal:?}");

    // As after a reboot, both come back in the other order, and one still has its leases.
    let second_address = second.address(V4);
    second.ip("link delete eth0");
    second.delete();
    let [second, trusted] =
        ["default/second", "default/trusted"].map(|it| cluster.pod_without_status(&a, it, json!({})));
    assert_eq!([second.address(V4), trusted.address(V4)], [second_address, address]);
    assert_eq!(trusted.ask(Udp, vault.at(V4, PORT)).label(), "vault");

    trusted.remove();
    cluster.api.delete("/api/v1/namespaces/default/pods/trusted");
    eventually("both nodes know", || {
        [&a, &b].iter().all(|it| it.run("explain default/kubernetes --from default/trusted").is_err())
    });
    let stranger = cluster.pod_without_status(&a, "default/stranger", json!({}));
    assert_eq!(stranger.address(V4), address);
    let sink = vault.sink(SINK);
    Flood::start(&stranger, &[vault.at(V4, SINK)]).advance();
    sink.got_nothing();
}

#[test]
fn an_address_that_two_pods_show_has_only_the_rights_of_both() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&["--services=false", "--network-policy"]);
    let show = |name: &str, app: &str, host: &Host| {
        let object =
            merge(pod_object(&node, &format!("default/{name}")), json!({"metadata": {"labels": {"app": app}}}));
        cluster.api.apply(&merge(object, pod_status(host)));
    };
    let [vault, web, stranger, friend] = ["vault", "web", "stranger", "friend"].map(|name| {
        let pod = node.foreign_pod(name);
        show(name, name, &pod);
        pod
    });
    cluster.api.apply(&admit_only("default", "vault", "friend"));
    let ingress = json!([{"action": "Deny", "from": [pods("stranger")]}]);
    cluster.api.apply(&cluster_policy("web", "Admin", 1, json!({"subject": pods("web"), "ingress": ingress})));
    for server in [&vault, &web] {
        stranger.becomes_blocked(Udp, server.at(V6, PORT), (&friend, server.at(V6, PORT)));
    }
    let sinks = [vault.sink(SINK), web.sink(SINK)];
    let floods = [flood(&stranger, &vault), flood(&stranger, &web)];

    // These sort after the real holders, and are no older.
    show("z-old-friend", "friend", &stranger);
    show("z-old-open", "open", &vault);
    show("z-twin", "friend", &friend);
    let to_vault = |from: &Host| format!("{} --from {}", vault.at(V4, PORT), from.address(V4));
    let reason = || verdicts(&node, &to_vault(&friend)).to_string();
    eventually("the vault's address is disputed", || reason().contains("several pods"));
    floods.iter().for_each(Flood::advance);
    cluster.api.delete("/api/v1/namespaces/default/pods/z-old-open");

    // Two pods that no policy can tell apart lose nothing.
    friend.reaches(Tcp, vault.at(V4, PORT), &["vault"]);
    assert_eq!(verdicts(&node, &to_vault(&stranger))[1]["allowed"], false);
    floods.iter().for_each(Flood::advance);
    sinks.iter().for_each(Sink::got_nothing);

    cluster.api.delete("/api/v1/namespaces/default/pods/stranger");
    sinks.iter().for_each(Sink::gets_some);
}

#[test]
fn a_pod_keeps_its_rights_and_limits_from_the_end_of_its_object_until_del() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    cluster.namespace("doomed", json!({}));
    let [vault, friend, stranger, marker] = ["doomed/vault", "default/friend", "default/stranger", "default/marker"]
        .map(|it| cluster.pod(&node, it, json!({})));
    cluster.api.apply(&admit_only("doomed", "vault", "friend"));
    stranger.becomes_blocked(Udp, vault.at(V6, PORT), (&friend, vault.at(V6, PORT)));
    let sink = vault.sink(SINK);
    let forbidden = flood(&stranger, &vault);
    let allowed = Traffic::start(&friend, Udp, &Family::ALL.map(|family| vault.at(family, PORT)));
    let unselected = Traffic::start(&stranger, Tcp, &[friend.at(V4, PORT)]);
    let catch_up = |node: &Node| {
        let marking = policy("default", "marker", json!({"podSelector": app("marker")}));
        cluster.api.apply(&marking);
        stranger.becomes_blocked(Udp, marker.at(V4, PORT), (node, marker.at(V4, PORT)));
        cluster.api.delete(&Api::path(&marking));
        stranger.reaches(Udp, marker.at(V4, PORT), &["marker"]);
        forbidden.advance();
        sink.got_nothing();
    };

    cluster.api.delete("/api/v1/namespaces/default/pods/friend");
    cluster.api.delete("/api/v1/namespaces/doomed/pods/vault");
    catch_up(&node);
    node.agent = None;
    cluster.api.delete("/api/v1/namespaces/default/pods/stranger");
    node.sh(&format!("rm {}/leases.db*", node.folder("state-dir").display()));
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    catch_up(&node);

    // With no pod left in it, the namespace ends, and its policy with it.
    cluster.api.delete("/api/v1/namespaces/doomed");
    cluster.api.delete(&Api::path(&admit_only("doomed", "vault", "friend")));
    let finalized = merge(cluster.api.get("/api/v1/namespaces/doomed"), json!({"spec": {"finalizers": []}}));
    cluster.api.send("PUT", "/api/v1/namespaces/doomed/finalize", "application/json", &finalized.to_string()).unwrap();
    eventually("the namespace is gone", || cluster.api.send("GET", "/api/v1/namespaces/doomed", "", "").is_err());
    catch_up(&node);
    allowed.finish_unharmed();
    node.agent = None;
    node.sh("nft delete table ip nodeweir-policy; nft delete table ip6 nodeweir-policy");
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    catch_up(&node);
    unselected.finish_unharmed();

    friend.remove();
    let stored = || std::fs::read_to_string(node.folder("state-dir").join("policy-v1.json")).unwrap();
    eventually("the pod is forgotten", || !stored().contains("friend"));
}

#[test]
fn no_pod_starts_from_a_range_that_the_agent_does_not_protect() {
    let cluster = Cluster::start();
    for (name, flags) in [("a", &["--pod-network"][..]), ("b", &["--pod-network", "--network-policy"])] {
        let mut node = cluster.idle_node(name, Subnet::Near);
        node.start_agent(flags);
        let mut attempts = 0..;
        let mut refusal = |node: &Node| {
            let pod = format!("{name}-{}", attempts.next().unwrap());
            let uid = cluster.api.apply(&pod_object(node, &format!("default/{pod}")))["metadata"]["uid"].take();
            let arguments =
                format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod};K8S_POD_UID={}", uid.as_str().unwrap());
            let failure = node.cni(&Host::bare(&pod)).variable("CNI_ARGS", &arguments).run("ADD").unwrap_err();
            assert_eq!(failure.code, 11, "{failure:?}");
            failure.message
        };
        cluster.api.delete(&format!("/api/v1/nodes/{name}"));
        node.agent().logs("there is no Node named");
        assert!(refusal(&node).contains("there is no Node named"));

        // All that a reboot leaves is the plugin's configuration.
        node.agent = None;
        node.sh("nft flush ruleset; ip route flush proto 119; ip -6 route flush proto 119");
        assert!(refusal(&node).contains("has not set up this node"));
        cluster.api.apply(&merge(node.object(), json!({"spec": null})));
        node.spawn_agent(flags);
        node.agent().logs("has no podCIDR");
        assert!(refusal(&node).contains("has not set up this node"));

        cluster.api.apply(&node.object());
        eventually("the agent is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
        let pod = cluster.pod(&node, &format!("default/on-{name}"), json!({}));
        assert_eq!(node.ask(Tcp, pod.at(V4, PORT)).label(), pod.name);
    }
}
