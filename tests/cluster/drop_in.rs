//! What operators and their tools see of kube-proxy.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use nodeweir_lab::*;

/// A JSON value with each time blanked.
fn shape(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, shape(value))).collect(),
        Value::String(text) if text.ends_with('Z') => "a time".into(),
        other => other,
    }
}

fn summary(host: &Host, to: SocketAddr, path: &str) -> Option<(u16, Value, BTreeSet<String>)> {
    let reply = host.get(to, path)?;
    let headers = reply.headers.lines().filter(|line| line.starts_with("x-") || line.starts_with("content-type"));
    Some((reply.status, shape(reply.json()), headers.map(Into::into).collect()))
}

#[test]
fn health_routes_answer_as_kube_proxys_do() {
    let cluster = Cluster::start();
    let nodes = [cluster.node("ours", Proxy::Nodeweir), cluster.node("theirs", Proxy::KubeProxy)];
    let outside = cluster.host("outside", Subnet::Near);
    let agree = |family, port, path, status| {
        eventually("they agree", || {
            let [ours, theirs] = nodes.each_ref().map(|node| summary(&outside, node.at(family, port), path));
            println!("{path}: {ours:?} and {theirs:?}");
            ours == theirs && ours.is_some_and(|reply| reply.0 == status)
        });
    };
    agree(V4, 10256, "/healthz", 200);
    agree(V6, 10256, "/livez", 200);

    let pods = nodes.each_ref().map(|node| node.pod(&format!("on-{}", node.name)));
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let web = cluster.service("web", json!({"spec": spec}), &[]);
    let health = web.number("/spec/healthCheckNodePort");
    agree(V4, health, "/healthz", 503);
    web.set_pods(&pods.each_ref());
    agree(V4, health, "/any", 200);
    agree(V6, health, "/", 200);

    for node in &nodes {
        let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
        cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), json!({"spec": {"taints": [taint]}}));
    }
    agree(V4, 10256, "/healthz", 503);
    agree(V4, 10256, "/livez", 200);
    agree(V4, health, "/", 200);

    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    web.set_slice("main", &pods.each_ref().map(|pod| pod.endpoint(draining.clone())));
    agree(V4, health, "/", 503);
    web.delete();
    eventually("the port closes", || outside.get(nodes[0].at(V4, health), "/").is_none());
    agree(V4, 10256, "/livez", 200);
}

#[test]
fn metrics_and_sysctls_are_kube_proxys() {
    let cluster = Cluster::start();
    let flags = ["--conntrack-tcp-be-liberal", "--conntrack-udp-timeout=41s", "--conntrack-udp-timeout-stream=3m"];
    let nodes = [("ours", Proxy::Nodeweir), ("theirs", Proxy::KubeProxy)]
        .map(|(name, proxy)| cluster.node_with(name, proxy, &flags));
    let pod = nodes[0].pod("web");
    let web = cluster.service("web", json!({}), &[&pod]);
    let local = |node: &Node, path| node.get("127.0.0.1:10249".parse().unwrap(), path).unwrap().body;
    let [ours, theirs] = nodes.each_ref().map(|node| {
        for family in Family::ALL {
            node.reaches(Udp, web.cluster_ip(family), &["web"]);
        }
        for path in ["/healthz", "/livez"] {
            node.get("127.0.0.1:10256".parse().unwrap(), path).unwrap();
        }
        assert_eq!([local(node, "/proxyMode"), local(node, "/healthz")], ["nftables", "ok"]);
        // Types, and series with their labels and buckets.
        let series = |line: &str| match line.strip_prefix("# TYPE ") {
            Some(declaration) => declaration.to_owned(),
            None => {
                let mut words: Vec<_> = line.rsplit_once(' ').unwrap().0.split(['{', ',', '}']).collect();
                words[1..].sort_unstable();
                words.join(" ")
            }
        };
        let metrics = local(node, "/metrics");
        metrics
            .lines()
            .filter(|line| line.contains("kubeproxy_") && !line.starts_with("# HELP"))
            .map(series)
            .collect::<BTreeSet<_>>()
    });
    assert!(theirs.len() > 100);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);

    let [ours, theirs] =
        nodes.each_ref().map(|node| node.sh("cd /proc/sys/net/netfilter; grep . *_timeout* *_liberal"));
    assert_eq!(ours, theirs);
    assert!(ours.contains("nf_conntrack_udp_timeout:41"));
}

#[test]
fn kubeadms_configuration_file_is_honoured() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let (client, pod) = (node.pod("client"), node.pod("web"));
    let web = cluster.service("web", json!({}), &[&pod]);
    let text = include_str!("../../agent/src/options/kubeadm.yaml")
        .replace("/var/lib/kube-proxy/kubeconfig.conf", node.kubeconfig.to_str().unwrap())
        .replace("masqueradeAll: false", "masqueradeAll: true");
    let path = cluster.path("config.conf");
    std::fs::write(&path, text.clone() + "colour: blue\n").unwrap();
    node.start_agent(&["--config", path.to_str().unwrap()]);
    client.is_seen_as(Tcp, web.cluster_ip(V4), &pod, node.gateway(V4));
    assert_eq!(node.agent().lines_with("unknown field").len(), 1);
    assert!(node.agent().logs("unknown field").contains("colour"));

    std::fs::write(&path, text).unwrap();
    assert!(!node.agent.as_mut().unwrap().exit().success());
    node.agent().logs("exiting to be restarted");
}

#[test]
fn every_flag_of_kube_proxy_is_accepted() {
    let lab = Lab::enter();
    let help = run(lab.router.command(cache("kind/k8s/bin/kube-proxy")).arg("--help"));
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --").or(line.strip_prefix("  -v, --")));
    let flags: Vec<_> = flags.map(|line| line.split(' ').next().unwrap()).collect();
    assert!(flags.len() > 50);
    for flag in flags {
        let said = output(lab.router.command(binary("nodeweir")).args(["agent", &format!("--{flag}"), "--help"]));
        assert!(!said.unwrap_or_else(|error| error).contains("unexpected argument"), "--{flag}");
    }
}
