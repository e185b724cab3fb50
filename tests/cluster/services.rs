//! What a table of fixed scenarios cannot show: changes, affinity, conflicts and health checks.

use std::net::SocketAddr;

use nodeweir_lab::*;

#[test]
fn traffic_follows_changes() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two, three] = ["client", "one", "two", "three"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({}), &[]);
    let everywhere =
        |expected: &[&str]| Family::ALL.map(|family| client.reaches(Tcp, web.cluster_ip(family), expected));
    everywhere(&["refused"]);
    web.set_pods(&[&one, &two]);
    everywhere(&["one", "two"]);
    web.set_pods(&[&three, &two]);
    everywhere(&["three", "two"]);
    web.set_pods(&[&three]);
    everywhere(&["three"]);

    let lasting = client.flow(Tcp, web.cluster_ip(V4));
    web.patch(json!({"spec": {"ports": [{"name": "tcp", "port": 81}]}}));
    everywhere(&["refused"]);
    client.reaches(Tcp, SocketAddr::new(web.cluster_ip(V4).ip(), 81), &["three"]);
    web.delete();
    for family in Family::ALL {
        client.becomes_blocked(Tcp, web.cluster_ip(family), (&client, three.at(family, PORT)));
    }
    assert_eq!(lasting.ask().label(), "three");
    assert_eq!(node.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count"), 2.0, "one for each family");
    assert_eq!(node.agent().lines_with("WARN"), [""; 0]);
    assert_eq!(node.agent().lines_with("hint"), [""; 0]);
}

#[test]
fn hints_follow_the_nodes_zone() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, east, west] = ["client", "east", "west"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({}), &[]);
    web.set_slice(
        "main",
        &[&east, &west].map(|pod| pod.endpoint(json!({"hints": {"forZones": [{"name": pod.name}]}}))),
    );
    for (zone, expected) in
        [(json!("east"), &["east"][..]), (json!("west"), &["west"]), (json!(null), &["east", "west"])]
    {
        cluster.api.patch("/api/v1/nodes/a", json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}}));
        client.reaches(Tcp, web.cluster_ip(V4), expected);
    }
}

#[test]
fn affinity_spans_frontends_and_ends_with_its_endpoint() {
    for proxy in [Proxy::Nodeweir, Proxy::KubeProxy] {
        std::thread::spawn(move || affinity(proxy)).join().unwrap();
    }
}

fn affinity(proxy: Proxy) {
    let cluster = Cluster::start();
    let node = cluster.node("a", proxy);
    let pods = ["one", "two", "three"].map(|name| node.pod(name));
    let web =
        cluster.service("web", json!({"spec": {"type": "NodePort", "sessionAffinity": "ClientIP"}}), &pods.each_ref());
    let clients: Vec<_> = (0..12).map(|number| node.pod(&format!("client{number}"))).collect();
    let choice = |client: &Pod, family| {
        let frontends = [web.cluster_ip(family), web.node_port(&node, family)];
        let seen: Vec<_> = frontends.iter().flat_map(|&to| client.survey(Tcp, to)).map(|it| it.label()).collect();
        assert!(seen.len() == 2 && seen[0] == seen[1], "{proxy:?}: {} met {seen:?}", client.name);
        seen[0].clone()
    };
    for family in Family::ALL {
        eventually("it answers", || matches!(node.ask(Tcp, web.cluster_ip(family)), Outcome::Answered(_)));
        let choices: Vec<_> = clients.iter().map(|client| choice(client, family)).collect();
        assert!(choices.iter().any(|name| *name != choices[0]), "all clients got one endpoint");
    }

    let before: Vec<_> = clients.iter().map(|client| choice(client, V4)).collect();
    web.set_pods(&pods.iter().filter(|pod| pod.name != before[0]).collect::<Vec<_>>());
    eventually("the client moves", || clients[0].ask(Tcp, web.cluster_ip(V4)).label() != before[0]);
    let after: Vec<_> = clients.iter().map(|client| choice(client, V4)).collect();
    assert!(before.iter().zip(&after).all(|(old, new)| (old == new) == (*old != before[0])), "{before:?} {after:?}");

    web.set_pods(&pods.each_ref());
    let marker = cluster.service("marker", json!({}), &[]);
    marker.set_pods(&[&pods[0]]);
    clients[0].reaches(Tcp, marker.cluster_ip(V4), &["one"]);
    if proxy == Proxy::Nodeweir {
        assert_eq!(clients.iter().map(|client| choice(client, V4)).collect::<Vec<_>>(), after, "clients went back");
    }
}

#[test]
fn affinity_expires() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pods = ["one", "two"].map(|name| node.pod(name));
    let spec = json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}});
    let web = cluster.service("web", json!({"spec": spec}), &pods.each_ref());
    let clients: Vec<_> = (0..6).map(|number| node.pod(&format!("client{number}"))).collect();
    let choices = || clients.iter().map(|client| client.ask(Tcp, web.cluster_ip(V4)).label()).collect::<Vec<_>>();
    eventually("it answers", || matches!(node.ask(Tcp, web.cluster_ip(V4)), Outcome::Answered(_)));
    let first = choices();
    eventually("a client that was idle gets another endpoint", || {
        // Asking sooner would renew the records.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        choices() != first
    });
}

#[test]
fn the_rightful_owner_keeps_a_contested_address() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, good, bad] = ["client", "good", "bad"].map(|name| node.pod(name));
    let port = |port| json!({"name": "tcp", "port": port});
    let thief = json!({"externalIPs": ["10.96.0.77", node.address(V4)], "ports": [port(80), merge(port(30007), json!({"name": "b"}))]});
    let thief = cluster.service("a-thief", json!({"spec": thief}), &[&bad]);
    let contested = "10.96.0.77:80".parse().unwrap();
    client.reaches(Tcp, node.at(V4, 30007), &["bad"]);

    let owner = json!({"type": "NodePort", "clusterIP": "10.96.0.77", "ports": [{"name": "tcp", "port": 80, "nodePort": 30007}]});
    let owner = cluster.service("owner", json!({"spec": owner}), &[&good]);
    for _ in ["as events came", "from a list"] {
        client.reaches(Tcp, contested, &["good"]);
        client.reaches(Tcp, node.at(V4, 30007), &["good"]);
        client.reaches(Tcp, thief.cluster_ip(V4), &["bad"]);
        client.reaches(Tcp, node.at(V4, 80), &["bad"]);
        assert!(node.agent().logs("two Services claim").contains("loser=default/a-thief"));
        node.start(Proxy::Nodeweir, &[]);
    }
    cluster.api.has_event(("Service", "a-thief"), "AddressConflict", "belongs to Service default/owner");
    owner.delete();
    client.reaches(Tcp, node.at(V4, 30007), &["bad"]);
    // An external IP does not get a ClusterIP that is free, either.
    client.becomes_blocked(Tcp, contested, (&client, thief.cluster_ip(V4)));
}

#[test]
fn a_new_service_range_is_guarded_at_once() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let outside = cluster.host("outside", Subnet::Far);
    let _server = outside.serve(PORT);
    client.reaches(Tcp, outside.at(V4, PORT), &["outside"]);
    let range = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR",
        "metadata": {"name": "more"}, "spec": {"cidrs": ["192.168.20.0/24"]},
    });
    cluster.api.apply(&range);
    client.becomes_blocked(Tcp, outside.at(V4, PORT), (&cluster.router, outside.at(V4, PORT)));
    cluster.api.delete(&Api::path(&range));
    client.reaches(Tcp, outside.at(V4, PORT), &["outside"]);
}

#[test]
fn node_ports_answer_on_the_chosen_addresses() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    let outside = cluster.host("outside", Subnet::Near);
    let primary = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&pod]).node_port(&node, V4);
    node.ip("address add 192.168.10.200/24 dev eth0");
    let second = SocketAddr::new("192.168.10.200".parse().unwrap(), primary.port());
    for (flag, on_primary, on_second) in [
        ("--proxy-mode=iptables", "web", "web"),
        ("--proxy-mode=nftables", "web", "refused"),
        ("--nodeport-addresses=192.168.10.128/25", "refused", "web"),
        ("--nodeport-addresses=primary,192.168.10.200/32", "web", "web"),
    ] {
        node.start(Proxy::Nodeweir, &[flag]);
        outside.reaches(Tcp, primary, &[on_primary]);
        outside.reaches(Tcp, second, &[on_second]);
    }
}

#[test]
fn other_programs_can_list_the_rules() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod_with("web", json!({"portMappings": [{"HostPort": 81, "ContainerPort": PORT}]}));
    let other = node.pod("other");
    for (scheduler, affinity) in
        [("random", "None"), ("round-robin", "None"), ("source-hash", "None"), ("maglev", "ClientIP")]
    {
        let object = json!({
            "metadata": {"annotations": {"nodeweir.io/scheduler": scheduler}},
            "spec": {"type": "NodePort", "sessionAffinity": affinity},
        });
        let web = cluster.service(scheduler, object, &[&pod, &other]);
        for family in Family::ALL {
            eventually("it answers", || matches!(node.ask(Tcp, web.cluster_ip(family)), Outcome::Answered(_)));
        }
    }
    let recent = format!("chroot {} nft", cache("kind/root").display());
    for nft in ["nft", &recent] {
        assert!(node.sh(&format!("{nft} list ruleset")).contains("10.244.1.2 . 8080"));
        node.sh(&format!("{nft} --json list ruleset"));
    }
    // One rule that `nft` cannot read back would fail the whole of a firewall that was saved with ours.
    node.sh("nft list table ip nodeweir | unshare --net nft -f -");
}
