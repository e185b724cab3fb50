//! Every feature at once, for each kernel and Kubernetes version of the matrix.
//!
//! It is one test in stages, since agents and servers are slow to start under emulation.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nix::sys::signal::Signal;
use nodeweir_lab::nics::Runtime;
use nodeweir_lab::policy::{app, audited, cluster_policy, everywhere, pods, policy};
use nodeweir_lab::*;

use crate::fast_path;

#[test]
fn every_feature_works_with_the_stock_manifest() {
    let cluster = Cluster::with_cluster_policies();
    let flags = stock_flags();
    let mut flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));
    let outside = cluster.host("outside", Subnet::Far);
    let storage = connect_storage(&a);
    let runtime = Runtime::serve(&a.folder("nri.sock"));
    start([&mut a, &mut b], &flags);
    let [client, near] = ["default/client", "default/near"].map(|name| cluster.pod(&a, name, json!({})));
    let far = cluster.pod(&b, "default/far", json!({}));

    let mut stages = Stages::default();
    stages.run("routed pods", || pods_connect(&a, &client, &far, Underlay::Routed));
    stages.run("masquerading", || pods_are_masqueraded(&a, &client, &outside));
    [&a, &b].into_iter().for_each(fast_path::count_stack);
    stages.run("the fast path", || flows_are_cached(&cluster, "routed", [&a, &b], &client, &far));
    stages.run("host ports", || host_ports_work(&cluster, &a, &outside));
    stages.run("Services", || services_work(&cluster, &a, [&client, &near, &far], &outside));
    cluster.allow_load_balancers();
    let controller = cluster.controller(&[]);
    stages.run("load balancers", || an_address_floats(&cluster, [&a, &b], &near, &outside));
    stages.run("BGP", || an_address_is_routed(&cluster, &a, &near, &outside));
    drop(controller);
    stages.run("egress addresses", || pods_get_an_egress_address(&cluster, [&a, &b], &outside));
    stages.run("DNS", || dns_fails_over(&cluster, &a, &client, &far));
    stages.run("names in policies", || names_open_addresses(&cluster, &a, [&client, &near, &far], &outside));
    stages.run("policies", || policies_hold(&cluster, &b, [&client, &near, &far]));
    stages.run("flow records", || flows_are_recorded(&cluster, &a, &client, &near));
    stages.run("secondary NICs", || {
        if devices_are_offered(&cluster, &a) {
            claimed_nics_work(&cluster, &a, &runtime, &storage);
        }
    });
    // Under emulation the API server can be late enough to count as stale for a moment.
    stages.run("doctor", || drop(within(Duration::from_secs(20), || a.run("doctor"))));

    // The agents also take over their own tables and programs here.
    flags.push("--underlay=vxlan");
    start([&mut a, &mut b], &flags);
    stages.run("tunnelled pods", || {
        pods_connect(&a, &client, &far, Underlay::Vxlan);
        eventually_eq(|| a.finding("reachability")["result"].take(), "ok");
    });
    fast_path::count_stack(&b);
    stages.run("the fast path in the tunnel", || flows_are_cached(&cluster, "wrapped", [&a, &b], &client, &far));
    a.sh("nft delete table inet tally");
    let web = cluster.service("tunnelled", json!({"spec": {"type": "NodePort"}}), &[&far]);
    stages.run("a node port through the tunnel", || {
        for family in Family::ALL {
            outside.is_seen_as(Tcp, web.node_port(&a, family), &far, a.gateway(family));
        }
    });

    a.agent = None;
    stages.run("cleanup", || {
        a.run("cleanup --leases").unwrap();
        let remains = a.sh("nft list tables; ip -brief link | cut -d' ' -f1 | cut -d@ -f1 | sort");
        assert_eq!(remains, "ens1\nens2\neth0\nlo");
        assert_eq!(outside.ask(Tcp, web.node_port(&a, V4)), Outcome::Refused);
        let left = a.run("cleanup").unwrap();
        assert!(left.lines().count() == 1 && left.starts_with("kept ") && left.contains("/loopback, "), "{left}");
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Underlay {
    Routed,
    Vxlan,
}

/// Without the node's name and folders, which the lab sets, and with a DNS cache for both families.
fn stock_flags() -> Vec<String> {
    let manifest = std::fs::read_to_string(project().join("deploy/nodeweir.yaml")).unwrap();
    let objects = serde_saphyr::from_multiple::<Value>(&manifest).unwrap();
    let arguments = objects.iter().find_map(|object| object.pointer("/spec/template/spec/containers/0/args")).unwrap();
    let flags = arguments.as_array().unwrap()[1..].iter().map(|flag| flag.as_str().unwrap());
    let flags = flags.filter(|flag| !flag.contains("=/") && !flag.contains("$("));
    flags.map(|flag| if dns::FLAG.starts_with(flag) { dns::FLAG } else { flag }.into()).collect()
}

fn start(nodes: [&mut Node; 2], flags: &[&str]) {
    nodes.into_iter().for_each(|node| node.start_agent(flags));
}

fn each_way() -> impl Iterator<Item = (Family, Protocol)> {
    Family::ALL.into_iter().flat_map(|family| PROTOCOLS.map(|protocol| (family, protocol)))
}

fn pods_connect(node: &Node, client: &Pod, server: &Pod, underlay: Underlay) {
    let tunnelled = underlay == Underlay::Vxlan;
    for (family, protocol) in each_way() {
        eventually_eq(|| node.ip(&format!("route get {}", server.address(family))).contains("nodeweir-vx"), tunnelled);
        client.is_seen_as(protocol, server.at(family, PORT), server, client.address(family));
        server.is_seen_as(protocol, client.at(family, PORT), client, server.address(family));
    }
    for family in Family::ALL {
        assert_eq!(client.flow(Tcp, server.at(family, PORT)).ask_with(50_000).label(), server.name);
    }
}

fn pods_are_masqueraded(node: &Node, client: &Pod, outside: &Host) {
    let _server = outside.serve(PORT);
    for (family, protocol) in each_way() {
        client.is_seen_as(protocol, outside.at(family, PORT), outside, node.address(family));
    }
}

fn flows_are_cached(cluster: &Cluster, name: &str, nodes: [&Node; 2], client: &Pod, server: &Pod) {
    let service = cluster.service(name, json!({}), &[server]);
    for (family, protocol) in each_way().filter(|&(_, protocol)| protocol != Sctp) {
        let flow = fast_path::cached_flow(client, protocol, service.cluster_ip(family), server, &nodes);
        // Before Linux 6.3, only the tunnel's device can take IPv6 out of IPv4.
        let chains = if family == V4 { ["wrapped", "unwrapped"] } else { ["wrapped"; 2] };
        fast_path::bypasses(&flow, server, &chains.map(|chain| (nodes[0], chain)));
        // The first datagram may only teach its sender the tunnel's MTU.
        eventually_eq(|| flow.ask_with(20_000).label(), &*server.name);
    }
}

/// It ends with the addresses on the first node, and the pod is there too.
fn an_address_floats(cluster: &Cluster, [a, b]: [&Node; 2], pod: &Pod, outside: &Host) {
    let on = |node: &Node| json!({"nodeSelector": {"matchLabels": {"topology.kubernetes.io/zone": format!("zone-{}", node.name)}}});
    cluster.pool("near", &load_balancer::NEAR_RANGES, on(b));
    let frontends = cluster.balancer("public", json!({}), &[pod]).frontends();
    for (family, to) in Family::ALL.into_iter().zip(frontends) {
        outside.is_seen_as(Tcp, to, pod, b.address(family));
    }
    cluster.pool("near", &load_balancer::NEAR_RANGES, on(a));
    for (family, to) in Family::ALL.into_iter().zip(frontends) {
        outside.is_seen_as(Tcp, to, pod, a.gateway(family));
        outside.reaches(Tcp, (to.ip(), 10256).into(), &["refused"]);
    }
}

fn an_address_is_routed(cluster: &Cluster, node: &Node, pod: &Pod, outside: &Host) {
    let neighbour = bgp::Neighbour { password: Some("secret"), uses_bfd: true, ..bgp::Neighbour::at(node.address(V6)) };
    let router = bgp::Router::start(&cluster.router, bgp::ROUTER_ASN, &[neighbour]);
    cluster.pool("routed", &bgp::ROUTED_RANGES, json!({"announce": ["BGP"]}));
    let from_pool = json!({"metadata": {"annotations": {"nodeweir.io/address-pool": "routed"}}});
    let frontends = cluster.balancer("routed", from_pool, &[pod]).frontends();
    cluster.set_password("nodeweir-bgp", "secret");
    let spec =
        json!({"peerAddress": cluster.router.address(V6), "passwordSecret": {"name": "nodeweir-bgp"}, "bfd": true});
    cluster.peer("top", spec);
    for (family, to) in Family::ALL.into_iter().zip(frontends) {
        outside.is_seen_as(Tcp, to, pod, node.gateway(family));
        outside.reaches(Tcp, (to.ip(), 10256).into(), &["refused"]);
    }
    eventually_eq(|| node.metric("nodeweir_bgp_bfd_up"), 1.0);
    cluster.api.delete(&format!("{}/top", bgp::PEERS));
    router.routes(frontends.map(|to| to.ip()), &[]);
}

fn pods_get_an_egress_address(cluster: &Cluster, [node, gateway]: [&Node; 2], outside: &Host) {
    let addresses = egress::near_addresses(230);
    cluster.egress_address("shop", &addresses, egress::on_nodes(&[&gateway.name]));
    let pod = cluster.pod(node, "shop/steered", json!({}));
    let _server = outside.serve(PORT);
    for (family, protocol) in each_way() {
        pod.is_seen_as(protocol, outside.at(family, PORT), outside, addresses[family as usize]);
    }
    gateway.sh("nft list ruleset");
}

fn host_ports_work(cluster: &Cluster, node: &Node, outside: &Host) {
    let mappings = PROTOCOLS.map(|it| json!({"hostPort": 81, "containerPort": PORT, "protocol": it.name()}));
    let pod = cluster.pod_with(node, "default/mapped", json!({}), json!({"portMappings": mappings}));
    for (family, protocol) in each_way() {
        outside.is_seen_as(protocol, node.at(family, 81), &pod, outside.address(family));
        pod.is_seen_as(protocol, node.at(family, 81), &pod, node.gateway(family));
    }
    assert_eq!(node.ask(Tcp, (V4.localhost(), 81).into()).label(), "mapped");
    pod.remove();
    assert_eq!(outside.ask(Tcp, node.at(V4, 81)), Outcome::Refused);
}

fn services_work(cluster: &Cluster, node: &Node, [client, near, far]: [&Pod; 3], outside: &Host) {
    let sticky = cluster.service("sticky", json!({"spec": {"sessionAffinity": "ClientIP"}}), &[near, far]);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[near, far]);
    for (family, protocol) in each_way() {
        client.reaches(protocol, web.cluster_ip(family), &["near", "far"]);
    }
    for family in Family::ALL {
        outside.reaches(Tcp, web.node_port(node, family), &["near", "far"]);
        node.reaches(Udp, web.cluster_ip(family), &["near", "far"]);
        near.reaches(Tcp, web.cluster_ip(family), &["near", "far"]);
        let chosen = Vec::from_iter(client.survey(Tcp, sticky.cluster_ip(family)));
        assert!(matches!(chosen[..], [Outcome::Answered(_)]), "{chosen:?}");
    }

    for scheduler in ["round-robin", "maglev"] {
        let annotated = json!({"metadata": {"annotations": {"nodeweir.io/scheduler": scheduler}}});
        let scheduled = cluster.service(scheduler, annotated, &[near, far]);
        each_way()
            .for_each(|(family, protocol)| client.reaches(protocol, scheduled.cluster_ip(family), &["near", "far"]));
    }
    crate::handshakes::retries_follow_the_service(cluster, node, [client, far, near]);

    // A UDP flow moves only when its conntrack entry is deleted.
    let flows = Family::ALL.map(|family| client.flow(Udp, web.cluster_ip(family)));
    for pod in [near, far] {
        web.set_pods(&[pod]);
        eventually_eq(|| flows.each_ref().map(|flow| flow.ask().label()), [&*pod.name; 2]);
    }
    web.set_pods(&[]);
    for (family, protocol) in each_way().filter(|&(_, protocol)| protocol != Sctp) {
        client.reaches(protocol, web.cluster_ip(family), &["refused"]);
        node.reaches(protocol, web.cluster_ip(family), &["refused"]);
    }
    sticky.delete();
    eventually("the deleted Service is gone", || {
        !matches!(client.ask(Tcp, sticky.cluster_ip(V4)), Outcome::Answered(_))
    });
    assert_eq!([near, far].map(|pod| client.ask(Tcp, pod.at(V4, PORT)).label()), ["near", "far"]);
}

fn dns_fails_over(cluster: &Cluster, node: &Node, client: &Pod, server: &Pod) {
    let (service, _server) = dns::start_cluster_dns(cluster, server);
    client.resolves_through(&service, "cluster");
    let cache = dns::start_cache(node, service.cluster_ip(V4));
    client.resolves_through(&service, "cache");
    // Before Linux 6.6, the program shares its hook with the rate limit.
    let limited =
        cluster.pod_with(node, "default/limited", json!({}), json!({"bandwidth": {"egressRate": 10_000_000}}));
    limited.resolves_through(&service, "cache");
    limited.remove();
    cache.signal(Signal::SIGSTOP);
    client.resolves_through(&service, "cluster");
    cache.signal(Signal::SIGCONT);
    client.resolves_through(&service, "cache");
    drop(cache);
    assert_eq!(client.who(Udp, service.cluster_ip(V4)), "cluster");
}

fn names_open_addresses(cluster: &Cluster, node: &Node, [client, free, server]: [&Pod; 3], outside: &Host) {
    let (service, _dns) = dns::start_cluster_dns_with(cluster, server, &dns::records("www.example.com", 600, outside));
    let _servers = [outside.serve(PORT), node.serve(PORT)];
    let egress = json!([
        {"action": "Accept", "to": [pods(&server.name), {"domainNames": ["*.example.com"]}]},
        {"action": "Deny", "to": [everywhere()]},
    ]);
    let enforced = cluster_policy("names", "Admin", 1, json!({"subject": pods(&client.name), "egress": egress}));
    let policies = [audited(merge(enforced.clone(), json!({"metadata": {"name": "trial"}}))), enforced];
    policies.iter().for_each(|policy| drop(cluster.api.apply(policy)));
    for (family, protocol) in [(V4, Udp), (V6, Tcp)] {
        let to = outside.at(family, PORT);
        [to, node.at(family, PORT)].into_iter().for_each(|to| client.becomes_blocked(Tcp, to, (free, to)));
        eventually("the name leads to an open address", || {
            let flow = client.try_flow(protocol, service.cluster_ip(family));
            flow.is_ok_and(|it| it.look_up("www.example.com", family).is_some())
                && client.ask(Tcp, to).label() == "outside"
        });
    }
    node.sh("nft list ruleset");
    policies.iter().for_each(|policy| cluster.api.delete(&Api::path(policy)));
    client.reaches(Tcp, node.at(V4, PORT), &[&node.name]);
}

/// `node` is the vault's.
fn policies_hold(cluster: &Cluster, node: &Node, [one, other, vault]: [&Pod; 3]) {
    let admit = |peers: Value| {
        let ports = PROTOCOLS.map(|it| json!({"protocol": it.name(), "port": PORT - 1, "endPort": PORT}));
        let spec = json!({"podSelector": app(&vault.name), "ingress": [{"from": peers, "ports": ports}]});
        cluster.api.apply(&policy("default", "vault", spec))
    };
    let admits_only = |friend: &Pod, stranger: &Pod| {
        for to in Family::ALL.map(|family| vault.at(family, PORT)) {
            friend.is_seen_as(Tcp, to, vault, friend.address(Family::of(to.ip())));
            stranger.becomes_blocked(Tcp, to, (friend, to));
        }
    };
    admit(json!([{"podSelector": app(&one.name)}]));
    admits_only(one, other);
    let changed = admit(other.addresses.iter().map(|&ip| json!({"ipBlock": {"cidr": IpNet::from(ip)}})).collect());
    admits_only(other, one);
    node.sh("nft flush ruleset");
    admits_only(other, one);
    cluster.api.delete(&Api::path(&changed));
    one.reaches(Tcp, vault.at(V4, PORT), &[&vault.name]);
}

fn flows_are_recorded(cluster: &Cluster, node: &Node, client: &Pod, server: &Pod) {
    let service = cluster.service("watched", json!({}), &[server]);
    let _follower = node.follow_flows("--pod default/none");
    let records = |verdict: &str| {
        for to in Family::ALL.map(|family| service.cluster_ip(family)) {
            eventually(&format!("a flow to {to} is {verdict}"), || {
                client.udp(Family::of(to.ip())).send_to(b"?", to).unwrap();
                let flows = node.flows(&format!("--verdict {verdict} --pod default/{}", server.name));
                flows.iter().any(|flow| flow["address"] == json!(to.ip()) && flow["service"] == "default/watched")
            });
        }
    };
    records("allowed");
    let closed = cluster.api.apply(&policy("default", "closed", json!({"podSelector": app(&server.name)})));
    records("dropped");
    Flood::start(client, &[service.cluster_ip(V4)]);
    let counted = r#"nodeweir_dropped_packets_total{namespace="default",direction="ingress",reason="policy"}"#;
    eventually("the flood is counted", || {
        node.metric(counted) >= 1000.0 && node.metric("nodeweir_flow_records_lost_total") > 0.0
    });
    node.sh("nft list ruleset");
    cluster.api.delete(&Api::path(&closed));
    client.reaches(Tcp, service.cluster_ip(V4), &[&server.name]);
}

/// Returns `false` for a Kubernetes without the API, where the driver waits.
fn devices_are_offered(cluster: &Cluster, node: &Node) -> bool {
    let slices = || cluster.api.send("GET", "/apis/resource.k8s.io/v1/resourceslices", "", "");
    if slices().is_ok() {
        let devices = || slices().unwrap().pointer("/items/0/spec/devices").and_then(Value::as_array).map(Vec::len);
        eventually_eq(devices, Some(2));
    } else {
        eventually_eq(|| node.status()["features"]["dra"]["state"].take(), "Waiting");
    }
    slices().is_ok()
}

/// `ens1` whole, and a macvlan on `ens2`. Both lead to `storage`.
fn claimed_nics_work(cluster: &Cluster, node: &Node, runtime: &Runtime, storage: &Host) {
    let device = |n, link, mode| {
        let class = json!({"mode": mode, "ranges": [format!("172.19.{n}.0/24")]});
        (link, class, json!({"interface": {"mtu": 1400, "addresses": [format!("172.19.{n}.2/24")]}}))
    };
    let claim = cluster.claim_of(node, "nics", &[device(1, "ens1", "move"), device(2, "ens2", "macvlan")]);
    within(Duration::from_secs(20), || node.prepare(&claim));
    let pod = Host::bare("nics");
    let _server = storage.serve(PORT);
    runtime.run(&pod);
    for n in 1..=2 {
        let [neighbour, granted, forged] = [1, 2, 3].map(|host| IpAddr::from([172, 19, n, host]));
        let to = (neighbour, 4000).into();
        let sink = storage.sink(4000);
        pod.is_seen_as(Tcp, (neighbour, PORT).into(), storage, granted);
        Flood::of(vec![(pod.forge(forged), to, b"forged".to_vec())]);
        sink.got_nothing();
        let _control = Flood::start(&pod, &[to]);
        sink.gets_some();
    }
    runtime.stop(&pod);
    eventually("the NIC is back", || node.try_sh("ip link show ens1").is_ok());
}

fn connect_storage(node: &Node) -> Host {
    let storage = Host::bare("storage");
    for n in 1..=2 {
        node.ip(&format!("link add ens{n} type veth peer name ens{n} netns storage"));
        storage.ip(&format!("link set ens{n} up\naddress add 172.19.{n}.1/24 dev ens{n}"));
    }
    storage
}
