//! Gateways and agents that die, restart or lose their tables. The benchmark has the times.

use std::net::IpAddr;
use std::time::Duration;

use nix::sys::signal::Signal;
use nodeweir_lab::bgp::{Neighbour, ROUTER_ASN, Router};
use nodeweir_lab::egress::{near_addresses, on_nodes};
use nodeweir_lab::*;

use super::{api_service, are_reset, cordon, has_condition, idle_connections, shows, start};

/// Without policy, whose own backstop and whose wait in ADD could hide a fault of ours.
const FLAGS: [&str; 2] = ["--egress-addresses", "--lock-tables=false"];

/// Drains the others for a moment.
fn move_to(cluster: &Cluster, gateway: &Node, others: &[&Node], addresses: &[IpAddr]) {
    others.iter().for_each(|node| cordon(cluster, node, true));
    shows(gateway, addresses, json!({"state": "this-node"}));
    others.iter().for_each(|node| cordon(cluster, node, false));
}

#[test]
fn a_floating_address_fails_over_and_never_leaks() {
    let (cluster, partner) = start();
    let [mut one, two] = ["one", "two"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    // It is not on the gateways' link, and so hears nothing of their election.
    let mut far = cluster.idle_node("far", Subnet::Far);
    far.start(Proxy::Nodeweir, &FLAGS);
    let shop = near_addresses(230);
    cluster.egress_address("shop", &shop, on_nodes(&["one", "two"]));
    move_to(&cluster, &one, &[&two], &shop);
    let web = cluster.pod(&far, "shop/web", json!({}));
    let local = cluster.pod(&one, "shop/local", json!({}));
    let streams = [(&web, 7001), (&local, 7002)].map(|(pod, port)| partner.stream_from(pod, port));
    let has_not_leaked = || streams.iter().for_each(|stream| stream.moves(&shop, &shop));
    has_not_leaked();
    let mut stages = Stages::default();

    stages.run("restarts lose no connection, and no pod starts meanwhile", || {
        let kinds = [(Tcp, V4), (Tcp, V6), (Udp, V4), (Udp, V6)];
        let flows = [&web, &local].map(|pod| kinds.map(|(by, it)| BusyFlow::start(pod, by, partner.at(it, PORT))));
        for (node, signal) in [(&mut one, Signal::SIGTERM), (&mut far, Signal::SIGKILL)] {
            node.agent().signal(signal);
            node.agent.as_mut().unwrap().exit();
            assert!(node.cni(&Host::bare(&format!("late-{}", node.name))).run("ADD").is_err());
            has_not_leaked();
            node.start(Proxy::Nodeweir, &FLAGS);
            shows(node, &shop, json!({"gateway": "one"}));
        }
        flows.iter().flatten().for_each(BusyFlow::advance);
        flows.iter().flatten().for_each(|flow| assert_eq!(flow.outcomes(), ["partner"]));
        has_not_leaked();
    });
    stages.run("flushes, with the agent and without it", || {
        let harms = ["flush ruleset", "delete table ip nodeweir-egress; delete table ip6 nodeweir-egress"];
        for harm in harms.repeat(3) {
            for node in [&far, &one] {
                node.sh(&format!("nft '{harm}'"));
                partner.sees(&web, &shop);
            }
        }
        has_not_leaked();
        for (place, node) in [&mut far, &mut one].into_iter().enumerate() {
            node.agent = None;
            for harm in harms.into_iter().rev() {
                node.sh(&format!("nft '{harm}'"));
                streams[..=place].iter().for_each(|stream| stream.moves(&shop, &[]));
            }
            node.start(Proxy::Nodeweir, &FLAGS);
            has_not_leaked();
        }
        far.sh("conntrack -F 2>/dev/null");
        one.sh("conntrack -F 2>/dev/null");
        has_not_leaked();
    });
    stages.run("a drain resets idle connections", || {
        move_to(&cluster, &one, &[&two], &shop);
        partner.sees(&web, &shop);
        let old = [&web, &local].map(|pod| idle_connections(pod, &partner));
        move_to(&cluster, &two, &[&one], &shop);
        old.into_iter().for_each(are_reset);
        [&web, &local].into_iter().for_each(|pod| partner.sees(pod, &shop));
        eventually_eq(|| cluster.egress_status("shop")["ipv4"]["gateway"].take(), "two");
        has_not_leaked();
    });
    stages.run("gateways die while the API server is away", || {
        cluster.api.restart(&cluster, || {
            for (lost, heir) in [(&two, "one"), (&one, "two")] {
                let old = idle_connections(&web, &partner);
                cluster.set_port(lost, "nomaster");
                are_reset(old);
                partner.sees(&web, &shop);
                shows(&far, &shop, json!({"gateway": heir}));
                cluster.set_port(lost, "master br10");
                partner.sees(&local, &shop);
                // A node that is back listens for 600 ms, and gives what it takes meanwhile to a returning holder.
                throughout(Duration::from_secs(1), || shows(&one, &shop, json!({"gateway": heir})));
                eventually_eq(|| lost.sh("ip neighbour show proxy; ip -6 neighbour show proxy"), "");
            }
        });
        has_not_leaked();
    });
    stages.run("with no gateway left, packets are dropped", || {
        [&one, &two].into_iter().for_each(|node| cluster.set_port(node, "nomaster"));
        streams[0].moves(&shop, &[]);
        far.finds("egress-addresses", "fault", &["shop", "does not answer"]);
        eventually_eq(|| far.metric("nodeweir_egress_addresses_unserved"), 2.0);
        streams[0].has_come_from(&[]);
        [&one, &two].into_iter().for_each(|node| cluster.set_port(node, "master br10"));
        has_not_leaked();
    });
    assert_eq!(partner.sources_of_errors(), shop.into());
}

#[test]
fn a_routed_address_has_one_gateway_which_the_nodes_elect() {
    let (cluster, partner) = start();
    let [mut one, two, worker] = ["one", "two", "worker"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let shop: [IpAddr; 2] = ["198.51.100.7", "2001:db8:7::7"].map(|text| text.parse().unwrap());
    cluster.egress_address("shop", &shop, merge(json!({"announce": ["BGP"]}), on_nodes(&["one", "two"])));
    let web = cluster.pod(&worker, "shop/web", json!({}));
    let stream = partner.stream_from(&web, 7001);
    let mut stages = Stages::default();

    stages.run("no node is elected without a router", || {
        has_condition(&cluster, "shop", ["Ready", "False", "no node is the gateway"]);
        stream.has_come_from(&[]);
        web.flow(Tcp, api_service(&cluster));
        worker.records(json!({"client": "shop/web", "cause": "no-gateway"}));
        let text = worker.run(&format!("explain --from shop/web {}", partner.at(V4, PORT))).unwrap();
        assert!(text.contains("EgressAddress shop drops it: no node is the gateway"), "{text}");
    });
    let neighbours = [&one, &two].map(|node| Neighbour { uses_bfd: true, ..Neighbour::at(node.address(V4)) });
    let router = Router::start(&cluster.router, ROUTER_ASN, &neighbours);
    cluster.peer("top", merge(json!({"bfd": true}), on_nodes(&["one", "two"])));
    partner.sees(&web, &shop);
    move_to(&cluster, &one, &[&two], &shop);
    router.routes(shop, &[&one]);
    partner.sees(&web, &shop);

    stages.run("the gateway's restart moves nothing", || {
        eventually_eq(|| one.metric("nodeweir_bgp_bfd_up"), 1.0);
        let flows = Family::ALL.map(|family| BusyFlow::start(&web, Tcp, partner.at(family, PORT)));
        let monitor = router.monitor();
        one.stop_agent();
        // This takes longer than the deputy waits for a dead node.
        shows(&worker, &shop, json!({"state": "node-without-agent", "gateway": "one"}));
        one.start(Proxy::Nodeweir, &FLAGS);
        shows(&two, &shop, json!({"state": "other-node", "gateway": "one"}));
        flows.iter().for_each(BusyFlow::advance);
        assert_eq!(monitor.lines_with("bird"), [""; 0]);
        flows.iter().for_each(|flow| assert_eq!(flow.outcomes(), ["partner"]));
    });
    stages.run("no answer goes round the tunnel, where it could make the pod's packets pass for answers", || {
        one.stop_agent();
        one.sh("ip route flush table all proto 121; ip -6 route flush table all proto 121");
        for family in Family::ALL {
            assert_eq!(web.ask(Udp, partner.at(family, PORT)), Outcome::Dropped);
        }
        stream.moves(&shop, &shop);
        one.start(Proxy::Nodeweir, &FLAGS);
        partner.sees(&web, &shop);
    });
    stages.run("gateways die while the API server is away", || {
        cluster.api.restart(&cluster, || {
            for (lost, heir) in [(&one, &two), (&two, &one)] {
                eventually_eq(|| [lost, heir].map(|node| node.metric("nodeweir_bgp_bfd_up")), [1.0; 2]);
                let old = idle_connections(&web, &partner);
                cluster.set_port(lost, "nomaster");
                are_reset(old);
                router.routes(shop, &[heir]);
                partner.sees(&web, &shop);
                cluster.set_port(lost, "master br10");
                shows(lost, &shop, json!({"state": "other-node", "gateway": heir.name}));
                router.routes(shop, &[heir]);
                partner.sees(&web, &shop);
            }
        });
    });
    stream.moves(&shop, &shop);
    assert_eq!(partner.sources_of_errors(), shop.into());
}
