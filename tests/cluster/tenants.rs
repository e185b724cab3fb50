//! What one tenant asks for, or sends, costs the others nothing. The benchmark has the times.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::path::PathBuf;

use nodeweir_lab::policy::{app, blocks, policy};
use nodeweir_lab::*;

fn ports(numbers: impl IntoIterator<Item = u16>) -> Vec<Value> {
    numbers.into_iter().map(|port| json!({"name": format!("p{port}"), "protocol": "TCP", "port": port})).collect()
}

fn external_ips(count: u32) -> Vec<Ipv4Addr> {
    (0..count).map(|host| Ipv4Addr::from_bits(0xc612_0001 + host)).collect()
}

#[test]
fn a_service_of_many_ports_addresses_and_endpoints_is_served_from_shared_lists() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let backend = cluster.host("backend", Subnet::Near);
    backend.ip("route add local 10.128.0.0/16 dev lo");
    node.ip(&format!("route add 10.128.0.0/16 via {}", backend.address(V4)));
    let _server = backend.serve(PORT);
    let spec = json!({"ipFamilyPolicy": "SingleStack", "ports": ports(1..=100), "externalIPs": external_ips(100)});
    let wide = cluster.service("wide", json!({"spec": spec}), &[]);
    let endpoints: Vec<_> =
        (1..=1000).map(|host| json!({"addresses": [Ipv4Addr::from_bits(0x0a80_0000 + host)]})).collect();
    // Tenfold at a time, since a fault here would be the kernel's memory.
    for count in [10, 100, 1000] {
        wide.set_slice("main", &endpoints[..count]);
        let endpoints = |node: &Node| node.run("explain 198.18.0.100:100").unwrap().matches("chosen").count();
        eventually_eq(|| endpoints(&node), count);
        let listing = node.sh("nft list table ip nodeweir");
        assert!(listing.matches(" . 8080").count() <= 100 * count);
        client.reaches(Tcp, (external_ips(100)[count % 100], count.min(100) as u16).into(), &["backend"]);
    }
    node.start(Proxy::Nodeweir, &[]);
    client.reaches(Tcp, wide.cluster_ip(V4), &["backend"]);
    assert!(node.run("explain 198.18.0.1:1").unwrap().contains(", in the kernel"));
    assert!(node.run("explain default/wide").unwrap_err().contains("too large to list"));
}

#[test]
fn a_refused_service_keeps_its_last_good_rules_but_not_what_it_gave_up() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--lock-tables=false"]);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "SingleStack", "ports": ports([80, 81])});
    let greedy = cluster.service("greedy", json!({"spec": spec}), &[&one]);
    let at = |port| SocketAddr::new(greedy.cluster_ip(V4).ip(), port);
    let [kept, given_up] = [0, 1].map(|port| node.at(V4, greedy.number(&format!("/spec/ports/{port}/nodePort"))));
    outside.reaches(Tcp, given_up, &["one"]);

    let traffic = Traffic::start(&client, Tcp, &[at(80), kept]);
    let too_many = ports([80].into_iter().chain(100..400));
    greedy.patch(json!({"spec": {"ports": too_many, "externalIPs": external_ips(200)}}));
    cluster.api.has_event(("Service", "greedy"), "RulesRefused", "the limit is 200000");
    greedy.set_pods(&[&one, &two]);
    outside.reaches(Tcp, given_up, &["refused"]);
    assert_eq!([at(81), at(100)].map(|to| client.ask(Tcp, to)), [Outcome::Refused, Outcome::Refused]);
    assert_eq!(traffic.finish_unharmed().outcomes.keys().collect::<Vec<_>>(), ["one"]);
    assert_eq!(node.status()["refused"][0]["name"], "default/greedy");
    assert_eq!(node.metric("nodeweir_refused_objects{kind=\"Service\"}"), 1.0);

    node.sh("nft delete table ip nodeweir");
    client.reaches(Tcp, at(80), &["one"]);
    greedy.delete();
    outside.reaches(Tcp, kept, &["refused"]);
    let spec = json!({"type": "NodePort", "clusterIP": at(80).ip(), "ports": [{"name": "tcp", "port": 80, "nodePort": kept.port()}]});
    cluster.service("next-holder", json!({"spec": spec}), &[&two]);
    [at(80), kept].into_iter().for_each(|to| client.reaches(Tcp, to, &["two"]));
    assert_eq!(node.status()["refused"], json!([]));
}

#[test]
fn a_refused_service_follows_its_endpoints_and_withdraws_what_its_spec_does() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let [welcome, banned] = ["welcome", "banned"].map(|name| cluster.host(name, Subnet::Near));
    let spec: Value = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let status: Value = json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}]}});
    let web = cluster.service("web", json!({"spec": spec, "status": status}), &[&one]);
    let balancer = SocketAddr::from(([198, 51, 100, 1], 80));
    for host in [&welcome, &banned] {
        host.ip(&format!("route add {} via {}", balancer.ip(), node.address(V4)));
        host.reaches(Tcp, balancer, &["one"]);
    }
    let health = || welcome.get(node.at(V4, web.number("/spec/healthCheckNodePort")), "/").map(|reply| reply.status);
    let flow = client.flow(Udp, web.cluster_ip(V4));
    assert_eq!(flow.ask().label(), "one");

    let ranges: [String; 1] = [format!("{}/32", welcome.address(V4))];
    web.patch(json!({"spec": {"externalIPs": external_ips(20_000), "loadBalancerSourceRanges": ranges}}));
    cluster.api.has_event(("Service", "web"), "RulesRefused", "the limit is 200000");
    banned.becomes_blocked(Tcp, balancer, (&welcome, balancer));

    web.set_pods(&[&two]);
    eventually_eq(|| flow.ask().label(), "two");
    for family in Family::ALL {
        client.reaches(Tcp, web.cluster_ip(family), &["two"]);
    }
    assert_eq!(health(), Some(200));

    web.set_slice("main", &[two.endpoint(json!({"conditions": {"ready": false, "serving": false}}))]);
    client.reaches(Tcp, web.cluster_ip(V4), &["refused"]);
    eventually_eq(health, Some(503));
    web.set_pods(&[&two]);
    welcome.reaches(Tcp, balancer, &["two"]);
    eventually_eq(health, Some(200));
    assert_eq!(node.status()["refused"][0]["name"], "default/web");

    // The next agent knows the size, and takes the rest from the objects.
    let stored: PathBuf = node.folder("state-dir/refused-services-v1.json");
    eventually("the size is stored", || stored.exists());
    let traffic = Traffic::start(&client, Tcp, &Family::ALL.map(|family| web.cluster_ip(family)));
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!(traffic.finish_unharmed().outcomes.keys().collect::<Vec<_>>(), ["two"]);
    node.agent = None;
    web.set_pods(&[&one]);
    node.start(Proxy::Nodeweir, &[]);
    welcome.reaches(Tcp, balancer, &["one"]);
    banned.is_blocked(Tcp, balancer, (&welcome, balancer));
    assert_eq!(node.status()["refused"][0]["name"], "default/web");

    web.patch(json!({"spec": {"externalIPs": null}}));
    eventually("nothing is stored", || !stored.exists());
    node.agent = None;
    std::fs::write(&stored, "damaged").unwrap();
    node.run("cleanup").unwrap();
    assert!(!stored.exists());
}

#[test]
fn a_load_balancer_with_5000_source_ranges_is_served() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    let [welcome, stranger] = ["welcome", "stranger"].map(|name| cluster.host(name, Subnet::Near));
    let ranges = (1..5000).map(|number| Ipv4Addr::from_bits(0x6440_0000 + 2 * number).into());
    let ranges: Vec<String> = ranges.chain([welcome.address(V4)]).map(|ip| format!("{ip}/32")).collect();
    let spec: Value = json!({"type": "LoadBalancer", "ports": ports([80, 443]), "loadBalancerSourceRanges": ranges});
    let status: Value = json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}]}});
    [&welcome, &stranger]
        .iter()
        .for_each(|host| _ = host.ip(&format!("route add 198.51.100.1 via {}", node.address(V4))));
    cluster.service("web", json!({"spec": spec, "status": status}), &[&pod]);
    let targets = [80, 443].map(|port| SocketAddr::from(([198, 51, 100, 1], port)));
    for to in targets {
        welcome.reaches(Tcp, to, &["web"]);
        stranger.is_blocked(Tcp, to, (&welcome, to));
    }
    let explain = |client: &Host| node.run(&format!("explain {} --from {}", targets[1], client.address(V4))).unwrap();
    assert!(explain(&welcome).contains(", in the kernel") && explain(&welcome).contains("chosen"));
    assert!(!explain(&stranger).contains("chosen"));

    let traffic = Traffic::start(&welcome, Tcp, &targets);
    node.start(Proxy::Nodeweir, &[]);
    traffic.finish_unharmed();
    stranger.is_blocked(Tcp, targets[0], (&welcome, targets[0]));
}

#[test]
fn an_external_ip_cannot_cut_the_agent_off() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    for (name, to) in [("api", cluster.router.at(V4, 6443)), ("health", node.at(V4, 10256))] {
        cluster.service(name, json!({"spec": {"externalIPs": [to.ip()], "ports": ports([to.port()])}}), &[]);
        cluster.api.has_event(("Service", name), "RulesRefused", &to.to_string());
    }
    node.start(Proxy::Nodeweir, &[]);
    assert_eq!(node.get(node.at(V4, 10256), "/livez").unwrap().status, 200);
    an_external_ip_cannot_capture_a_pod(&cluster, &mut node);
}

fn an_external_ip_cannot_capture_a_pod(cluster: &Cluster, node: &mut Node) {
    let [client, near, thief] = ["client", "near", "thief"].map(|name| node.pod(name));
    // The address that the first pod of the next Node will get.
    let future: SocketAddr = ([10, 244, 2, 2], PORT).into();
    let harmless: SocketAddr = ([198, 51, 100, 1], PORT).into();
    let claimed: [IpAddr; 4] = [near.address(V4), near.address(V6), future.ip(), harmless.ip()];
    let service: Service =
        cluster.service("thief", json!({"spec": {"externalIPs": claimed, "ports": ports([PORT])}}), &[&thief]);
    cluster.api.has_event(("Service", "thief"), "ExternalIPRefused", &near.address(V4).to_string());
    client.reaches(Tcp, future, &["thief"]);
    let other: Node = cluster.node("b", Proxy::Nodeweir);
    let far: Pod = other.pod("far");
    assert_eq!(far.at(V4, PORT), future);

    let nothing_is_captured = || {
        client.reaches(Tcp, harmless, &["thief"]);
        client.reaches(Tcp, future, &["far"]);
        for family in Family::ALL {
            client.reaches(Tcp, service.cluster_ip(family), &["thief"]);
            client.reaches(Tcp, near.at(family, PORT), &["near"]);
        }
    };
    nothing_is_captured();
    assert!(node.run("explain default/thief").unwrap().contains("in a range of pods"));
    // Without the pod network, the flag covers the far pod, and the own Node's range the near one's IPv6 address.
    node.start_agent(&["--cluster-cidr=10.244.0.0/16"]);
    nothing_is_captured();
}

#[test]
fn a_large_policy_works_and_one_past_the_limit_isolates_and_allows_nothing() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let [client, stranger, vault, other] =
        ["client", "stranger", "vault", "other"].map(|name| cluster.pod(&node, &format!("default/{name}"), json!({})));
    let allow = |name: &str, ingress: Vec<Value>| {
        cluster.api.put(&policy("default", name, json!({"podSelector": app(name), "ingress": ingress})))
    };
    let from = [blocks(0, 20_000), vec![json!({"ipBlock": {"cidr": format!("{}/32", client.address(V4))}})]].concat();
    allow("vault", vec![json!({"from": from})]);
    stranger.becomes_blocked(Tcp, vault.at(V4, PORT), (&client, vault.at(V4, PORT)));
    assert_eq!(client.ask(Tcp, vault.at(V4, PORT)).label(), "vault");
    let verdict = node.run(&format!("explain {} --from default/client --output json", vault.at(V4, PORT))).unwrap();
    let rule = serde_json::from_str::<Value>(&verdict).unwrap()["frontends"][0]["paths"][0]["endpoints"][0]["policy"]
        [1]["rule"]
        .take();
    assert!(node.sh("nft --terse list table ip nodeweir-policy").contains(&format!("accept comment {rule}")));

    allow("vault", (1..=PORT).rev().take(2000).map(|port| json!({"ports": [{"port": port}]})).collect());
    cluster.api.has_event(("NetworkPolicy", "vault"), "RulesRefused", "limit of 2000 rules");
    allow("other", vec![json!({"from": [{"podSelector": app("client")}]})]);
    for _ in ["at first", "after a restart"] {
        stranger.becomes_blocked(Tcp, other.at(V4, PORT), (&client, other.at(V4, PORT)));
        client.is_blocked(Tcp, vault.at(V4, PORT), (&node, vault.at(V4, PORT)));
        assert!(
            node.run(&format!("explain {} --from default/client", vault.at(V4, PORT))).unwrap().contains("refused")
        );
        assert_eq!(
            (&node.status()["refused"][0]["name"], node.metric("nodeweir_policy_refusals_total")),
            (&json!("default/vault"), 1.0)
        );
        node.start(Proxy::Nodeweir, &["--network-policy"]);
    }
    allow("vault", vec![json!({})]);
    stranger.reaches(Tcp, vault.at(V4, PORT), &["vault"]);
    assert_eq!(node.metric("nodeweir_refused_objects"), 0.0);
}

#[test]
fn a_flood_of_connections_takes_few_descriptors_and_keeps_no_probe_out() {
    allow_many_files();
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--metrics-bind-address=0.0.0.0:10249"]);
    let flooder = node.pod("flooder");
    let balancer = cluster.host("balancer", Subnet::Near);
    let local = json!({"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}});
    let check = cluster.service("web", local, &[&flooder]).number("/spec/healthCheckNodePort");
    let targets = [10256, 10249, check].map(|port| node.at(V4, port));
    let answers = |client: &Host, to| client.get(to, "/healthz").is_some_and(|reply| reply.status == 200);
    eventually("all three listen", || targets.iter().all(|&to| answers(&balancer, to)));
    let descriptors = node.metric("process_open_fds");
    let memory = node.agent().memory("VmRSS");

    // These have connected, and are slow to ask.
    let slow = targets.map(|to| balancer.enter(|| TcpStream::connect(to)).unwrap());
    let mut held = Vec::new();
    let head = format!("GET /healthz HTTP/1.1\r\nPadding: {}", "x".repeat(15_000));
    for (round, &to) in targets.iter().cycle().take(3600).enumerate() {
        // Some come from the probe's own address.
        let mut stream =
            if round % 100 < 3 { &node.host } else { &flooder.host }.enter(|| TcpStream::connect(to)).unwrap();
        let _ = stream.write_all(head.as_bytes());
        held.push(stream);
        assert!(round % 100 != 0 || targets.iter().all(|&to| answers(&node, to) && answers(&balancer, to)));
    }
    // An evicted connection closes a moment after its successor is accepted.
    assert!(node.metric("process_open_fds") <= descriptors + 128.0 + 128.0 + 512.0 + 32.0);
    assert!(node.agent().memory("VmRSS") < memory + 40 * 1024);
    for mut stream in slow {
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(stream).unwrap().contains("200 OK"));
    }
}
