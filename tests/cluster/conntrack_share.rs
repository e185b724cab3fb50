//! No pod takes the whole conntrack table, or leaves entries behind.

use std::net::SocketAddr;

use nodeweir_lab::*;

/// What the agent takes for the table's size. The real one belongs to the machine.
fn set_size(node: &Node, size: usize) {
    node.sh(&format!(
        "echo {size} >/run/lab/size
         nsenter --mount --target {} mount --bind /run/lab/size /proc/sys/net/netfilter/nf_conntrack_max",
        node.agent().id()
    ));
}

fn entries_of(node: &Node, pod: &Host) -> usize {
    let table = node.sh("conntrack -L -f ipv4 2>/dev/null; conntrack -L -f ipv6 2>/dev/null");
    let sources: Vec<_> = pod.addresses.iter().map(|ip| format!("src={ip} ")).collect();
    table.lines().filter(|line| sources.iter().any(|source| line.contains(source))).count()
}

/// Opens a flow to each port, in both families.
fn scan(from: &Host, to: &Host, ports: std::ops::Range<u16>) {
    for family in Family::ALL {
        let socket = from.udp(family);
        ports.clone().for_each(|port| _ = socket.send_to(b"scan", SocketAddr::new(to.address(family), port)));
    }
}

#[test]
fn a_pod_gets_most_of_an_idle_table_but_not_all_and_its_entries_go_at_del() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--conntrack-udp-timeout=10m"]);
    let [greedy, quiet, web] = ["greedy", "quiet", "web"].map(|name| node.pod(name));
    set_size(&node, 8000);
    let lasting = greedy.flow(Tcp, web.at(V4, PORT));

    // Two thirds of the table are within its share.
    scan(&greedy, &web, 10_000..12_700);
    assert!(entries_of(&node, &greedy) > 5400);
    assert_eq!(greedy.ask(Tcp, web.at(V6, PORT)).label(), "web");
    assert_eq!(node.status()["features"]["pod-conntrack"]["state"], "Ready");

    scan(&greedy, &web, 13_000..13_500);
    greedy.becomes_blocked(Tcp, web.at(V6, PORT), (&quiet, web.at(V6, PORT)));
    let sink = web.sink(4000);
    Flood::start(&greedy, &Family::ALL.map(|family| web.at(family, 4000))).advance();
    sink.got_nothing();
    scan(&greedy, &web, 14_000..18_000);
    assert!(entries_of(&node, &greedy) < 6500);
    assert_eq!(lasting.ask().label(), "web");
    assert_eq!(quiet.ask(Tcp, greedy.at(V4, PORT)).label(), "greedy");

    let problem = node.status()["features"]["pod-conntrack"]["lastError"].take();
    assert!(problem.as_str().unwrap().contains("default/greedy"), "{problem}");
    let refused = r#"nodeweir_dropped_packets_total{namespace="default",direction="egress",reason="conntrack-share"}"#;
    eventually("the drops are counted", || node.metric(refused) > 8000.0);
    node.records(json!({"cause": "conntrack-share"}));

    let gone = greedy.host.clone();
    greedy.remove();
    eventually_eq(|| entries_of(&node, &gone), 0);
    eventually_eq(|| node.status()["features"]["pod-conntrack"]["state"].take(), "Ready");
}

#[test]
fn a_pod_loses_no_connection_to_ended_ones_and_none_of_its_own_to_a_flood() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [web, db] = ["web", "db"].map(|name| node.pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    outside.ip(&format!("route add {} via {}", node.ranges[0], node.address(V4)));
    set_size(&node, 400);
    let is_served = |client: &Host, server: &Pod| assert_eq!(client.ask(Tcp, server.at(V4, PORT)).label(), server.name);

    for _ in 0..3 {
        (0..350).for_each(|_| is_served(&web, &db));
        eventually("the ended connections go", || entries_of(&node, &web) < 300);
    }
    let socket = outside.udp(V4);
    (10_000..11_000).for_each(|port| _ = socket.send_to(b"scan", web.at(V4, port)));
    let synced = || node.status()["features"]["pod-conntrack"]["lastSync"].take();
    let before = synced();
    eventually("the agent has looked", || synced() != before);
    is_served(&outside, &web);
    node.sh("conntrack -F");

    let _open: Vec<_> = (0..330).filter_map(|_| outside.try_flow(Tcp, web.at(V4, PORT)).ok()).collect();
    outside.becomes_blocked(Tcp, web.at(V4, PORT), (&outside, db.at(V4, PORT)));
    is_served(&web, &db);
    is_served(&db, &web);
    is_served(&node, &web);
}

#[test]
fn the_entries_of_a_pod_that_went_without_an_agent_go_when_one_starts() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--conntrack-udp-timeout=10m"]);
    let [leaving, staying, web] = ["leaving", "staying", "web"].map(|name| node.pod(name));
    [&leaving, &staying].into_iter().for_each(|pod| scan(pod, &web, 10_000..10_050));
    node.agent = None;
    let gone = leaving.host.clone();
    leaving.remove();
    assert_eq!(entries_of(&node, &gone), 100);
    node.start(Proxy::Nodeweir, &[]);
    eventually_eq(|| [entries_of(&node, &gone), entries_of(&node, &staying)], [0, 100]);
}
