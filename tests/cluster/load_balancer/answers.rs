//! Which node answers, what the address exposes, and what the commands say.

use std::net::SocketAddr;

use nodeweir_lab::load_balancer::holders;
use nodeweir_lab::*;

use super::{FLAGS, holder, is_served_by, move_to, patch_node, shows, start};

#[test]
fn one_fitting_node_answers_for_the_services_ports_alone_and_leaves_another_machine_its_address() {
    let (cluster, _controller) = start();
    let mut nodes = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let near = cluster.host("near", Subnet::Near);
    let far = cluster.host("far", Subnet::Far);
    let pods =
        [(0, "default/one"), (1, "default/two")].map(|(place, name)| cluster.pod(&nodes[place], name, json!({})));
    let web = cluster.balancer("web", json!({}), &[&pods[0]]);
    let frontends = web.frontends();
    let explains = |node: &Node, service: &str, text: &str| {
        within(std::time::Duration::from_secs(30), || match node.run(&format!("explain default/{service}")) {
            Ok(answer) if answer.contains(text) => Ok(()),
            other => Err(other),
        });
    };
    let mut stages = Stages::default();

    stages.run("every kind of client, through either node", || {
        for place in [0, 1] {
            move_to(&cluster, place, &nodes, &frontends);
            is_served_by(&nodes[place], &nodes, &near, &frontends);
            for client in [&near, &far, &nodes[0], &nodes[1], &pods[1]] {
                frontends.iter().for_each(|&to| [Tcp, Udp].into_iter().for_each(|it| client.reaches(it, to, &["one"])));
            }
        }
    });
    stages.run("none of the node's own ports", || {
        let _server = nodes[1].serve(2222);
        let node_port = web.number("/spec/ports/0/nodePort");
        for (family, to) in [V4, V6].into_iter().zip(frontends) {
            near.reaches(Tcp, nodes[1].at(family, 2222), &["b"]);
            for (client, port) in
                [(&near, 2222), (&far, 2222), (&*pods[1], 2222), (&*nodes[1], 2222), (&near, node_port)]
            {
                client.reaches(Tcp, SocketAddr::new(to.ip(), port), &["refused"]);
            }
            near.reaches(Udp, SocketAddr::new(to.ip(), 2222), &["refused"]);
        }
    });
    stages.run("a neighbour's unicast probe is answered", || {
        near.sysctl("net/ipv4/neigh/eth0/mcast_solicit", 0);
        near.sysctl("net/ipv6/neigh/eth0/mcast_solicit", 0);
        for address in frontends.map(|to| to.ip()) {
            near.ip(&format!("neighbour replace {address} dev eth0 lladdr {} nud probe", nodes[1].mac("eth0")));
            eventually("it is confirmed", || near.ip(&format!("neighbour show {address}")).contains("REACHABLE"));
        }
        near.sysctl("net/ipv4/neigh/eth0/mcast_solicit", 3);
        near.sysctl("net/ipv6/neigh/eth0/mcast_solicit", 3);
    });
    stages.run("the commands", || {
        shows(
            &nodes[0],
            &frontends,
            json!({"answerer": "other-node", "node": "b", "link": "eth0", "services": ["default/web"]}),
        );
        explains(&nodes[0], "web", "Node b answers for 192.168.10.200 on eth0.");
        nodes[1].finds("floating-addresses", "ok", &["answers for 2 of 2"]);
        nodes[1].run("doctor").unwrap();
        assert_eq!(nodes[1].status()["addressPools"][0]["used"], 2);
        assert_eq!(nodes.each_ref().map(|node| node.metric("nodeweir_floating_address_held")), [0.0, 2.0]);
        assert!(nodes[1].metric("nodeweir_floating_address_takeovers_total") >= 2.0);
        assert!(nodes[1].sh("nft list ruleset").contains("table arp nodeweir-floating"));
        cluster.balancer("pending", json!({"spec": {"loadBalancerIP": "192.0.2.1"}}), &[]);
        explains(&nodes[0], "pending", "The Service is pending, as no AddressPool has 192.0.2.1.");
    });
    stages.run("the policy Local follows the endpoints", || {
        web.patch(json!({"spec": {"externalTrafficPolicy": "Local"}}));
        is_served_by(&nodes[0], &nodes, &near, &frontends);
        for (family, to) in [V4, V6].into_iter().zip(frontends) {
            far.is_seen_as(Tcp, to, &pods[0], far.address(family));
        }
        let terminating = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
        let traffic = Traffic::start(&near, Udp, &frontends);
        web.set_slice("main", &[pods[0].endpoint(terminating), pods[1].endpoint(json!({}))]);
        is_served_by(&nodes[1], &nodes, &near, &frontends);
        traffic.finish_unharmed();
        web.set_pods(&[]);
        frontends.iter().for_each(|to| eventually("nobody answers", || holders(&nodes, to.ip()).is_empty()));
        explains(&nodes[0], "web", "This one does not, as the policy is Local, and it has no endpoint.");
        web.patch(json!({"spec": {"externalTrafficPolicy": "Cluster"}}));
        web.set_pods(&[&pods[0]]);
    });
    stages.run("a pool selects nodes, and control planes need no set-up", || {
        let labels = json!({"node-role.kubernetes.io/control-plane": "", "node.kubernetes.io/exclude-from-external-load-balancers": ""});
        for node in &nodes {
            patch_node(&cluster, node, json!({"metadata": {"labels": labels}}));
        }
        for node in &nodes {
            let zone = json!({"matchLabels": {"topology.kubernetes.io/zone": format!("zone-{}", node.name)}});
            cluster.pool("near", &load_balancer::NEAR_RANGES, json!({"nodeSelector": zone}));
            is_served_by(node, &nodes, &near, &frontends);
        }
        cluster.pool("near", &load_balancer::NEAR_RANGES, json!({}));
    });
    stages.run("another machine has the address", || {
        let other = cluster.host("other", Subnet::Near);
        other.ip("address add 192.168.10.210/24 dev eth0\naddress add fd00:10::1:10/64 dev eth0");
        let asks = json!({"metadata": {"annotations": {"nodeweir.io/addresses": "192.168.10.210,fd00:10::1:10"}}});
        let _server = other.serve(80);
        let taken = ["192.168.10.210:80", "[fd00:10::1:10]:80"].map(|text| text.parse().unwrap());
        let traffic = Traffic::start(&near, Tcp, &taken);
        cluster.balancer("taken", asks, &[&pods[0]]);
        nodes
            .iter()
            .for_each(|node| shows(node, &taken, json!({"answerer": "other-machine", "mac": other.mac("eth0")})));
        cluster.api.has_event(("Service", "taken"), "AddressInUse", &other.mac("eth0"));
        nodes[0].finds("floating-addresses", "fault", &["192.168.10.210", &other.mac("eth0")]);
        assert_eq!(Vec::from_iter(traffic.finish_unharmed().outcomes.into_keys()), ["other"]);
        other.ip("address flush dev eth0");
        taken.iter().for_each(|&to| near.reaches(Udp, to, &["one"]));

        other.ip("address add 192.168.10.210/24 dev eth0\naddress add fd00:10::1:10/64 dev eth0");
        nodes.iter().for_each(|node| shows(node, &taken, json!({"answerer": "other-machine"})));
        assert!(taken.iter().all(|to| holders(&nodes, to.ip()).is_empty()));
    });
    stages.run("another class is left alone", || {
        let ingress = json!({"loadBalancer": {"ingress": [{"ip": "192.168.10.211"}]}});
        cluster.balancer(
            "class",
            json!({"spec": {"loadBalancerClass": "example.com/other"}, "status": ingress}),
            &[&pods[0]],
        );
        let later = cluster.balancer("later", json!({}), &[&pods[0]]).frontends();
        holder(&nodes, later[0].ip());
        assert!(nodes.iter().all(|node| !node.run("status").unwrap().contains("192.168.10.211")));
    });
    stages.run("a flush is repaired, and cleanup leaves nothing", || {
        move_to(&cluster, 0, &nodes, &frontends);
        nodes[0].start(Proxy::Nodeweir, &["--load-balancer", "--lock-tables=false"]);
        let traces = |node: &Node| {
            node.sh("(nft list tables; ip route show table all; ip neighbour show proxy) | grep -c 'floating\\|proto 120' || true")
        };
        eventually("it has its tables", || nodes[0].sh("nft list tables").matches("nodeweir-floating").count() == 3);
        nodes[0].sh("nft delete table arp nodeweir-floating");
        eventually("it is back", || nodes[0].sh("nft list tables").contains("arp nodeweir-floating"));
        nodes[0].ip("route del 192.168.10.200 table local");
        near.ip("neighbour flush dev eth0");
        is_served_by(&nodes[0], &nodes, &near, &frontends);
        assert_ne!(traces(&nodes[0]), "0");
        nodes[0].agent = None;
        assert!(nodes[0].run("cleanup").unwrap().contains("floating address 192.168.10.200"));
        assert_eq!(traces(&nodes[0]), "0");
        frontends.iter().for_each(|to| eventually_eq(|| holder(&nodes, to.ip()), 1));
        nodes[1].start(Proxy::Nodeweir, &[]);
        assert_eq!(traces(&nodes[1]), "0");
    });
}

#[test]
fn a_node_whose_kernel_cannot_answer_stands_back_and_retries_at_leisure() {
    let (cluster, _controller) = start();
    let mut broken = cluster.idle_node("a", Subnet::Near);
    let folder = "/proc/sys/net/ipv4/neigh/eth0";
    broken.sh(&format!("mount --bind -o ro {folder} {folder}"));
    broken.start(Proxy::Nodeweir, &FLAGS);
    let nodes = [broken, cluster.node_with("b", Proxy::Nodeweir, &FLAGS)];
    let near = cluster.host("near", Subnet::Near);
    let pod = cluster.pod(&nodes[1], "default/one", json!({}));
    let [in_ipv4, _] = cluster.balancer("web", json!({}), &[&pod]).frontends();
    nodes[0].agent().logs("proxy_delay");
    is_served_by(&nodes[1], &nodes, &near, &[in_ipv4]);

    let wake_ups = |thread: &str| -> u64 {
        let folder = format!("$(dirname $(grep -l ^{thread} /proc/{}/task/*/comm))", nodes[0].agent().id());
        nodes[0].sh(&format!("grep ^voluntary {folder}/status | cut -f2")).parse().unwrap()
    };
    let before = ["elections", "floating"].map(wake_ups);
    eventually("the elections go on", || wake_ups("elections") > before[0] + 120);
    let retries = wake_ups("floating") - before[1];
    assert!(retries < 20, "{retries}");
}
