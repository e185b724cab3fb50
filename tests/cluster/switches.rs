//! Features that are turned off.

use nodeweir_lab::*;

#[test]
fn a_feature_that_is_turned_off_lets_go_of_the_traffic() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", dns::FLAG]);
    let [client, closed, one, two] =
        ["client", "closed", "one", "two"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let (cluster_dns, _server) = dns::start_cluster_dns(&cluster, &one);
    let _cache = dns::start_cache(&node, cluster_dns.cluster_ip(V4));
    let web = cluster.service("web", json!({}), &[&one]);
    cluster.api.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "default", "name": "closed"},
        "spec": {"podSelector": {"matchLabels": {"app": "closed"}}},
    }));
    client.becomes_blocked(Tcp, closed.at(V4, PORT), (&node, closed.at(V4, PORT)));
    client.reaches(Tcp, web.cluster_ip(V6), &["one"]);
    client.resolves_through(&cluster_dns, "cache");
    let traffic = Traffic::start(&client, Tcp, &Family::ALL.map(|family| web.cluster_ip(family)));

    node.agent = None;
    node.start(Proxy::KubeProxy, &[]);
    web.set_pods(&[&two]);
    for family in Family::ALL {
        client.reaches(Tcp, closed.at(family, PORT), &["closed"]);
        client.reaches(Tcp, web.cluster_ip(family), &["two"]);
    }
    client.resolves_through(&cluster_dns, "cluster");
    traffic.finish_unharmed();
    assert!(!node.folder("bpf-dir/dns").exists());
}

#[test]
fn the_features_of_another_agent_are_left_alone() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let web = node.pod("web");
    let to = cluster.service("web", json!({}), &[&web]).cluster_ip(V4);
    client.reaches(Tcp, to, &["web"]);

    // One that runs, with the same state directory.
    let first = node.agent.take();
    first.as_ref().unwrap().signal(nix::sys::signal::Signal::SIGSTOP);
    node.start_agent(&["--services=false"]);
    assert_eq!(client.ask(Tcp, to).label(), "web");

    // One that is down, with another.
    drop(first);
    node.start_agent(&["--services=false", "--state-dir=/run/lab/second"]);
    assert_eq!(client.ask(Tcp, to).label(), "web");
}
