//! Which nodes announce what, and when.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_lab::bgp::{NODES_ASN, Neighbour, PEERS, ROUTED_RANGES, ROUTER_ASN, Router, in_the_manual};
use nodeweir_lab::*;

use super::{FLAGS, cordon, explains, ips, shows, start};

#[test]
fn the_manuals_example_announces_from_the_nodes_that_serve() {
    let (cluster, _controller, client) = start();
    let router = Router::of_the_manual(&cluster.router);
    let [a, b] = &["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let pods = [a.pod("web-a"), b.pod("web-b")];
    let service = cluster.balancer("web", json!({}), &[&pods[0]]);
    let frontends = service.frontends();
    let label = |node: &Node, labels: Value| {
        cluster.api.patch(&format!("/api/v1/nodes/{}", node.name), json!({"metadata": {"labels": labels}}));
    };
    let mut stages = Stages::default();

    stages.run("without a peer, the commands say so", || {
        a.finds("bgp", "warning", &["the cluster has no BGPPeer"]);
        explains(a, "web", "over BGP, as no BGPPeer selects it");
        assert!(!a.sh("nft list tables").contains("bgp"));
    });
    stages.run("every node announces both families", || {
        for object in serde_saphyr::from_multiple::<Value>(&in_the_manual("yaml")).unwrap() {
            cluster.api.apply(&object);
        }
        router.routes(ips(frontends), &[a, b]);
        for (protocol, to) in [Tcp, Udp].into_iter().flat_map(|protocol| frontends.map(|to| (protocol, to))) {
            client.reaches(protocol, to, &["web-a"]);
        }
        shows(a, "top", json!({"state": "established", "bfd": "up", "prefixes": 2, "router": "192.168.10.1"}));
        assert_eq!(a.status()["bgpRoutes"][0]["announcedTo"], json!(["top"]));
        explains(a, "web", &format!("This node announces {} to BGPPeer top.", frontends[0].ip()));
        a.finds("bgp-peer/top", "ok", &["established"]);
        let metrics = ["session_up", "bfd_up", "announced_prefixes", "session_losses"];
        assert_eq!(metrics.map(|name| a.metric(&format!("nodeweir_bgp_{name}"))), [1.0, 1.0, 2.0, 0.0]);
    });
    stages.run("no other port is open, and no packet circles", || {
        let _own_port = [a, b].map(|node| node.serve(2222));
        for (protocol, to) in [Tcp, Udp].into_iter().flat_map(|protocol| frontends.map(|to| (protocol, to))) {
            client.reaches(protocol, SocketAddr::new(to.ip(), 2222), &["refused"]);
        }
    });
    stages.run("a drain withdraws, and the node serves what still comes", || {
        let traffic = Traffic::start(&client, Udp, &frontends);
        cordon(&cluster, b, true);
        router.routes(ips(frontends), &[a]);
        explains(b, "web", "as it is drained");
        assert!(!router.describe(frontends[0].ip()).contains(&b.address(V4).to_string()));
        cordon(&cluster, b, false);
        router.routes(ips(frontends), &[a, b]);
        traffic.finish_unharmed();
    });
    stages.run("a control plane stands back, unless it is alone", || {
        let marks = |value: Value| {
            let excluded = "node.kubernetes.io/exclude-from-external-load-balancers";
            json!({excluded: value, "node-role.kubernetes.io/control-plane": value})
        };
        label(a, marks(json!("")));
        router.routes(ips(frontends), &[b]);
        cordon(&cluster, b, true);
        router.routes(ips(frontends), &[a]);
        cordon(&cluster, b, false);
        label(a, marks(Value::Null));
        router.routes(ips(frontends), &[a, b]);
    });
    stages.run("the pool selects nodes, and sets communities", || {
        label(b, json!({"edge": "true"}));
        let communities = ["64512:100", "no-export", "4200000000:1:2"];
        let spec =
            json!({"announce": ["BGP"], "communities": communities, "nodeSelector": {"matchLabels": {"edge": "true"}}});
        cluster.pool("routed", &ROUTED_RANGES, spec);
        router.routes(ips(frontends), &[b]);
        for address in ips(frontends) {
            has_all(&router, address, &["64512:100", "65535:65281", "4200000000:1:2"]);
        }
        cluster.pool("routed", &ROUTED_RANGES, json!({"announce": ["BGP"]}));
        router.routes(ips(frontends), &[a, b]);
    });
    stages.run("under Local, routes follow the endpoints without a loss", || {
        service.patch(json!({"spec": {"externalTrafficPolicy": "Local"}}));
        router.routes(ips(frontends), &[a]);
        frontends.iter().for_each(|&to| client.is_seen_as(Tcp, to, &pods[0], client.address(Family::of(to.ip()))));
        let traffic = Traffic::start(&client, Udp, &frontends);
        service.set_pods(&[&pods[0], &pods[1]]);
        router.routes(ips(frontends), &[a, b]);
        let terminating = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
        service.set_slice("main", &[pods[0].endpoint(terminating), pods[1].endpoint(json!({}))]);
        router.routes(ips(frontends), &[b]);
        has_all(&router, frontends[0].ip(), &["65535:0"]);
        service.set_pods(&[&pods[1]]);
        explains(a, "web", "the policy is Local, and it has no endpoint");
        // The only endpoint's node stays in use.
        cordon(&cluster, b, true);
        explains(b, "web", "as a last resort");
        router.routes(ips(frontends), &[b]);
        cordon(&cluster, b, false);
        assert_eq!(traffic.finish_unharmed().outcomes.len(), 2);
    });
    stages.run("an endpoint that goes at once is withdrawn before its rules", || {
        // On a busy machine the router may need longer than its notice, so one clean round is the proof.
        within(Duration::from_secs(40), || {
            service.set_pods(&[&pods[0], &pods[1]]);
            router.routes(ips(frontends), &[a, b]);
            let senders = [(); 4].map(|()| Traffic::start(&client, Udp, &frontends));
            service.set_pods(&[&pods[1]]);
            router.routes(ips(frontends), &[b]);
            match senders.map(|traffic| traffic.finish().failed) {
                [0, 0, 0, 0] => Ok(()),
                losses => Err(losses),
            }
        });
    });
    stages.run("a deleted Service and a deleted peer leave no route", || {
        let other = cluster.balancer("other", json!({}), &[&pods[0]]);
        let others = other.frontends();
        router.routes(ips(others), &[a, b]);
        other.delete();
        router.routes(ips(others), &[]);
        cluster.api.delete(&format!("{PEERS}/top"));
        router.routes(ips(frontends), &[]);
        eventually("nothing is left on the node", || {
            !b.sh("nft list tables").contains("bgp") && !b.folder("state-dir").join("bgp-v1.json").exists()
        });
    });
}

#[track_caller]
pub fn has_all(router: &Router, address: IpAddr, words: &[&str]) {
    within(Duration::from_secs(30), || match router.describe(address) {
        text if words.iter().all(|word| text.contains(word)) => Ok(()),
        text => Err(text),
    });
}

#[test]
fn pod_ranges_let_direct_routes_cross_a_router() {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let mut nodes = [("a", Subnet::Near), ("b", Subnet::Far)].map(|(name, subnet)| cluster.idle_node(name, subnet));
    let neighbours = nodes.each_ref().map(|node| Neighbour::at(node.address(V4)));
    let router = Router::start(&cluster.router, ROUTER_ASN, &neighbours);
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &["--underlay=direct", "--bgp"]));
    let [here, there] = [nodes[0].pod("here"), nodes[1].pod("there")];
    for (node, subnet) in nodes.iter().zip([Subnet::Near, Subnet::Far]) {
        let zone = json!({"matchLabels": {"topology.kubernetes.io/zone": format!("zone-{}", node.name)}});
        let spec = json!({"peerAddress": subnet.address(V4, 1), "myASN": NODES_ASN, "nodeSelector": zone});
        cluster.peer(&node.name, merge(spec, json!({"advertisePodRanges": true})));
        shows(node, &node.name, json!({"state": "established", "prefixes": 2}));
    }
    // A drained node's pods still run.
    cordon(&cluster, &nodes[1], true);
    for family in Family::ALL {
        here.is_seen_as(Tcp, there.at(family, PORT), &there, here.address(family));
        there.is_seen_as(Udp, here.at(family, PORT), &here, there.address(family));
    }
    assert_eq!(nodes[0].status()["bgpSessions"].as_array().unwrap().len(), 1);
    assert_eq!(nodes[0].sh("ip route show table all 198.18.0.0/15"), "", "it has learnt the router's route");

    cluster.api.patch(&format!("{PEERS}/b"), json!({"spec": {"advertisePodRanges": false}}));
    nodes[1]
        .ranges
        .iter()
        .for_each(|range| eventually("the range is withdrawn", || router.next_hops(range).is_empty()));
    assert_eq!(router.next_hops(nodes[0].ranges[0]), [nodes[0].address(V4)].into());

    cluster.api.delete("/api/v1/nodes/a");
    eventually("a deleted Node's range is withdrawn", || router.next_hops(nodes[0].ranges[0]).is_empty());

    nodes[0].agent = None;
    let removed = nodes[0].run("cleanup").unwrap();
    assert!(removed.contains("table nodeweir-bgp") && removed.contains("bgp-v1.json"), "{removed}");
}

#[test]
fn an_overlapping_pool_withdraws_nothing_before_a_controller_has_judged_it() {
    let (cluster, controller, _client) = start();
    let router = Router::of_the_manual(&cluster.router);
    let node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let frontends = cluster.balancer("web", json!({}), &[]).frontends();
    cluster.peer("top", json!({}));
    router.routes(ips(frontends), &[&node]);
    eventually_eq(|| node.status()["addressPools"][0]["ready"].take(), json!(true));
    drop(controller);

    // Its name sorts first.
    cluster.pool("overlapping", &ROUTED_RANGES, json!({"announce": []}));
    eventually_eq(|| node.status()["addressPools"].as_array().unwrap().len(), 2);
    cluster.pool("routed", &ROUTED_RANGES, json!({"announce": ["BGP"], "communities": ["64512:7"]}));
    ips(frontends).into_iter().for_each(|address| has_all(&router, address, &["64512:7"]));
}
