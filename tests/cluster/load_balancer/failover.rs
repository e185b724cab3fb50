//! Nodes and agents that die, are cut off, and come back. The benchmark has the times.

use std::time::Duration;

use nix::sys::signal::Signal;
use nodeweir_lab::*;

use super::{FLAGS, holder, is_served_by, move_to, shows, start};

#[test]
fn an_address_moves_only_when_its_node_is_lost_and_needs_no_api_server() {
    let (cluster, controller) = start();
    let relay = ApiRelay::start(&cluster);
    let mut nodes = ["a", "b"].map(|name| {
        let mut node = cluster.idle_node(name, Subnet::Near);
        node.kubeconfig = relay.kubeconfig();
        node.start(Proxy::Nodeweir, &FLAGS);
        node
    });
    let backend = cluster.node("backend", Proxy::Nodeweir);
    let pod = backend.pod("web");
    let client = cluster.host("client", Subnet::Near);
    let frontends = cluster.balancer("web", json!({}), &[&pod]).frontends();
    drop(controller);
    move_to(&cluster, 0, &nodes, &frontends);
    is_served_by(&nodes[0], &nodes, &client, &frontends);
    let takeovers = |node: &Node| node.metric("nodeweir_floating_address_takeovers_total");
    let mut stages = Stages::default();

    stages.run("a restart moves nothing, and loses no connection", || {
        let flows = frontends.map(|to| BusyFlow::start(&client, Tcp, to));
        let traffic = Traffic::start(&client, Tcp, &frontends);
        let before = takeovers(&nodes[1]);
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            nodes[0].agent().signal(signal);
            shows(&nodes[1], &frontends, json!({"answerer": "node-without-agent", "node": "a"}));
            client.ip("neighbour flush dev eth0");
            traffic.advance();
            nodes[0].start(Proxy::Nodeweir, &FLAGS);
            shows(&nodes[1], &frontends, json!({"answerer": "other-node", "node": "a"}));
        }
        traffic.finish_unharmed();
        flows.iter().for_each(|flow| assert_eq!(flow.outcomes(), ["web"]));
        assert_eq!([takeovers(&nodes[0]), takeovers(&nodes[1])], [0.0, before]);
    });
    stages.run("a cut cable, with no request to the API server", || {
        relay.take_requests();
        cluster.set_port(&nodes[0], "down");
        is_served_by(&nodes[1], &nodes, &client, &frontends);
        let requests = relay.take_other_requests();
        assert!(requests.iter().all(|it| it.contains("/nodes")), "{requests:?}");
        cluster.set_port(&nodes[0], "up");
        shows(&nodes[0], &frontends, json!({"answerer": "other-node", "node": "b"}));
        is_served_by(&nodes[1], &nodes, &client, &frontends);
    });
    stages.run("partitions while the API server is away", || {
        cluster.api.restart(&cluster, || {
            for (lost, heir) in [(1, 0), (0, 1)] {
                cluster.set_port(&nodes[lost], "nomaster");
                is_served_by(&nodes[heir], &nodes[heir..=heir], &client, &frontends);
                cluster.set_port(&nodes[lost], "master br10");
                // A node that is back listens for 600 ms, and gives what it takes meanwhile to a returning holder.
                throughout(Duration::from_secs(1), || is_served_by(&nodes[heir], &nodes, &client, &frontends));
            }
        });
    });
    let is_silenced = |nodes: &[Node], silent: usize| {
        // With the other node's port shut, only the silenced one could answer.
        cluster.set_port(&nodes[1 - silent], "nomaster");
        client.ip("neighbour flush dev eth0");
        for (family, to) in [V4, V6].into_iter().zip(frontends) {
            client.is_blocked(Udp, to, (&nodes[silent], pod.at(family, PORT)));
            assert_eq!(client.neighbour(to.ip()), "");
        }
        cluster.set_port(&nodes[1 - silent], "master br10");
    };
    stages.run("a node that comes back without its agent stops answering", || {
        nodes[1].agent = None;
        cluster.set_port(&nodes[1], "nomaster");
        is_served_by(&nodes[0], &nodes[..1], &client, &frontends);
        cluster.set_port(&nodes[1], "master br10");
        for (family, to) in ["arp", "ip6"].into_iter().zip(frontends) {
            let evicted = || nodes[1].sh(&format!("nft list set {family} nodeweir-floating evicted"));
            eventually("it is evicted", || evicted().contains(&to.ip().to_string()));
        }
        is_silenced(&nodes, 1);
        nodes[1].start(Proxy::Nodeweir, &[FLAGS[0], "--floating-address-grace=1s"]);
        is_served_by(&nodes[0], &nodes, &client, &frontends);
    });
    stages.run("a node whose agent stays down is replaced", || {
        shows(&nodes[1], &frontends, json!({"answerer": "other-node", "node": "a"}));
        nodes[0].agent = None;
        is_served_by(&nodes[1], &nodes[1..], &client, &frontends);
        is_silenced(&nodes, 0);
        nodes[0].start(Proxy::Nodeweir, &FLAGS);
        assert_eq!(frontends.map(|to| holder(&nodes, to.ip())), [1, 1]);
    });
}
