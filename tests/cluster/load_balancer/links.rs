//! An address on a second link, whose clients the node's default route does not lead to.

use nodeweir_lab::load_balancer::second_link;
use nodeweir_lab::*;

use super::{FLAGS, holder, move_to, start};

#[test]
fn replies_leave_by_the_link_of_their_request() {
    let (cluster, _controller) = start();
    let mut nodes = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let (edge, client) = second_link();
    nodes[0].ip("link set eth1 up\naddress add 172.30.0.2/24 dev eth1\naddress add fd00:30::2/64 dev eth1");
    // A way to keep router advertisements on a node that forwards.
    nodes[0].sysctl("net/ipv6/conf/eth1/forwarding", 0);
    cluster.pool("edge", &["172.30.0.100", "fd00:30::100"], json!({"autoAssign": false}));
    let local = cluster.pod(&nodes[0], "default/local", json!({}));
    let remote = cluster.pod(&nodes[1], "default/remote", json!({}));
    let web = cluster.balancer("web", json!({"metadata": {"annotations": {"nodeweir.io/address-pool": "edge"}}}), &[]);
    let frontends = web.frontends();
    let _server = nodes[0].serve(PORT);
    let every_endpoint_answers = || {
        let on_host = json!({"addresses": nodes[0].addresses, "nodeName": "a"});
        for (name, endpoint) in
            [("local", local.endpoint(json!({}))), ("a", on_host), ("remote", remote.endpoint(json!({})))]
        {
            web.set_slice("main", &[endpoint]);
            for to in frontends {
                [&client, &edge, &local].iter().for_each(|from| from.reaches(Tcp, to, &[name]));
            }
        }
    };
    let mut stages = Stages::default();

    stages.run("no route names the router", || {
        assert_eq!(frontends.map(|to| holder(&nodes, to.ip())), [0, 0]);
        web.set_pods(&[&local]);
        for to in frontends {
            edge.reaches(Udp, to, &["local"]);
            assert_eq!(client.ask(Udp, to).label(), "local", "the very first request from beyond the subnet");
        }
        every_endpoint_answers();
        assert_eq!(nodes[0].sh("cat /proc/sys/net/ipv6/conf/eth1/accept_ra"), "2");
        nodes[1].finds("floating-addresses", "warning", &["has the subnet of 172.30.0.100"]);
    });
    stages.run("a second default route names it", || {
        nodes[0].ip("route add default via 172.30.0.1 metric 2000\nroute add default via fd00:30::1 metric 2000");
        eventually("the stand-in is gone", || !nodes[0].ip("neighbour show dev eth1").contains("PERMANENT"));
        every_endpoint_answers();
        nodes[0].ip("route del default via 172.30.0.1 metric 2000\nroute del default via fd00:30::1 metric 2000");
        eventually("the stand-ins are back", || {
            frontends.iter().for_each(|&to| _ = client.ask(Udp, to));
            nodes[0].ip("neighbour show dev eth1").matches("PERMANENT").count() == 2
        });
    });
    stages.run("beside a rule by source, and a VPN's marks", || {
        nodes[0].ip("route add 172.30.0.0/24 dev eth1 table 101\nrule add from 172.30.0.0/24 lookup 101 priority 1000");
        nodes[0].sysctl("net/ipv4/conf/all/src_valid_mark", 1);
        nodes[0].sh("nft 'add table inet vpn
                     add chain inet vpn restore { type filter hook prerouting priority mangle; }
                     add rule inet vpn restore meta mark set ct mark'");
        edge.ip("neighbour flush dev inner");
        web.set_pods(&[&local]);
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["local"]));
        nodes[0].sh("nft delete table inet vpn; ip rule del priority 1000; ip route flush table 101");
        web.set_pods(&[&remote]);
    });
    stages.run("the next holder knows the router before its first request", || {
        nodes[1].ip("link set eth1 up\naddress add 172.30.0.3/24 dev eth1\naddress add fd00:30::3/64 dev eth1");
        eventually("it has heard of the router", || {
            frontends.iter().for_each(|&to| _ = client.ask(Udp, to));
            nodes[1].ip("neighbour show dev eth1").matches("02:00:00:00:00:30 PERMANENT").count() == 2
        });
        move_to(&cluster, 1, &nodes, &frontends);
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["remote"]));
        move_to(&cluster, 0, &nodes, &frontends);
    });
    stages.run("a restart, and cleanup", || {
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["remote"]));
        let flows = frontends.map(|to| BusyFlow::start(&client, Tcp, to));
        let traffic = Traffic::start(&client, Udp, &frontends);
        nodes[0].start(Proxy::Nodeweir, &FLAGS);
        traffic.finish_unharmed();
        flows.iter().for_each(|flow| assert_eq!(flow.outcomes(), ["remote"]));
        nodes[0].agent = None;
        nodes[0].run("cleanup").unwrap();
        let left = nodes[0].sh("ip -4 rule; ip -6 rule; ip route show table all; ip neighbour show dev eth1");
        assert!(["fwmark", "proto 120", "PERMANENT"].iter().all(|trace| !left.contains(trace)), "{left}");
    });
}

#[test]
#[ignore = "needs a kernel with bonds and VLANs; `make test-matrix` runs it"]
fn addresses_fail_over_on_a_bond_and_on_its_vlan() {
    let (cluster, _controller) = start();
    let nodes = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let (edge, client) = second_link();
    edge.ip("link add link inner name inner.7 up type vlan id 7
             address add 172.31.0.1/24 dev inner.7
             address add fd00:31::1/64 dev inner.7");
    for (node, host) in nodes.iter().zip(2..) {
        node.ip(&format!(
            "link add bond0 type bond mode active-backup
             link set eth1 master bond0
             link set bond0 up
             link add link bond0 name bond0.7 up type vlan id 7
             address add 172.30.0.{host}/24 dev bond0
             address add fd00:30::{host}/64 dev bond0 nodad
             address add 172.31.0.{host}/24 dev bond0.7
             address add fd00:31::{host}/64 dev bond0.7 nodad"
        ));
    }
    let pod = cluster.pod(&nodes[1], "default/web", json!({}));
    let mut frontends = Vec::new();
    for (name, addresses) in [("bond", ["172.30.0.100", "fd00:30::100"]), ("vlan", ["172.31.0.100", "fd00:31::100"])] {
        cluster.pool(name, &addresses, json!({"autoAssign": false}));
        let request = json!({"metadata": {"annotations": {"nodeweir.io/address-pool": name}}});
        frontends.extend(cluster.balancer(name, request, &[&pod]).frontends());
    }
    move_to(&cluster, 0, &nodes, &frontends);
    frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));

    edge.ip("link set to-a nomaster");
    frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));
    edge.ip("link set to-a master inner");
    frontends.iter().for_each(|to| _ = holder(&nodes, to.ip()));
    frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));
}
