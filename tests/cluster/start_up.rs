//! Starting, stopping, and what the agent says when it cannot work.

use std::fs;

use nix::sys::signal::Signal;
use nodeweir_lab::*;

#[test]
fn sigterm_leaves_the_rules_serving() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--logging-format=json"]);
    let client = node.pod("client");
    let pod = node.pod("web");
    let web = cluster.service("web", json!({}), &[&pod]);
    client.reaches(Tcp, web.cluster_ip(V4), &["web"]);

    node.agent().signal(Signal::SIGTERM);
    assert!(node.agent.as_mut().unwrap().exit().success());
    assert_eq!(client.ask(Tcp, web.cluster_ip(V4)).label(), "web");
    assert_eq!(node.pod("late").ask(Tcp, web.cluster_ip(V6)).label(), "web");
    for line in node.agent().log().lines() {
        assert!(serde_json::from_str::<Value>(line).unwrap()["message"].is_string());
    }
}

#[test]
fn nothing_is_written_until_both_lists_are_complete() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let one = node.pod("one");
    let two = node.pod("two");
    let web = cluster.service("web", json!({}), &[&one]);
    client.reaches(Tcp, web.cluster_ip(V4), &["one"]);

    node.agent = None;
    web.set_pods(&[&two]);
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodeweir";
    let rules = cluster.api.get(path)["rules"].take();
    let fewer: Vec<_> =
        rules.as_array().unwrap().iter().filter(|rule| rule["resources"][0] != "endpointslices").collect();
    cluster.api.patch(path, json!({"rules": fewer}));
    node.spawn_agent(&[]);
    assert!(node.agent().logs("RBAC").contains("endpointslices"));
    eventually("Services are listed", || node.metric("kubeproxy_sync_proxy_rules_service_changes_total") >= 2.0);
    assert_eq!(client.ask(Tcp, web.cluster_ip(V4)).label(), "one");
    assert_eq!([node.health("/livez"), node.health("/readyz")].map(|reply| reply.unwrap().status), [200, 503]);

    cluster.api.patch(path, json!({"rules": rules}));
    client.reaches(Tcp, web.cluster_ip(V4), &["two"]);
    assert_eq!(node.agent().lines_with("RBAC").len(), 1);
}

#[test]
fn an_unreachable_api_server_is_one_line_and_is_retried() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.ip("route add prohibit 192.168.10.1");
    node.spawn_agent(&["--pod-network", "-v=4"]);
    eventually("it has retried", || node.agent().lines_with("restarting a watch").len() > 8);
    let lines = node.agent().lines_with("cannot reach the API server");
    assert!(lines.len() == 1 && lines[0].contains("--master") && lines[0].contains(Api::URL), "{lines:?}");
    node.ip("route delete prohibit 192.168.10.1");
    eventually("it is ready", || node.health("/readyz").unwrap().status == 200);
}

#[test]
fn a_node_without_a_pod_range_is_waited_for() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    cluster.api.delete("/api/v1/nodes/a");
    node.spawn_agent(&["--pod-network"]);
    node.agent().logs("there is no Node named a; check --hostname-override");
    cluster.api.apply(&merge(node.object(), json!({"spec": null})));
    assert!(node.agent().logs("has no podCIDR").contains("--allocate-node-cidrs"));
    assert!(!node.folder("cni-conf-dir").exists());

    cluster.api.apply(&node.object());
    eventually("it is ready", || node.health("/readyz").unwrap().status == 200);
    assert_eq!(node.ask(Tcp, node.pod("web").at(V4, PORT)).label(), "web");
    assert_eq!(node.agent().lines_with("has no podCIDR").len(), 1);
}

#[test]
fn a_missing_capability_is_named() {
    let lab = Lab::enter();
    let mut agent = lab.router.command("setpriv");
    agent.args(["--bounding-set=-net_admin"]).arg(binary("nodeweir")).args(["agent", "--conntrack-max-per-core=0"]);
    let said = output(&mut agent).unwrap_err();
    assert!(said.lines().count() == 1 && said.contains("CAP_NET_ADMIN"), "{said}");
}

#[test]
fn malformed_objects_block_nothing() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pod = node.pod("web");
    let odd = cluster.service("odd", json!({"spec": {"externalIPs": ["198.051.100.001"]}}), &[]);
    let slice = |name: &str, kind: &str, address: Value, port: Value| {
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
            "metadata": {"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": "odd"}},
            "addressType": kind, "endpoints": [{"addresses": [address]}], "ports": [{"name": "tcp", "port": port}],
        })
    };
    for slice in [
        slice("huge-port", "IPv4", json!("10.0.0.1"), json!(70000)),
        slice("no-port", "IPv4", json!("10.0.0.2"), json!(null)),
        slice("by-name", "FQDN", json!("web.example.com"), json!(80)),
        slice("good", "IPv4", json!(pod.address(V4)), json!(PORT)),
    ] {
        cluster.api.apply(&slice);
    }
    client.reaches(Tcp, odd.cluster_ip(V4), &["web"]);
    client.reaches(Tcp, "198.51.100.1:80".parse().unwrap(), &["web"]);
    let line = node.agent().logs("malformed");
    assert!(line.contains("default/huge-port") && line.contains("70000 is not a port"), "{line}");
}

#[test]
fn the_loopback_plugin_is_ours_only_where_the_node_has_none() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let path = node.folder("cni-bin-dir/loopback");
    let ours = fs::read(binary("nodeweir-cni")).unwrap();
    let is_ours = || fs::read(&path).unwrap() == ours;
    assert!(is_ours());

    // As another version of ours would be.
    fs::write(&path, [&ours[..], b"other"].concat()).unwrap();
    node.start(Proxy::Nodeweir, &[]);
    assert!(is_ours());

    // The runtime still needs it, for old pods and for those of the next network.
    node.agent = None;
    node.run("cleanup --leases").unwrap();
    let pod = Host::bare("pod");
    let mut call = Call::new(&node, &pod, json!({"cniVersion": "0.3.1", "type": "loopback"}));
    call.plugin = path.clone();
    assert_eq!(Call::addresses(&call.run("ADD").unwrap()), Family::ALL.map(Family::localhost));

    fs::copy("/usr/lib/cni/loopback", &path).unwrap();
    node.start(Proxy::Nodeweir, &[]);
    assert!(fs::read(&path).unwrap() == fs::read("/usr/lib/cni/loopback").unwrap());
    // A link may lead to a place that the agent's container does not see.
    node.sh(&format!("ln -sf /run/elsewhere {}", path.display()));
    node.start(Proxy::Nodeweir, &[]);
    assert!(path.is_symlink());
}

/// Watches come in JSON and lists in protobuf, so two parsers read each field.
#[test]
fn a_list_gives_the_rules_that_a_watch_has_given() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    cluster.api.patch("/api/v1/nodes/a", json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "east"}}}));
    let endpoint = |host, more| merge(json!({"addresses": [format!("10.9.0.{host}")], "nodeName": "b"}), more);
    let conditions = |ready, serving, terminating| json!({"nodeName": "a", "conditions": {"ready": ready, "serving": serving, "terminating": terminating}});
    let balanced = json!({
        "metadata": {"annotations": {"nodeweir.io/scheduler": "maglev"}},
        "spec": {
            "type": "LoadBalancer", "externalIPs": ["198.51.100.1"], "loadBalancerSourceRanges": ["192.0.2.0/24"],
            "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local",
            "sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 77}},
        },
        "status": {"loadBalancer": {"ingress": [{"ip": "198.51.100.2"}, {"ip": "198.51.100.3", "ipMode": "Proxy"}]}},
    });
    let older = cluster.service("older", balanced, &[]);
    let states =
        [json!({}), conditions(false, true, true), conditions(false, false, true), conditions(false, true, false)];
    older.set_slice("main", &Vec::from_iter((1..).zip(states).map(|(host, state)| endpoint(host, state))));
    for (name, hint, ours) in [("by-zone", "forZones", "east"), ("by-node", "forNodes", "a")] {
        let hinted = |host, name| endpoint(host, json!({"hints": {hint: [{"name": name}]}}));
        cluster.service(name, json!({}), &[]).set_slice("main", &[hinted(1, ours), hinted(2, "other")]);
    }
    cluster.service("headless", json!({"spec": {"clusterIP": "None"}}), &[]);
    // It would win the external IP by its name, if the ages were lost.
    eventually("a second has passed", || {
        let newer = cluster.service("newer", json!({"spec": {"externalIPs": ["198.51.100.1"]}}), &[]);
        let is_later = newer.object["metadata"]["creationTimestamp"] != older.object["metadata"]["creationTimestamp"];
        if !is_later {
            newer.delete();
        }
        is_later
    });
    let pod = node.pod("last");
    let last = cluster.service("last", json!({}), &[&pod]);
    let health = node.at(V4, older.number("/spec/healthCheckNodePort"));
    let state = |node: &Node| {
        Family::ALL.into_iter().for_each(|family| node.reaches(Tcp, last.cluster_ip(family), &["last"]));
        eventually("the health check answers", || node.get(health, "/").is_some());
        ["older", "newer", "by-zone", "by-node"].map(|name| node.run(&format!("explain default/{name}")).unwrap())
    };
    let watched = state(&node);
    let filters = |node: &Node| node.sh("nft list table ip nodeweir | grep -c 192.0.2.0/24") != "0";
    assert!(filters(&node));

    node.agent = None;
    node.sh("nft flush ruleset");
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!(state(&node), watched);
    assert!(filters(&node));
}
