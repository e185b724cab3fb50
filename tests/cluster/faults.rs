//! Faults on the node, each with traffic running.

use nix::sys::signal::Signal;
use nodeweir_lab::*;

const REPAIRS: &str = "nodeweir_table_repairs_total";
const FULL_SYNCS: &str = "kubeproxy_sync_full_proxy_rules_duration_seconds_count";

#[test]
fn a_killed_or_upgraded_agent_disturbs_nothing() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two, three] = ["client", "one", "two", "three"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&one, &two, &three]);
    let sticky = cluster.service("sticky", json!({"spec": {"sessionAffinity": "ClientIP"}}), &[&one, &two, &three]);
    eventually("it answers", || matches!(client.ask(Tcp, sticky.cluster_ip(V6)), Outcome::Answered(_)));

    let fresh = Traffic::start(&client, Tcp, &[web.cluster_ip(V4), web.cluster_ip(V6), web.node_port(&node, V4)]);
    let stuck = Traffic::start(&client, Tcp, &[sticky.cluster_ip(V4)]);
    let lasting = [Udp, Udp, Udp, Tcp]
        .map(|protocol| client.flow(protocol, web.cluster_ip(V4)))
        .map(|flow| Traffic::of(move || vec![flow.ask()]));
    // Other settings make the new agent write other rules, as a new version may.
    for (signal, flag) in
        [(Signal::SIGKILL, "-v=1"), (Signal::SIGTERM, "--masquerade-all"), (Signal::SIGKILL, "--proxy-mode=nftables")]
    {
        node.agent().signal(signal);
        node.agent.as_mut().unwrap().exit();
        fresh.advance();
        node.start(Proxy::Nodeweir, &[flag]);
    }
    fresh.finish_unharmed();
    for traffic in lasting.into_iter().chain([stuck]) {
        assert_eq!(traffic.finish_unharmed().outcomes.len(), 1, "it moved");
    }
}

#[test]
fn no_packet_is_lost_to_constant_change() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    // Sweeps of unused chains join in.
    node.start(Proxy::Nodeweir, &["--iptables-sync-period=200ms"]);
    let client = node.pod("client");
    let pods = ["one", "two", "three", "four"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &pods.each_ref());
    client.reaches(Tcp, web.cluster_ip(V6), &["one", "two", "three", "four"]);
    cluster.router.sh(
        "nft 'table ip spy { chain c { type filter hook prerouting priority 0; ip daddr 10.96.0.0/14 counter; }; }'",
    );

    let targets = [web.cluster_ip(V4), web.cluster_ip(V6), web.node_port(&node, V4)];
    let traffic = [Tcp, Udp].map(|protocol| Traffic::start(&client, protocol, &targets));
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..250 {
        let ready = random.u8(1..16);
        let state = |(bit, pod): (u8, &Pod)| {
            pod.endpoint(json!({"conditions": {"ready": ready >> bit & 1 == 1, "serving": true, "terminating": ready >> bit & 1 == 0}}))
        };
        web.set_slice("main", &(0..).zip(&pods).map(state).collect::<Vec<_>>());
        if round % 10 == 0 {
            web.patch(json!({"spec": {"sessionAffinity": if round % 40 == 0 { "ClientIP" } else { "None" }}}));
        }
    }
    for traffic in traffic {
        assert_eq!(traffic.finish_unharmed().outcomes.len(), 4);
    }
    assert!(cluster.router.sh("nft list table ip spy").contains("packets 0 "));
    assert_eq!(node.metric(FULL_SYNCS), 2.0);
}

#[test]
fn what_others_break_is_repaired_and_their_own_tables_are_ignored() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", dns::FLAG, "--lock-tables=false"]);
    let [client, pod] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let web = cluster.service("web", json!({}), &[&pod]);
    client.reaches(Tcp, web.cluster_ip(V6), &["web"]);
    // The table for DNS has rules only once something listens at the cache's address.
    let has_dns_rules = || node.sh("nft list table ip nodeweir-dns").contains("chain");
    assert!(!has_dns_rules());
    let _cache = node.enter(|| std::net::UdpSocket::bind((dns::cache_address(V4), 53))).unwrap();
    eventually("the agent has seen the cache", has_dns_rules);
    let whole = node.ruleset();
    let address = web.cluster_ip(V4).ip();

    let traffic = Traffic::start(&client, Tcp, &[web.cluster_ip(V4)]);
    let elements: Vec<_> = (0..5000).map(|number| number.to_string()).collect();
    let busy = format!("table ip busy {{ set s {{ type inet_service; elements = {{ {} }}; }}; }}", elements.join(","));
    node.sh(&format!("for _ in $(seq 50); do nft '{busy}'; nft delete table ip busy; done"));
    traffic.finish_unharmed();
    assert_eq!((node.metric(REPAIRS), node.metric(FULL_SYNCS)), (0.0, 2.0));

    for damage in [
        "flush ruleset".into(),
        "delete table ip nodeweir".into(),
        "delete table ip6 nodeweir-policy".into(),
        "flush table ip nodeweir-dns".into(),
        "add table ip nodeweir { flags dormant; }".into(),
        format!("delete element ip nodeweir addresses {{ {address} . tcp . 80 }}"),
        "insert rule ip nodeweir dispatch drop".into(),
        "add chain ip nodeweir-masquerade postrouting { policy drop; }".into(),
    ] {
        let repairs = node.metric(REPAIRS);
        node.sh(&format!("nft '{damage}'"));
        eventually(&format!("{damage:?} is undone"), || node.metric(REPAIRS) > repairs && node.ruleset() == whole);
        client.reaches(Tcp, web.cluster_ip(V4), &["web"]);
    }
}

/// The agent does not listen during a large commit of its own.
#[test]
fn a_flush_is_noticed_even_as_a_repair_begins() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--lock-tables=false"]);
    let large = cluster.service("large", json!({}), &[]);
    let endpoint = |number: u32| json!({"addresses": [std::net::Ipv4Addr::from_bits(0x0a80_0001 + number), format!("fd00:1::1:{number:x}")]});
    for part in 0..3 {
        large.set_slice(&part.to_string(), &(1000 * part..1000 * part + 1000).map(endpoint).collect::<Vec<_>>());
    }
    let tables = || node.sh("nft --terse list tables").lines().count();
    let all = tables();
    for delay in (40..120).step_by(4) {
        eventually_eq(tables, all);
        node.sh(&format!("nft delete table ip nodeweir; sleep 0.{delay:03}; nft flush ruleset"));
    }
    eventually_eq(tables, all);
}

#[test]
fn commits_to_other_tables_cause_no_reload_of_large_ones() {
    let cluster = Cluster::start();
    let flags = ["--network-policy", "--lock-tables=false"];
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &flags);
    let [client, pod] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let large = cluster.service("large", json!({}), &[]);
    let web = cluster.service("web", json!({}), &[]);
    let endpoint = |number: u32| json!({"addresses": [std::net::Ipv4Addr::from_bits(0x0a80_0001 + number), format!("fd00:1::1:{number:x}")]});
    let fill = |first: u32| {
        (0..8).for_each(|part| {
            large.set_slice(&part.to_string(), &(first + 1000 * part..).take(1000).map(endpoint).collect::<Vec<_>>())
        })
    };
    fill(0);
    let from = [policy::blocks(0, 10_000), vec![json!({"podSelector": {}})]].concat();
    cluster.api.apply(&policy::policy("default", "large", json!({"ingress": [{"from": from}]})));

    let script = "for _ in $(seq 100000); do nft add table ip busy; nft delete table ip busy; done";
    let _busy = node.spawn("busy", node.command("sh").args(["-c", script]));
    node.start(Proxy::Nodeweir, &flags);
    fill(10_000);
    web.set_pods(&[&pod]);
    client.reaches(Tcp, web.cluster_ip(V6), &["web"]);
    assert_eq!((node.metric(REPAIRS), node.metric(FULL_SYNCS)), (0.0, 2.0));
    assert_eq!(node.agent().lines_with("wrote all policies").len(), 2);
}

#[test]
fn a_service_beyond_the_limits_keeps_its_rules_and_blocks_no_other() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let other = cluster.service("other", json!({}), &[&one]);
    let ports = Vec::from_iter((80..100).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let huge = cluster.service("huge", json!({"spec": {"ports": ports}}), &[&one]);
    let many = |part: u32| -> Vec<_> {
        (0..1000)
            .map(|it| json!({"addresses": [std::net::Ipv4Addr::from_bits(0x0a80_0001 + 1000 * part + it)]}))
            .collect()
    };
    client.reaches(Tcp, huge.cluster_ip(V4), &["one"]);
    (0..5).for_each(|part| huge.set_slice(&part.to_string(), &many(part)));
    huge.patch(json!({"spec": {"sessionAffinity": "ClientIP"}}));
    let line = node.agent().logs("keeps its last good rules");
    assert!(line.contains("default/huge") && line.contains("elements, and the limit is 200000"), "{line}");
    assert!(node.run("explain default/huge").unwrap().contains("NOT IN THE KERNEL"));

    other.set_pods(&[&two]);
    client.reaches(Tcp, other.cluster_ip(V4), &["two"]);
    huge.patch(json!({"spec": {"sessionAffinity": "None"}}));
    (0..5).for_each(|part| huge.set_slice(&part.to_string(), &[]));
    client.reaches(Tcp, huge.cluster_ip(V4), &["one"]);
}

#[test]
fn a_repair_does_not_wait_for_the_minimum_sync_period() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pod = node.pod("web");
    let web = cluster.service("web", json!({}), &[&pod]);
    node.start(Proxy::Nodeweir, &["--iptables-sync-period=1h", "--iptables-min-sync-period=1h", "--lock-tables=false"]);
    node.sh("nft delete table ip nodeweir");
    client.reaches(Tcp, web.cluster_ip(V4), &["web"]);
}
