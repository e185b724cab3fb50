//! Policy while the watches of other nodes' pods begin, widen and end.

use std::thread;
use std::time::Duration;

use nodeweir_lab::policy::{app, cluster_policy, definition, deny_all, pods, policy};
use nodeweir_lab::*;

use super::{node, verdicts};

const SINK: u16 = 4000;

/// A node whose requests go through the relay, with the features of the stock manifest.
fn relayed_node(cluster: &Cluster, relay: &ApiRelay) -> Node {
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.kubeconfig = relay.kubeconfig();
    node.start(Proxy::Nodeweir, &["--network-policy", "--dra"]);
    node
}

fn remote_pods<const N: usize>(cluster: &Cluster, node: &Node, names: [&str; N]) -> [Pod; N] {
    names.map(|name| {
        cluster.namespace(name, json!({}));
        cluster.pod(node, &format!("{name}/{name}"), json!({}))
    })
}

fn of_namespace(name: &str) -> Value {
    json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}])
}

fn admit(name: &str, server: &str, from: Value) -> Value {
    policy("default", name, json!({"podSelector": app(server), "ingress": [{"from": from}]}))
}

/// The namespace and the labels of each watch that has its list.
fn watched(node: &Node) -> Vec<String> {
    let watches = node.status()["podWatches"].take();
    let current = watches.as_array().unwrap().iter().filter(|it| it["state"] == "Current");
    let text =
        |it: &Value| format!("{} {}", it["namespace"].as_str().unwrap_or("*"), it["labelSelector"].as_str().unwrap());
    current.map(|it| text(it).trim().into()).collect()
}

fn holds_changes(node: &Node, count: u32) {
    eventually_eq(|| node.metric("nodeweir_policy_held_changes"), f64::from(count));
}

fn both_families(server: &Pod, port: u16) -> [std::net::SocketAddr; 2] {
    Family::ALL.map(|family| server.at(family, port))
}

#[test]
fn a_change_waits_for_its_pods_and_nothing_opens_or_breaks_meanwhile() {
    let cluster = Cluster::with_cluster_policies();
    let relay = ApiRelay::start(&cluster);
    let a = relayed_node(&cluster, &relay);
    let b = node(&cluster, "b");
    let [friend, stranger] = remote_pods(&cluster, &b, ["friend", "stranger"]);
    let [bystander] = remote_pods(&cluster, &a, ["bystander"]);
    let vault = cluster.pod(&a, "default/vault", json!({}));
    let blocks = friend.addresses.iter().map(|&ip| json!({"ipBlock": {"cidr": ipnet::IpNet::from(ip)}}));
    let by_address = admit("by-address", "vault", blocks.collect());
    cluster.api.apply(&by_address);
    stranger.becomes_blocked(Udp, vault.at(V6, PORT), (&friend, vault.at(V6, PORT)));
    assert_eq!(watched(&a), [""; 0]);
    let sink = vault.sink(SINK);
    let forbidden = Flood::start(&stranger, &both_families(&vault, SINK));
    let allowed = Traffic::start(&friend, Udp, &both_families(&vault, PORT));

    // One policy replaces another, and another namespace's change does not wait for them.
    relay.hold(ApiRelay::REMOTE_PODS);
    let by_namespace = admit("by-namespace", "vault", of_namespace("friend"));
    cluster.api.apply(&by_namespace);
    cluster.api.delete(&Api::path(&by_address));
    holds_changes(&a, 2);
    cluster.api.apply(&deny_all("bystander"));
    let to_bystander = format!("{} --from {}", bystander.at(V4, PORT), vault.address(V4));
    eventually("the other namespace is isolated", || verdicts(&a, &to_bystander)[1]["allowed"] == false);
    forbidden.advance();
    holds_changes(&a, 2);
    relay.release();
    holds_changes(&a, 0);
    eventually_eq(|| watched(&a), ["friend"]);

    // New labels bring the pod under another policy.
    let by_label = json!([{"namespaceSelector": {}, "podSelector": app("friend")}]);
    let moved = admit("moved", "moved", by_label);
    cluster.api.apply(&moved);
    relay.hold(ApiRelay::REMOTE_PODS);
    cluster.api.patch("/api/v1/namespaces/default/pods/vault", json!({"metadata": {"labels": {"app": "moved"}}}));
    holds_changes(&a, 1);
    forbidden.advance();
    relay.release();
    holds_changes(&a, 0);

    // A cluster policy replaces that one, and its list takes longer than a NetworkPolicy would wait.
    relay.hold(ApiRelay::REMOTE_PODS);
    let ingress = json!([{"action": "Deny", "from": [pods("stranger")]}]);
    cluster.api.apply(&cluster_policy("deny", "Admin", 1, json!({"ingress": ingress})));
    holds_changes(&a, 1);
    cluster.api.delete(&Api::path(&moved));
    eventually("status says so", || a.run("status").unwrap().contains("wait for the API server to list the pods"));
    holds_changes(&a, 2);
    // Where it selects no pod, changes go on and pods start.
    cluster.api.delete(&Api::path(&deny_all("bystander")));
    let newcomer = cluster.pod(&a, "bystander/newcomer", json!({}));
    newcomer.reaches(Udp, bystander.at(V4, PORT), &["bystander"]);
    relay.release();
    eventually_eq(|| watched(&a), ["*"]);
    b.reaches(Udp, vault.at(V4, PORT), &["vault"]);

    forbidden.advance();
    sink.got_nothing();
    allowed.finish_unharmed();
}

#[test]
fn a_new_pod_starts_only_with_its_peers_and_a_list_that_never_comes_leaves_a_pod_closed() {
    let cluster = Cluster::start();
    let relay = ApiRelay::start(&cluster);
    let mut a = relayed_node(&cluster, &relay);
    let b = node(&cluster, "b");
    let [friend, stranger] = remote_pods(&cluster, &b, ["friend", "stranger"]);
    let egress = json!([{"to": of_namespace("friend")}]);
    cluster.api.apply(&policy("default", "client", json!({"podSelector": app("client"), "egress": egress})));
    let vault = cluster.pod(&a, "default/vault", json!({}));
    assert_eq!(watched(&a), [""; 0]);

    relay.hold(ApiRelay::REMOTE_PODS);
    cluster.api.apply(&pod_object(&a, "default/client"));
    let early = a.cni(&Host::bare("early")).variable("CNI_ARGS", "K8S_POD_NAMESPACE=default;K8S_POD_NAME=client");
    let refusal = early.run("ADD").unwrap_err();
    assert!(refusal.code == 11 && refusal.message.contains("has not listed the pods"), "{refusal:?}");
    let client = thread::scope(|scope| {
        scope.spawn(|| relay.release());
        cluster.pod(&a, "default/client", json!({}))
    });
    assert_eq!(both_families(&friend, PORT).map(|to| client.ask(Udp, to).label()), ["friend"; 2]);

    relay.hold(ApiRelay::REMOTE_PODS);
    cluster.api.apply(&admit("vault", "vault", of_namespace("stranger")));
    friend.becomes_blocked(Udp, vault.at(V4, PORT), (&a, vault.at(V4, PORT)));
    relay.release();
    stranger.reaches(Udp, vault.at(V4, PORT), &["vault"]);

    // A new agent leaves the rules as they are until it has the lists.
    let sink = vault.sink(SINK);
    let forbidden = Flood::start(&friend, &both_families(&vault, SINK));
    let allowed = Traffic::start(&stranger, Udp, &both_families(&vault, PORT));
    relay.hold(ApiRelay::REMOTE_PODS);
    a.spawn_agent(&["--pod-network", "--network-policy"]);
    eventually("it asks for pods", || a.run("status").is_ok_and(|text| text.contains("in stranger")));
    forbidden.advance();
    assert_eq!(a.status()["features"]["network-policy"]["state"], "Starting");
    relay.release();
    eventually_eq(|| a.status()["features"]["network-policy"]["state"].take(), "Ready");
    forbidden.advance();
    sink.got_nothing();
    allowed.finish_unharmed();
}

#[test]
fn an_idle_agent_only_watches_and_a_wide_watch_hands_over_to_a_narrow_one() {
    let cluster = Cluster::start_with(&["--runtime-config=resource.k8s.io/v1=false"]);
    let relay = ApiRelay::start(&cluster);
    let a = relayed_node(&cluster, &relay);
    let b = node(&cluster, "b");
    let [friend, stranger] = remote_pods(&cluster, &b, ["friend", "stranger"]);
    let [vault, _open] = ["default/vault", "default/open"].map(|name| cluster.pod(&a, name, json!({})));
    let everyone = admit("open", "open", json!([{"namespaceSelector": {}, "podSelector": app("friend")}]));
    cluster.api.apply(&everyone);
    eventually_eq(|| watched(&a), ["* app in (friend)"]);
    let mut friends = of_namespace("friend");
    friends[0]["podSelector"] = app("friend");
    cluster.api.apply(&admit("vault", "vault", friends));
    stranger.becomes_blocked(Udp, vault.at(V6, PORT), (&friend, vault.at(V6, PORT)));
    let to_vault = both_families(&vault, PORT);
    let sender = friend.host.clone();
    let allowed = Traffic::of(move || {
        thread::sleep(Duration::from_millis(2));
        to_vault.iter().map(|&to| sender.ask(Udp, to)).collect()
    });
    for kind in ["resourceslices", "clusternetworkpolicies"] {
        eventually_eq(|| a.status()["sources"][kind]["state"].take(), "Absent");
    }
    relay.take_requests();

    cluster.api.delete(&Api::path(&everyone));
    let wide_watches = || a.metric("nodeweir_pod_watches{scope=\"labels\"}");
    within(Duration::from_mins(3), || if wide_watches() == 0.0 { Ok(()) } else { Err("the wide watch is open") });
    assert_eq!(watched(&a), ["friend app in (friend)"]);
    // In those two minutes it has confirmed the deletion, and listed the one namespace.
    let (watches, requests): (Vec<_>, Vec<_>) =
        relay.take_requests().into_iter().partition(|it| it.contains("watch=true"));
    assert!(watches.len() <= 6, "{watches:#?}");
    let paths = Vec::from_iter(requests.iter().map(|it| it.split([' ', '?']).nth(1).unwrap()));
    assert_eq!(paths, ["/api/v1/namespaces/default", "/api/v1/namespaces/friend/pods"]);
    assert!(a.status()["stale"].is_null());
    allowed.finish_unharmed();
    stranger.is_blocked(Udp, vault.at(V4, PORT), (&friend, vault.at(V4, PORT)));

    cluster.api.apply(&definition("ClusterNetworkPolicy", "v1alpha2"));
    eventually_eq(|| a.status()["sources"]["clusternetworkpolicies"]["state"].take(), "Current");
}

#[test]
fn flows_and_explain_name_pods_that_no_watch_brings() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| node(&cluster, name));
    let [stranger] = remote_pods(&cluster, &b, ["stranger"]);
    let vault = cluster.pod(&a, "default/vault", json!({}));
    cluster.api.apply(&policy("default", "vault", json!({"podSelector": app("vault")})));
    for family in [V6, V4] {
        stranger.becomes_blocked(Udp, vault.at(family, PORT), (&a, vault.at(family, PORT)));
        a.records(json!({"client": "stranger/stranger", "clientAddress": stranger.address(family)}));
    }
    let by_name = verdicts(&a, &format!("{} --from stranger/stranger", vault.at(V6, PORT)));
    assert_eq!([&by_name[0]["reason"], &by_name[1]["allowed"]], [&json!("decided on that pod's node"), &json!(false)]);
    assert_eq!(watched(&a), [""; 0]);
}

#[test]
fn a_pod_of_a_deleted_node_passes_no_rights_on_with_its_address() {
    let cluster = Cluster::start();
    let a = node(&cluster, "a");
    let vault = cluster.pod(&a, "default/vault", json!({}));
    cluster.namespace("friend", json!({}));
    cluster.api.apply(&admit("vault", "vault", of_namespace("friend")));
    let addresses = json!({"podIP": "10.244.2.2", "podIPs": [{"ip": "10.244.2.2"}]});
    let left_over = merge(pod_object(&a, "friend/friend"), json!({"spec": {"nodeName": "gone"}, "status": addresses}));
    cluster.api.apply(&left_over);

    let b = node(&cluster, "b");
    let [heir] = remote_pods(&cluster, &b, ["heir"]);
    assert_eq!(heir.address(V4).to_string(), "10.244.2.2");
    let friend = cluster.pod(&b, "friend/other", json!({}));
    friend.reaches(Udp, vault.at(V4, PORT), &["vault"]);
    let sink = vault.sink(SINK);
    Flood::start(&heir, &[vault.at(V4, SINK)]).advance();
    sink.got_nothing();
}
