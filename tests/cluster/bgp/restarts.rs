//! What a router does while an agent or the API server is away, and when a node dies.

use std::time::Duration;

use nix::sys::signal::Signal;
use nodeweir_lab::bgp::{Neighbour, PEERS, ROUTER_ASN, Router};
use nodeweir_lab::*;

use super::{FLAGS, ips, shows, start};

/// Keeps the traffic going for a time in which a timer must not fire.
fn outlast(time: Duration, traffic: &Traffic) {
    throughout(time, || traffic.advance());
}

#[track_caller]
fn has_seen_no_change(monitor: &Process) {
    assert_eq!([monitor.lines_with("203.0.113."), monitor.lines_with("2001:db8:77:")].concat(), [""; 0]);
}

#[test]
fn with_bfd_a_planned_restart_loses_nothing_and_a_dead_node_is_dropped() {
    let (cluster, _controller, client) = start();
    let router = Router::of_the_manual(&cluster.router);
    let mut nodes = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    // The agent must open it for BFD.
    nodes[1].sh("iptables -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
                 iptables -A INPUT -i lo -j ACCEPT; iptables -P INPUT DROP");
    let web = nodes[0].pod("web");
    let service = cluster.balancer("web", json!({}), &[&web]);
    let frontends = service.frontends();
    // Only BFD can end a session within the test's patience.
    cluster.peer("top", json!({"bfd": true, "holdTime": "10m"}));
    let is_up = |node: &Node| shows(node, "top", json!({"state": "established", "bfd": "up", "prefixes": 2}));
    nodes.iter().for_each(is_up);
    router.routes(ips(frontends), &[&nodes[0], &nodes[1]]);
    let mut stages = Stages::default();

    stages.run("restarts, and a change of settings", || {
        let monitor = router.monitor();
        let traffic = Traffic::start(&client, Tcp, &frontends);
        let open = frontends.map(|to| client.flow(Tcp, to));
        for downtime in [Duration::from_secs(3), Duration::ZERO] {
            nodes[1].stop_agent();
            outlast(downtime, &traffic);
            nodes[1].start(Proxy::Nodeweir, &FLAGS);
            is_up(&nodes[1]);
        }
        cluster.peer("top", json!({"bfd": true, "holdTime": "9m", "ebgpMultiHop": true}));
        outlast(Duration::from_secs(2), &traffic);
        nodes.iter().for_each(is_up);
        traffic.finish_unharmed();
        assert_eq!(open.map(|flow| flow.ask().label()), ["web"; 2]);
        has_seen_no_change(&monitor);
    });
    stages.run("a node that shuts down leaves at once", || {
        cluster.api.patch(&format!("{PEERS}/top"), json!({"spec": {"advertisePodRanges": true}}));
        shows(&nodes[1], "top", json!({"prefixes": 4}));
        let set_ready = |condition: Value| {
            cluster.api.patch("/api/v1/nodes/b/status", json!({"status": {"conditions": [condition]}}));
        };
        set_ready(json!({"type": "Ready", "status": "False", "message": "node is shutting down"}));
        router.routes(ips(frontends), &[&nodes[0]]);
        shows(&nodes[1], "top", json!({"prefixes": 2}));
        let has_left = |node: &Node| node.ranges.iter().all(|range| router.next_hops(range).is_empty());
        nodes[1].stop_agent();
        eventually("its pod ranges are gone", || has_left(&nodes[1]));
        set_ready(json!({"type": "Ready", "status": "True"}));
        nodes[1].start(Proxy::Nodeweir, &FLAGS);
        router.routes(ips(frontends), &[&nodes[0], &nodes[1]]);

        // As systemd stops a container of which no kubelet has warned.
        [Signal::SIGTERM, Signal::SIGCONT].into_iter().for_each(|signal| nodes[1].agent().signal(signal));
        nodes[1].agent.take().unwrap().exit();
        router.routes(ips(frontends), &[&nodes[0]]);
        eventually("its pod ranges are gone", || has_left(&nodes[1]));
        cluster.api.patch(&format!("{PEERS}/top"), json!({"spec": {"advertisePodRanges": false}}));
        nodes[1].start(Proxy::Nodeweir, &FLAGS);
        is_up(&nodes[1]);
    });
    stages.run("a restarted node dies", || {
        nodes[1].stop_agent();
        nodes[1].start(Proxy::Nodeweir, &FLAGS);
        is_up(&nodes[1]);
        router.routes(ips(frontends), &[&nodes[0], &nodes[1]]);
        cluster.set_port(&nodes[1], "nomaster");
        router.routes(ips(frontends), &[&nodes[0]]);
        Traffic::start(&client, Tcp, &frontends).finish_unharmed();
        shows(&nodes[1], "top", json!({"state": "connecting", "bfd": "down", "prefixes": 0}));
        assert_eq!(nodes[1].metric("nodeweir_bgp_session_losses"), 1.0);
    });
}

#[test]
fn routes_outlast_a_crash_and_the_api_servers_absence_but_not_the_restart_time() {
    let (cluster, _controller, client) = start();
    let relay = ApiRelay::start(&cluster);
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.kubeconfig = relay.kubeconfig();
    node.start(Proxy::Nodeweir, &FLAGS);
    let neighbour = Neighbour { password: Some("secret"), ..Neighbour::at(node.address(V4)) };
    let router = Router::start(&cluster.router, ROUTER_ASN, &[neighbour]);
    let web = node.pod("web");
    let [kept, deleted] = ["kept", "deleted"].map(|name| cluster.balancer(name, json!({}), &[&web]));
    let [frontends, stale] = [&kept, &deleted].map(Service::frontends);
    cluster.set_password("nodeweir-bgp", "secret");
    cluster.peer("top", json!({"passwordSecret": {"name": "nodeweir-bgp"}}));
    router.routes(ips(frontends).into_iter().chain(ips(stale)), &[&node]);
    let memory = node.folder("state-dir").join("bgp-v1.json");
    let restart_time = Duration::from_secs(10);
    let brief = ["--pod-network", "--load-balancer", "--bgp-restart-time=10s"];
    let traffic = Traffic::start(&client, Tcp, &frontends);
    let mut stages = Stages::default();

    stages.run("End-of-RIB waits for the lists", || {
        let monitor = router.monitor();
        eventually("the plan is stored", || std::fs::read_to_string(&memory).is_ok_and(|it| it.contains("/128")));
        node.agent = None;
        deleted.delete();
        // As if the agent had died before it could store its last routes.
        let stored = serde_json::from_slice(&std::fs::read(&memory).unwrap()).unwrap();
        std::fs::write(&memory, merge(stored, json!({"addresses": []})).to_string()).unwrap();
        relay.hold("endpointslices");
        node.spawn_agent(&brief);
        node.agent().logs("the BGP session is established");
        outlast(Duration::from_secs(2), &traffic);
        has_seen_no_change(&monitor);
        relay.release();
        router.routes(ips(stale), &[]);
    });
    stages.run("a recalled route goes with its rules, even while another list is missing", || {
        let service = cluster.balancer("brief", json!({}), &[&web]);
        let addresses = ips(service.frontends());
        router.routes(addresses, &[&node]);
        node.stop_agent();
        service.delete();
        relay.hold("addresspools");
        node.spawn_agent(&["--pod-network", "--load-balancer"]);
        node.agent().logs("the BGP session is established");
        shows(&node, "top", json!({"state": "established", "prefixes": 2}));
        relay.release();
        router.routes(addresses, &[]);
        node.start_agent(&brief);
        shows(&node, "top", json!({"state": "established"}));
    });
    stages.run("a crash while the API server is away", || {
        eventually("the plan is stored", || std::fs::read_to_string(&memory).is_ok_and(|it| it.contains("/128")));
        let monitor = router.monitor();
        cluster.api.restart(&cluster, || {
            outlast(Duration::from_secs(1), &traffic);
            node.spawn_agent(&brief);
            outlast(restart_time + Duration::from_secs(2), &traffic);
            shows(&node, "top", json!({"state": "established", "prefixes": 2}));
        });
        // The agent would take up to a minute to try the server again.
        node.start_agent(&brief);
        shows(&node, "top", json!({"state": "established", "prefixes": 2}));
        has_seen_no_change(&monitor);
        traffic.finish_unharmed();
    });
    stages.run("an agent that stays down, and comes back to no rules", || {
        node.stop_agent();
        node.sh("nft flush ruleset");
        router.routes(ips(frontends), &[]);
        relay.hold("endpointslices");
        node.spawn_agent(&brief);
        eventually("the agent runs", || node.run("status").is_ok());
        assert_eq!(node.status()["bgpSessions"], json!([]));
        relay.release();
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));
    });
}
