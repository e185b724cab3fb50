//! NetworkPolicy and ClusterNetworkPolicy, on real packets.

mod advice;
mod audit;
mod conformance;
mod flushes;
mod forwarder;
mod gaps;
mod identity;
mod names;
mod names_rig;
mod random;
mod tiers;
mod watches;

use std::thread;

use nodeweir_lab::policy::{app, deny_all, policy};
use nodeweir_lab::*;

fn node(cluster: &Cluster, name: &str) -> Node {
    cluster.node_with(name, Proxy::Nodeweir, &["--network-policy"])
}

/// For each way, the first letters of the protocols that pass, with `-` for one that does not and `?` if the families
/// differ. A dead server also gives `-`, so each needs a way from another host as its control.
fn passing(ways: &[(&Host, &Host, u16)]) -> Vec<String> {
    thread::scope(|scope| {
        let start = |&(client, server, port): &(&Host, &Host, u16), protocol| {
            let client = client.clone();
            let targets = Family::ALL.map(|family| server.at(family, port));
            targets.map(|to| {
                let client = client.clone();
                scope.spawn(move || matches!(client.ask(protocol, to), Outcome::Answered(_)))
            })
        };
        let started: Vec<_> = ways.iter().map(|way| PROTOCOLS.map(|protocol| start(way, protocol))).collect();
        let letter = |(both, letter): ([thread::ScopedJoinHandle<bool>; 2], _)| match both.map(|it| it.join().unwrap())
        {
            [true, true] => letter,
            [false, false] => '-',
            _ => '?',
        };
        started.into_iter().map(|way| way.into_iter().zip("tus".chars()).map(letter).collect()).collect()
    })
}

/// A row for each client and a letter for each server: `y` if all protocols pass, `-` if none does, and else the first
/// letter of the one that does.
fn matrix(clients: &[&Host], servers: &[&Host]) -> Vec<String> {
    let ways: Vec<_> = clients.iter().flat_map(|&client| servers.iter().map(move |&it| (client, it, PORT))).collect();
    let letter = |cell: &String| match &cell.replace('-', "")[..] {
        "tus" => "y".into(),
        "" => "-".into(),
        letters => letters.to_owned(),
    };
    passing(&ways).chunks(servers.len()).map(|row| row.iter().map(letter).collect()).collect()
}

/// A server on the wildcard address would answer a pod's datagram from the gateway, and not from the address asked.
fn answer_from_own_address(node: &Node, pod: &Pod) {
    for family in Family::ALL {
        let ip = pod.address(family);
        let own = node.address(family);
        let flag = if family == V4 { "-4" } else { "-6" };
        node.sh(&format!("ip {flag} route change $(ip {flag} route show {ip} | cut -d' ' -f1-3) src {own}"));
    }
}

/// The verdicts on the first endpoint of the first frontend.
fn verdicts(node: &Node, arguments: &str) -> Value {
    let mut answer: Value =
        serde_json::from_str(&node.run(&format!("explain {arguments} --output json")).unwrap()).unwrap();
    answer["frontends"][0]["paths"][0]["endpoints"][0]["policy"].take()
}

#[test]
fn a_reachability_matrix_over_two_nodes() {
    let cluster = Cluster::start();
    let a = node(&cluster, "a");
    let b = node(&cluster, "b");
    cluster.namespace("ops", json!({"team": "ops"}));
    let named = json!({"spec": {"containers": [{"name": "main", "image": "none", "ports": [{"name": "data", "protocol": "UDP", "containerPort": PORT}]}]}});
    let web = cluster.pod(&a, "default/web", json!({}));
    let db = cluster.pod(&b, "default/db", named);
    let cache = cluster.pod(&a, "default/cache", json!({}));
    let probe = cluster.pod(&b, "ops/probe", json!({}));
    let outside = cluster.host("outside", Subnet::Near);
    let _servers = [outside.serve(PORT), a.serve(PORT)];
    for (node, range) in [&a, &b].into_iter().flat_map(|node| node.ranges.iter().map(move |range| (node, range))) {
        outside.ip(&format!("route add {range} via {}", node.address(Family::of(range.addr()))));
    }
    let hosts: [&Host; 6] = [&web, &db, &cache, &probe, &outside, &a];
    eventually_eq(|| matrix(&hosts, &hosts[..5]), ["yyyyy"; 6]);

    let blocks = Family::ALL.map(|family| {
        let [range, hole] = if family == V4 { ["192.168.10.0/24", "32"] } else { ["fd00:10::/64", "128"] };
        json!({"ipBlock": {"cidr": range, "except": [format!("{}/{hole}", a.address(family))]}})
    });
    let ops = json!({"namespaceSelector": {"matchExpressions": [{"key": "team", "operator": "In", "values": ["ops", "sre"]}]}});
    let policies = [
        policy(
            "default",
            "db",
            json!({"podSelector": app("db"), "ingress": [
                {"from": [{"podSelector": app("web")}], "ports": [{"port": "data", "protocol": "UDP"}]},
                {"from": [ops]},
                {"from": blocks, "ports": [{"port": 8000, "endPort": 9000}]},
            ]}),
        ),
        policy("default", "cache", json!({"podSelector": app("cache"), "egress": [{"ports": [{"protocol": "SCTP"}]}]})),
        policy(
            "ops",
            "probe",
            json!({"policyTypes": ["Egress"], "egress": [{"to": [{"namespaceSelector": {}, "podSelector": app("db")}]}]}),
        ),
    ];
    policies.iter().for_each(|policy| drop(cluster.api.apply(policy)));
    let expected = ["yu-yy", "yy-yy", "s-yss", "-y-y-", "yt-yy", "y-yyy"];
    eventually_eq(|| matrix(&hosts, &hosts[..5]), expected);
    // An isolated pod reaches only its own node.
    probe.is_blocked(Tcp, a.at(V4, PORT), (&cache, a.at(V4, PORT)));
    assert!(b.metric("nodeweir_policy_dropped_packets_total{ip_family=\"IPv6\",direction=\"ingress\"}") > 0.0);

    // It holds with the agents dead, and through their start.
    let mut a = a;
    let mut b = b;
    a.agent = None;
    b.agent = None;
    let hosts: [&Host; 6] = [&web, &db, &cache, &probe, &outside, &a];
    assert_eq!(matrix(&hosts, &hosts[..5]), expected);
    let [forbidden, control] = [&outside, &a.host].map(|client| Traffic::start(client, Udp, &[cache.at(V4, PORT)]));
    a.start(Proxy::Nodeweir, &["--network-policy"]);
    assert_eq!(forbidden.finish().answered, 0);
    control.finish_unharmed();
}

#[test]
fn services_are_judged_by_their_endpoints_and_changes_cut_connections() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a");
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let service = cluster.service("web", json!({}), &[&web]);
    let allowed = |port| json!({"egress": [{"to": [{"podSelector": app("web")}], "ports": [{"port": port}, {"port": port, "protocol": "UDP"}]}], "policyTypes": ["Egress"]});
    cluster.api.apply(&policy("default", "out", allowed(80)));
    client.becomes_blocked(Tcp, service.cluster_ip(V4), (&web, service.cluster_ip(V4)));
    cluster.api.apply(&policy("default", "out", allowed(PORT)));
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);

    let ways = [(Tcp, service.cluster_ip(V4)), (Udp, service.cluster_ip(V6))];
    let flows = ways.map(|(protocol, to)| client.flow(protocol, to));
    let labels = || flows.each_ref().map(|flow| flow.ask().label());
    assert_eq!(labels(), ["web"; 2]);
    cluster.api.patch("/api/v1/namespaces/default/pods/web", json!({"metadata": {"labels": {"app": "other"}}}));
    eventually_eq(labels, ["dropped"; 2]);
    ways.into_iter().for_each(|(protocol, to)| node.reaches(protocol, to, &["web"]));
    cluster.api.delete("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/out");
    eventually_eq(labels, ["web"; 2]);

    cluster.api.apply(&deny_all("default"));
    client.becomes_blocked(Udp, web.at(V4, PORT), (&node, web.at(V4, PORT)));
    node.sh("nft flush ruleset");
    client.becomes_blocked(Udp, web.at(V4, PORT), (&node, web.at(V4, PORT)));
}

#[test]
fn a_pod_is_isolated_from_its_first_packet_and_inherits_nothing() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    // Room for five pods.
    cluster.api.delete("/api/v1/nodes/a");
    node.ranges = vec!["10.244.1.0/29".parse().unwrap()];
    cluster.api.apply(&node.object());
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    let [vault, trusted, other, _, _] =
        ["vault", "trusted", "other", "x", "y"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    cluster.api.apply(&policy(
        "default",
        "vault",
        json!({"podSelector": app("vault"), "ingress": [{"from": [{"podSelector": app("trusted")}]}]}),
    ));
    cluster.api.apply(&policy("default", "next-holder", json!({"podSelector": app("next-holder")})));
    other.becomes_blocked(Udp, vault.at(V4, PORT), (&trusted, vault.at(V4, PORT)));
    // A flow from the port on which the next holder of the address will listen.
    let address = trusted.address(V4);
    let Pod { host: old, call, .. } = trusted;
    let sender = old.bind_udp(4002);
    let receiver = other.bind_udp(4000);
    sender.send_to(b"hello", other.at(V4, 4000)).unwrap();
    receiver.recv(&mut [0; 8]).unwrap();
    assert_eq!(old.ask(Udp, vault.at(V4, PORT)).label(), "vault");

    call.run("DEL").unwrap();
    cluster.api.delete("/api/v1/namespaces/default/pods/trusted");
    eventually("the agent knows", || node.run("explain default/kubernetes --from default/trusted").is_err());
    let next_holder = cluster.pod_without_status(&node, "default/next-holder", json!({}));
    assert_eq!(next_holder.address(V4), address);
    next_holder.is_blocked(Udp, vault.at(V4, PORT), (&node, vault.at(V4, PORT)));
    other.is_blocked(Udp, next_holder.at(V4, PORT), (&node, next_holder.at(V4, PORT)));
    let _server = next_holder.serve(4002);
    receiver.connect(next_holder.at(V4, 4002)).unwrap();
    assert_eq!(Flow(receiver.into()).ask(), Outcome::Dropped);
    assert_eq!(node.ask(Udp, next_holder.at(V4, 4002)).label(), "next-holder");
    assert_eq!(next_holder.ask(Udp, other.at(V4, PORT)).label(), "other");

    // Nor can a pod borrow an address, even where the kernel does not check.
    next_holder.remove();
    let trusted = cluster.pod(&node, "default/trusted2", json!({"metadata": {"labels": {"app": "trusted"}}}));
    node.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
    other.ip(&format!("address add {} dev lo", trusted.address(V4)));
    let forger = other.enter(|| std::net::UdpSocket::bind(trusted.at(V4, 0))).unwrap();
    let listener = vault.bind_udp(4001);
    forger.send_to(b"forged", vault.at(V4, 4001)).unwrap();
    trusted.bind_udp(0).send_to(b"honest", vault.at(V4, 4001)).unwrap();
    let mut first = [0; 6];
    listener.recv(&mut first).unwrap();
    assert_eq!(&first, b"honest");

    trusted.remove();
    node.agent = None;
    assert_eq!(node.cni(&Host::bare("late")).run("ADD").unwrap_err().code, 11, "no pod may start without its rules");
}

#[test]
fn finished_and_host_network_pods_are_members_of_nothing_beside_another_cni() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&["--services=false", "--network-policy"]);
    let [vault, job] = ["vault", "job"].map(|name| node.foreign_pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    outside.ip(&format!("route add {} via {}", node.ranges[0], node.address(V4)));
    let object = |name, on: &Host, more| merge(merge(pod_object(&node, name), pod_status(on)), more);
    cluster.api.apply(&object("default/vault", &vault, json!({})));
    cluster.api.apply(&object("default/job", &job, json!({})));
    cluster.api.apply(&object(
        "default/daemon",
        &outside,
        json!({"spec": {"nodeName": "outside", "hostNetwork": true}}),
    ));
    cluster.api.apply(&policy(
        "default",
        "vault",
        json!({"podSelector": app("vault"), "ingress": [{"from": [{"podSelector": {}}]}]}),
    ));
    outside.becomes_blocked(Tcp, vault.at(V4, PORT), (&node, vault.at(V4, PORT)));
    job.reaches(Tcp, vault.at(V6, PORT), &["vault"]);
    cluster.api.patch("/api/v1/namespaces/default/pods/job/status", json!({"status": {"phase": "Succeeded"}}));
    job.becomes_blocked(Tcp, vault.at(V6, PORT), (&node, vault.at(V6, PORT)));
}

#[test]
fn policies_outlast_the_deletion_of_their_namespace() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    cluster.namespace("doomed", json!({}));
    let [client, secret, marker] =
        ["default/client", "doomed/secret", "default/marker"].map(|name| cluster.pod(&node, name, json!({})));
    cluster.api.apply(&deny_all("doomed"));
    client.becomes_blocked(Udp, secret.at(V4, PORT), (&node, secret.at(V4, PORT)));

    let [attempts, control] = [&client.host, &node.host].map(|host| Traffic::start(host, Udp, &[secret.at(V4, PORT)]));
    cluster.api.delete("/api/v1/namespaces/doomed");
    cluster.api.delete(&Api::path(&deny_all("doomed")));
    cluster.api.apply(&policy("default", "marker", json!({"podSelector": app("marker")})));
    client.becomes_blocked(Udp, marker.at(V4, PORT), (&node, marker.at(V4, PORT)));
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    client.is_blocked(Udp, secret.at(V6, PORT), (&node, secret.at(V6, PORT)));
    assert_eq!(attempts.finish().answered, 0);
    control.finish_unharmed();
}

#[test]
fn a_policy_that_allows_the_cluster_dns_survives_the_caches_coming_and_going() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", dns::FLAG]);
    let client = cluster.pod(&node, "default/client", json!({}));
    let server = cluster.pod(&node, "kube-system/dns", json!({}));
    let (service, _server) = dns::start_cluster_dns(&cluster, &server);
    let egress = json!([{"to": [{"namespaceSelector": {}, "podSelector": app("dns")}], "ports": [{"port": 53}, {"port": 53, "protocol": "UDP"}]}]);
    cluster.api.apply(&policy("default", "dns", json!({"egress": egress})));
    client.becomes_blocked(Tcp, server.at(V4, PORT), (&node, server.at(V4, PORT)));
    client.resolves_through(&service, "cluster");
    let flow = client.flow(Udp, service.cluster_ip(V4));
    let cache = dns::start_cache(&node, service.cluster_ip(V4));
    client.resolves_through(&service, "cache");
    assert_eq!(flow.who(), "cache");
    drop(cache);
    assert_eq!(flow.who(), "cluster");
}

#[test]
fn the_cache_answers_only_those_who_may_ask_the_cluster_dns() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", dns::FLAG]);
    let [client, server, control] =
        ["default/client", "kube-system/dns", "kube-system/control"].map(|name| cluster.pod(&node, name, json!({})));
    let (service, _server) = dns::start_cluster_dns(&cluster, &server);
    let _cache = dns::start_cache(&node, service.cluster_ip(V4));
    client.resolves_through(&service, "cache");
    let lasting = [Udp, Tcp].map(|protocol| client.flow(protocol, service.cluster_ip(V4)));
    assert_eq!(lasting.each_ref().map(Flow::who), ["cache"; 2]);
    let allow =
        |egress| cluster.api.apply(&policy("default", "out", json!({"policyTypes": ["Egress"], "egress": egress})));
    let answers = |udp_and_tcp| {
        let both = |family| [Udp, Tcp].map(|protocol| client.who(protocol, service.cluster_ip(family)));
        eventually_eq(|| Family::ALL.map(both), [udp_and_tcp; 2]);
        // No policy selects this pod, so it shows that the cache still answers.
        control.resolves_through(&service, "cache");
    };

    let to = json!([{"namespaceSelector": {}, "podSelector": app("dns")}]);
    allow(json!([{"to": to, "ports": [{"port": 9153}]}]));
    answers(["nobody"; 2]);
    assert_eq!(lasting.each_ref().map(Flow::who), ["nobody"; 2]);
    control.resolves_through(&service, "cache");
    assert!(node.metric("nodeweir_policy_dropped_packets_total") > 0.0);
    allow(json!([{"to": to, "ports": [{"port": 53, "protocol": "UDP"}]}]));
    answers(["cache", "nobody"]);
    cluster.api.patch("/api/v1/namespaces/kube-system/pods/dns", json!({"metadata": {"labels": {"app": "other"}}}));
    answers(["nobody"; 2]);

    // A cluster DNS with no server must not take the cache from pods that it would have served.
    service.set_pods(&[]);
    answers(["cache"; 2]);
    allow(json!([]));
    answers(["nobody"; 2]);
    node.agent = None;
    answers(["nobody"; 2]);
}
