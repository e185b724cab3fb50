//! What the agent asks of the API server when Nodes change, without NICs, and after an outage.

use nodeweir_lab::*;

fn relayed_node(cluster: &Cluster, relay: &ApiRelay) -> Node {
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.kubeconfig = relay.kubeconfig();
    node.start(Proxy::Nodeweir, &["--network-policy", "--dra"]);
    node
}

fn beat(cluster: &Cluster, node: &str, second: u32) {
    let ready =
        json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("2030-01-01T00:00:{second:02}Z")});
    cluster.api.patch(&format!("/api/v1/nodes/{node}/status"), json!({"status": {"conditions": [ready]}}));
}

#[test]
fn a_heartbeat_causes_no_request_and_a_new_address_is_followed_all_the_same() {
    let cluster = Cluster::start();
    let relay = ApiRelay::start(&cluster);
    let b = cluster.node("b", Proxy::Nodeweir);
    let agentless = cluster.idle_node("c", Subnet::Near);
    let a = relayed_node(&cluster, &relay);
    let [client, server] = [cluster.pod(&a, "default/client", json!({})), b.pod("server")];
    client.reaches(Tcp, server.at(V4, PORT), &["server"]);
    relay.take_requests();

    for second in 0..30 {
        beat(&cluster, "a", second);
        beat(&cluster, "b", second);
    }
    b.ip("address add 192.168.10.99/24 dev eth0");
    cluster.set_address(&b, "InternalIP", [192, 168, 10, 99].into());
    let next_hop = |node: &Node| a.ip(&format!("route show {}", node.ranges[0]));
    eventually("the route follows", || next_hop(&b).contains("192.168.10.99"));
    client.reaches(Tcp, server.at(V4, PORT), &["server"]);
    let requests = Vec::from_iter(relay.take_other_requests().into_iter().filter(|it| it.starts_with("GET")));
    assert!(requests.len() == 1 && requests[0].contains("metadata.name%3Db"), "{requests:#?}");

    // More changes than the agent reads at once.
    (0..30).for_each(|second| beat(&cluster, "c", second));
    cluster.set_address(&agentless, "InternalIP", [192, 168, 10, 98].into());
    eventually("the route follows", || next_hop(&agentless).contains("192.168.10.98"));
}

#[test]
fn after_an_outage_it_resumes_without_a_list() {
    let cluster = Cluster::with_cluster_policies();
    let relay = ApiRelay::start(&cluster);
    let node = relayed_node(&cluster, &relay);
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    eventually("all watches are open", || {
        node.status()["sources"].as_object().unwrap().values().all(|source| source["state"] == "Current")
    });
    relay.take_requests();

    node.ip("route add prohibit 192.168.10.1");
    let reads = |state: &str| node.status()["sources"]["services"]["state"] == state;
    eventually("the watches break", || reads("Stale"));
    let service = cluster.service("web", json!({}), &[&web]);
    node.ip("route delete prohibit 192.168.10.1");
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);
    eventually("all are back", || node.status()["stale"].is_null());
    assert_eq!(relay.take_other_requests(), [""; 0]);
}

#[test]
fn claims_and_leases_are_watched_only_once_there_is_a_nic_to_offer() {
    let cluster = Cluster::start();
    let relay = ApiRelay::start(&cluster);
    let node = relayed_node(&cluster, &relay);
    let state = |source: &str| node.status()["sources"][source]["state"].take();
    eventually_eq(|| state("resourceslices"), "Current");
    let requests = relay.take_requests();
    assert!(!requests.iter().any(|it| it.contains("resourceclaims") || it.contains("ipaddresses")), "{requests:#?}");

    node.ip("link add spare type veth peer name wire");
    eventually_eq(|| ["resourceclaims", "ipaddresses"].map(state), ["Current"; 2]);
}
