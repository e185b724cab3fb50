//! `explain` on the paths that are not a Service's plain ones, each beside what real packets do.

mod random;

use std::net::SocketAddr;

use nodeweir_lab::policy::{app, cluster_policy, deny_all, pods, policy};
use nodeweir_lab::*;

fn frontends(node: &Node, question: &str) -> Value {
    let text = node.run(&format!("explain {question} --output json")).unwrap();
    serde_json::from_str::<Value>(&text).unwrap()["frontends"].take()
}

/// The first frontend's kind, verdict and chosen endpoints.
fn gist(node: &Node, to: SocketAddr, from: &str) -> Value {
    let frontend = frontends(node, &format!("{to} --from {from}"))[0].take();
    let chosen = frontend["paths"][0]["endpoints"].as_array().unwrap().iter().filter(|it| it["chosen"] == true);
    json!([frontend["kind"], frontend["verdict"], Vec::from_iter(chosen.map(|it| &it["address"]))])
}

#[test]
fn explain_knows_localhost_node_ports_host_ports_and_unknown_ports() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let mapping = json!({"portMappings": [{"hostPort": 81, "containerPort": PORT, "protocol": "udp"}]});
    let mapped = cluster.pod_with(&node, "default/mapped", json!({}), mapping);
    let spec = json!({"type": "NodePort", "ports": [{"name": "tcp", "port": 80, "nodePort": 30080}]});
    let service = cluster.service("web", json!({"spec": spec}), &[&web]);
    let local = |port| SocketAddr::new(V4.localhost(), port);

    node.reaches(Tcp, local(30080), &["web"]);
    assert_eq!(gist(&node, local(30080), "127.0.0.1"), json!(["NodePort", "allowed", [web.at(V4, PORT)]]));
    assert_eq!(frontends(&node, "127.0.0.1:30080")[0]["service"], "default/web");
    assert!(node.run("explain 127.0.0.1:30080 --from default/client").unwrap().contains("the client's own loopback"));

    for (host, to, from) in [(&client.host, node.at(V6, 81), "default/client"), (&node.host, local(81), "127.0.0.1")] {
        host.reaches(Udp, to, &["mapped"]);
        assert_eq!(gist(&node, to, from), json!(["HostPort", "allowed", [mapped.at(Family::of(to.ip()), PORT)]]));
    }
    assert!(
        node.run(&format!("explain {}", node.at(V4, 81))).unwrap().contains("pod default/mapped has this hostPort")
    );
    assert_eq!(frontends(&node, &format!("{} --protocol tcp", node.at(V4, 81)))[0]["kind"], "Direct");

    let unknown = SocketAddr::new(service.cluster_ip(V4).ip(), 81);
    client.reaches(Tcp, unknown, &["refused"]);
    assert_eq!(gist(&node, unknown, "default/client"), json!(["ClusterIP", "refused", []]));
    let text = node.run(&format!("explain {} --protocol UDP", service.cluster_ip(V4))).unwrap();
    assert!(
        text.contains("of Service default/web\n  From anywhere: rejected, as the Service has no such port"),
        "{text}"
    );
    assert!(node.run("explain default/web --protocol UDP").unwrap_err().contains("no port of that protocol"));
    assert!(node.run("explain default/web --protocol QUIC").unwrap_err().contains("is not TCP, UDP or SCTP"));

    // As keepalived's users have it. The node can then bind any address, which must not make that its own.
    node.sysctl("net/ipv4/ip_nonlocal_bind", 1);
    cluster.api.apply(&deny_all("default"));
    client.becomes_blocked(Udp, node.at(V4, 81), (&node, node.at(V4, 81)));
    assert_eq!(gist(&node, node.at(V4, 81), "default/client")[1], "dropped");

    service.set_pods(&[]);
    node.reaches(Tcp, local(30080), &["refused"]);
    assert_eq!(gist(&node, local(30080), "127.0.0.1"), json!(["NodePort", "refused", []]));
    node.start(Proxy::Nodeweir, &["--nodeport-addresses=primary"]);
    assert!(node.run("explain 127.0.0.1:30080").unwrap().contains("does not answer on this address"));
    node.start_agent(&["--pod-network", "--services=false"]);
    assert_eq!(gist(&node, service.cluster_ip(V4), "default/client")[1], "undecided");
}

#[test]
fn explain_follows_dns_queries_to_the_cache_and_the_forwarder() {
    let cluster = Cluster::with_cluster_policies();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", dns::FLAG]);
    let [client, server] = ["default/client", "kube-system/server"].map(|name| cluster.pod(&node, name, json!({})));
    let (service, _coredns) = dns::start_cluster_dns(&cluster, &server);
    let to = service.cluster_ip(V4);
    let upstream = server.at(V4, 53);
    let says = |verdict: &str, endpoint: SocketAddr| {
        eventually_eq(|| gist(&node, to, "default/client"), json!(["ClusterIP", verdict, [endpoint]]));
    };
    client.resolves_through(&service, "cluster");
    says("allowed", upstream);
    assert!(node.run("explain kube-system/kube-dns").unwrap().contains("does not answer, so pods' queries pass it by"));

    let _cache = dns::start_cache(&node, upstream);
    client.resolves_through(&service, "cache");
    says("allowed", (dns::cache_address(V4), 53).into());
    assert_eq!(node.who(Udp, to), "cluster");
    assert_eq!(gist(&node, to, &node.address(V4).to_string())[2], json!([upstream]));

    // The ingress policy of the cluster DNS does not reach the cache, but the client's egress policy does.
    cluster.api.apply(&policy("kube-system", "closed", json!({"podSelector": app("server")})));
    client.becomes_blocked(Udp, server.at(V4, PORT), (&node, server.at(V4, PORT)));
    assert_eq!(client.who(Udp, to), "cache");
    says("allowed", (dns::cache_address(V4), 53).into());
    cluster.api.apply(&deny_all("default"));
    eventually_eq(|| client.who(Udp, to), "nobody");
    says("dropped", upstream);

    let rules = json!([{"action": "Accept", "to": [pods("server"), {"domainNames": ["a.test"]}]}]);
    cluster.api.apply(&cluster_policy("names", "Admin", 1, json!({"egress": rules})));
    eventually("the forwarder answers", || {
        client.who(Udp, to) == "cache" && node.metric("nodeweir_dns_forwarder_queries_total") > 0.0
    });
    says("allowed", "169.254.119.53:28279".parse().unwrap());
}

#[test]
fn explain_says_what_another_node_must_decide() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &["--network-policy"]));
    let client = cluster.pod(&a, "default/client", json!({}));
    let web = cluster.pod(&b, "default/web", json!({}));
    let service = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&web]);
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);
    let ask = |node: &Node, to: SocketAddr| node.run(&format!("explain {to} --from default/client")).unwrap();

    let text = ask(&a, service.cluster_ip(V4));
    let next = format!("Node b decides the rest: explain {} --from {}", web.at(V4, PORT), client.address(V4));
    assert!(
        text.contains(&next) && text.contains("Verdict: undecided") && !text.contains("Verdict: allowed"),
        "{text}"
    );
    let next = format!("Node b decides the rest: explain {} --from {}", service.node_port(&b, V4), a.address(V4));
    assert!(ask(&a, service.node_port(&b, V4)).contains(&next));
    let text = ask(&b, service.cluster_ip(V4));
    assert!(
        text.starts_with("The client is on Node a, which decides its egress") && text.contains("undecided"),
        "{text}"
    );

    cluster.api.apply(&policy("default", "closed", json!({"podSelector": app("web")})));
    client.becomes_blocked(Tcp, service.cluster_ip(V4), (&b, web.at(V4, PORT)));
    assert_eq!(gist(&b, web.at(V4, PORT), "default/client")[1], "dropped");
    let report = explain_across(&[&b, &a], "default/web --from default/client");
    let reason = "On Node b: ingress denied: isolated by NetworkPolicy default/closed, and no rule allows it";
    assert_eq!((&report["verdict"], &report["reasons"]), (&json!("dropped"), &json!([reason])));
}
