//! What the agent says and does while its data from the API server is out of date.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, deny_all, policy};
use nodeweir_lab::*;

const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodeweir";

fn state(node: &Node, feature: &str) -> Value {
    node.status()["features"][feature]["state"].take()
}

#[track_caller]
fn says_stale(node: &Node, cause: &str) {
    let began = Instant::now();
    within(Duration::from_mins(1), || node.status()["stale"].as_object().map(drop).ok_or("status does not say stale"));
    println!("status said so after {:?}", began.elapsed());
    eventually_eq(|| state(node, "network-policy"), "Degraded");
    let stale = within(Duration::from_secs(40), || {
        let stale = node.status()["stale"].take();
        if stale["cause"].as_str().unwrap().contains(cause) { Ok(stale) } else { Err(stale) }
    });
    // The day, since the text rounds the time.
    let notice = format!("the data from the API server is stale since {}", &stale["since"].as_str().unwrap()[..10]);
    for text in [node.run("status").unwrap(), node.run("explain default/kubernetes").unwrap()] {
        assert!(text.contains(&notice) && text.contains(cause), "{text}");
    }
    // With no time in it, the plugin can print one line for all nodes.
    node.finds("api-data", "fault", &["the data from the API server is stale: ", cause]);
    assert!(node.run("explain default/newer").unwrap_err().contains(&notice));
    assert!(node.metric("nodeweir_source_stale_seconds") >= 1.0);
    assert_eq!(node.metric("nodeweir_feature_ready{feature=\"network-policy\"}"), 0.0);
    assert_eq!(["/livez", "/healthz", "/readyz"].map(|path| node.health(path).unwrap().status), [200; 3]);
}

#[track_caller]
fn says_current(node: &Node) {
    // The longest delay between two tries is a minute.
    within(Duration::from_secs(70), || node.status()["stale"].as_null().ok_or("status says stale"));
    assert_eq!([state(node, "network-policy"), state(node, "services")], ["Ready"; 2]);
    assert_eq!(node.metric("nodeweir_source_stale_seconds"), 0.0);
    node.run("doctor").unwrap();
}

#[test]
fn every_report_says_that_the_api_server_is_dead_or_frozen() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    says_current(&node);
    cluster.api.restart(&cluster, || says_stale(&node, "cannot reach the API server"));
    says_current(&node);

    cluster.api.signal(Signal::SIGSTOP);
    says_stale(&node, "cannot reach the API server");
    cluster.api.signal(Signal::SIGCONT);
    says_current(&node);
}

#[test]
fn every_report_says_that_a_right_was_revoked_once_its_watch_reopens() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let rules = cluster.api.get(ROLE)["rules"].take();
    let fewer: Vec<_> = rules.as_array().unwrap().iter().filter(|it| it["resources"][0] != "networkpolicies").collect();
    cluster.api.patch(ROLE, json!({"rules": fewer}));
    // The watch that is open goes on delivering.
    cluster.api.apply(&deny_all("default"));
    client.becomes_blocked(Tcp, web.at(V4, PORT), (&node, web.at(V4, PORT)));
    cluster.api.delete(&Api::path(&deny_all("default")));
    client.reaches(Tcp, web.at(V4, PORT), &["web"]);
    assert!(node.status()["stale"].is_null());

    cluster.api.restart(&cluster, || ());
    eventually_eq(|| node.status()["sources"]["networkpolicies"]["state"].take(), "Refused");
    eventually_eq(|| state(&node, "services"), "Ready");
    says_stale(&node, "networkpolicies");
    assert_eq!(state(&node, "services"), "Ready");
    assert_eq!(node.metric("nodeweir_source_state{state=\"Refused\",source=\"networkpolicies\"}"), 1.0);

    cluster.api.apply(&deny_all("default"));
    assert_eq!(client.ask(Tcp, web.at(V4, PORT)).label(), "web");
    cluster.api.patch(ROLE, json!({"rules": rules}));
    says_current(&node);
    client.becomes_blocked(Tcp, web.at(V4, PORT), (&node, web.at(V4, PORT)));
}

#[test]
fn a_kind_that_the_cluster_lacks_is_absent_until_it_comes() {
    let cluster = Cluster::start_with(&["--runtime-config=resource.k8s.io/v1=false"]);
    let mut node = cluster.idle_node("a", Subnet::Near);
    let is_absent = |node: &mut Node| {
        node.start_agent(&["--dra"]);
        eventually_eq(|| node.status()["sources"]["resourceslices"]["state"].take(), "Absent");
        assert!(node.run("status").unwrap().contains("the cluster has no ResourceSlice in resource.k8s.io/v1"));
        assert_eq!((&node.status()["stale"], node.metric("nodeweir_source_stale_seconds")), (&Value::Null, 0.0));
    };
    is_absent(&mut node);

    // A cluster's own roles grant nothing for such a kind, so the answer is 403 and not 404.
    let rules = cluster.api.get(ROLE)["rules"].take();
    let fewer: Vec<_> = rules.as_array().unwrap().iter().filter(|it| it["apiGroups"][0] != "resource.k8s.io").collect();
    cluster.api.patch(ROLE, json!({"rules": fewer}));
    is_absent(&mut node);

    cluster.api.patch(ROLE, json!({"rules": rules}));
    node.ip("link add spare type veth peer name wire");
    cluster.api.restart_with(&cluster, &[]);
    eventually_eq(|| node.status()["sources"]["resourceslices"]["state"].take(), "Current");
    eventually("it offers devices", || {
        cluster.api.get("/apis/resource.k8s.io/v1/resourceslices")["items"] != json!([])
    });
}

#[test]
fn an_unseen_pod_starts_only_if_no_known_policy_could_select_it() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    cluster.namespace("guarded", json!({}));
    let from_default =
        json!([{"from": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}}]}]);
    cluster.api.apply(&policy("guarded", "vault", json!({"podSelector": app("vault"), "ingress": from_default})));
    let [client, vault] = ["default/client", "guarded/vault"].map(|name| cluster.pod(&node, name, json!({})));
    let refusal = |node: &Node, namespace: &str, name: &str| {
        let call = node
            .cni(&Host::bare(name))
            .variable("CNI_ARGS", &format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}"));
        call.run("ADD").unwrap_err().message
    };
    client.reaches(Tcp, vault.at(V4, PORT), &["vault"]);

    // The ADD comes at once, before the agent has noticed.
    node.ip("route add prohibit 192.168.10.1");
    let unseen = cluster.pod(&node, "default/unseen", json!({}));
    for family in Family::ALL {
        assert_eq!(client.ask(Tcp, unseen.at(family, PORT)).label(), "unseen");
        assert_eq!(unseen.ask(Tcp, client.at(family, PORT)).label(), "client");
        unseen.is_blocked(Tcp, vault.at(family, PORT), (&client, vault.at(family, PORT)));
    }
    assert!(refusal(&node, "guarded", "selectable").contains("a NetworkPolicy in its namespace may select"));

    cluster.api.apply(&policy("default", "unseen", json!({"podSelector": app("unseen")})));
    node.ip("route delete prohibit 192.168.10.1");
    client.becomes_blocked(Tcp, unseen.at(V4, PORT), (&node, unseen.at(V4, PORT)));
    unseen.reaches(Tcp, vault.at(V4, PORT), &["vault"]);

    // An agent that has never listed the policies cannot rule any out.
    node.ip("route add prohibit 192.168.10.1");
    node.spawn_agent(&["--pod-network", "--network-policy"]);
    eventually("it answers", || node.run("status").is_ok());
    assert!(refusal(&node, "other", "early").contains("has not heard of the cluster's pods"));
}

#[test]
fn every_report_says_that_the_api_server_hangs_behind_open_connections() {
    let cluster = Cluster::start();
    // `kubectl proxy` speaks plain HTTP/1, which has no pings. Its kernel answers keep-alives while it is frozen.
    let mut command = cluster.router.command(cache("kind/bin/kubectl"));
    command.args("proxy --address=192.168.10.1 --accept-hosts=.* --kubeconfig".split(' '));
    let proxy = cluster.router.spawn("proxy", command.arg(Api::kubeconfig("nodeweir", Api::URL)));
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.kubeconfig = Api::kubeconfig("nodeweir", "http://192.168.10.1:8001");
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    says_current(&node);
    proxy.signal(Signal::SIGSTOP);
    says_stale(&node, "has not answered");
    proxy.signal(Signal::SIGCONT);
    says_current(&node);
}
