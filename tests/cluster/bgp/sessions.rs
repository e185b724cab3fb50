//! The kinds of session.

use std::collections::BTreeSet;

use nodeweir_lab::bgp::{Neighbour, PEERS, Place, ROUTED_RANGES, ROUTER_ASN, Router, peer};
use nodeweir_lab::*;

use super::announcements::has_all;
use super::{FLAGS, cordon, ips, shows, start};

#[test]
fn every_kind_of_session_carries_traffic() {
    let (cluster, _controller, client) = start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let web = node.pod("web");
    let service = cluster.balancer("web", json!({}), &[&web]);
    let frontends = service.frontends();
    let [over_v4, over_v6] = Family::ALL.map(|family| Neighbour::at(node.address(family)));
    let check = |asn, neighbour: Neighbour, spec: Value, more: &dyn Fn(&Router)| {
        let router = Router::start(&cluster.router, asn, &[Neighbour { uses_bfd: true, ..neighbour }]);
        cluster.peer("top", merge(spec, json!({"peerASN": asn, "bfd": true})));
        shows(&node, "top", json!({"state": "established", "bfd": "up", "prefixes": 2}));
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));
        more(&router);
        cluster.api.delete(&format!("{PEERS}/top"));
        router.routes(ips(frontends), &[]);
    };
    let mut stages = Stages::default();

    stages.run("iBGP with a local preference", || {
        cluster.pool("routed", &ROUTED_RANGES, json!({"announce": ["BGP"], "localPref": 250}));
        check(ROUTER_ASN, Neighbour { asn: ROUTER_ASN, ..over_v4.clone() }, json!({"myASN": ROUTER_ASN}), &|router| {
            ips(frontends).into_iter().for_each(|address| has_all(router, address, &["localpref 250"]));
            service.patch(json!({"spec": {"externalTrafficPolicy": "Local"}}));
            cordon(&cluster, &node, true);
            has_all(router, frontends[0].ip(), &["localpref 0"]);
            cordon(&cluster, &node, false);
        });
    });
    stages.run("four-byte AS numbers over IPv6, with a password that changes", || {
        let neighbour = Neighbour { asn: 4_200_000_001, password: Some("first"), ..over_v6.clone() };
        let spec = json!({
            "myASN": neighbour.asn, "peerAddress": cluster.router.address(V6),
            "passwordSecret": {"name": "nodeweir-bgp"},
        });
        cluster.set_password("nodeweir-bgp", "wrong");
        cluster.peer("top", spec.clone());
        shows(&node, "top", json!({"state": "connecting"}));
        cluster.set_password("nodeweir-bgp", "first\n");
        check(4_200_000_000, neighbour, spec, &|router| {
            router.routes(ips(frontends), &[&node]);
            has_all(router, frontends[0].ip(), &["4200000001"]);
            cluster.api.delete("/api/v1/namespaces/kube-system/secrets/nodeweir-bgp");
            node.finds("bgp-peer/top", "warning", &["keeps its last good settings", "does not exist"]);
            shows(&node, "top", json!({"state": "established"}));
        });
    });
    stages.run("a source address, a password over IPv4, and an address that changes", || {
        node.ip("address add 192.168.10.99/24 dev eth0");
        cluster.set_password("nodeweir-bgp", "second");
        let neighbour = Neighbour { password: Some("second"), ..Neighbour::at("192.168.10.99".parse().unwrap()) };
        let spec = json!({"sourceAddress": "192.168.10.99", "passwordSecret": {"name": "nodeweir-bgp"}});
        check(ROUTER_ASN, neighbour, spec, &|router| {
            let hops = |to: usize| Vec::from_iter(router.next_hops(frontends[to].ip()).iter().map(ToString::to_string));
            assert_eq!(hops(0), ["192.168.10.99"]);
            let own = node.address(V6);
            node.ip(&format!("address add fd00:10::99/64 dev eth0\naddress delete {own}/64 dev eth0"));
            eventually_eq(|| hops(1), ["fd00:10::99"]);
            node.ip(&format!("address add {own}/64 dev eth0\naddress delete fd00:10::99/64 dev eth0"));
            router.routes([frontends[1].ip()], &[&node]);
        });
    });
    stages.run("a second link that has only IPv4", || {
        cluster.router.ip("link add swp2 up type veth peer name eth2 netns a\naddress add 172.30.0.1/24 dev swp2");
        node.ip("link set eth2 up\naddress add 172.30.0.2/24 dev eth2");
        // The replies follow the node's default route.
        cluster.router.sysctl("net/ipv4/conf/br10/rp_filter", 2);
        let own = "172.30.0.2".parse().unwrap();
        let router = Router::start(&cluster.router, ROUTER_ASN, &[Neighbour::at(own)]);
        cluster.peer("top", json!({"peerAddress": "172.30.0.1"}));
        eventually_eq(|| router.next_hops(frontends[0].ip()), BTreeSet::from([own]));
        client.reaches(Tcp, frontends[0], &["web"]);
        node.finds("bgp", "warning", &["no session's link has an IPv6 address"]);
        cluster.api.delete(&format!("{PEERS}/top"));
        router.routes(ips(frontends), &[]);
    });
    stages.run("multihop, on another port", || {
        let far = cluster.host("far", Subnet::Far);
        far.sh("nft 'add table ip ports; add chain ip ports inbound { type nat hook prerouting priority dstnat; }
                add rule ip ports inbound tcp dport 179 drop
                add rule ip ports inbound tcp dport 1179 redirect to 179'");
        let neighbour = Neighbour { multihop: Some(far.address(V4)), uses_bfd: true, ..over_v4.clone() };
        let router = Router::start(&far, ROUTER_ASN, &[neighbour]);
        let spec = json!({"peerAddress": far.address(V4), "peerPort": 1179, "bfd": true});
        cluster.peer("far", spec.clone());
        assert!(node.finds("bgp-peer/far", "fault", &["in no subnet"])["fix"].to_string().contains("ebgpMultiHop"));
        cluster.peer("far", merge(spec, json!({"ebgpMultiHop": true})));
        shows(&node, "far", json!({"state": "established", "bfd": "up"}));
        // It resolves the node's address through the router between the two, which needs a route of its own.
        router.routes([frontends[0].ip()], &[&far_side(&cluster)]);
        cluster.router.ip(&format!("route add {} via {}", ROUTED_RANGES[0], node.address(V4)));
        far.reaches(Tcp, frontends[0], &["web"]);
    });
}

fn far_side(cluster: &Cluster) -> Host {
    Host { addresses: Family::ALL.map(|family| Subnet::Far.address(family, 1)).into(), ..cluster.router.clone() }
}

#[test]
fn an_unnumbered_peer_gets_ipv4_routes_with_an_ipv6_next_hop() {
    let (cluster, _controller, client) = start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let web = node.pod("web");
    let service = cluster.balancer("web", json!({}), &[&web]);
    let frontends = service.frontends();
    cluster.api.apply(&peer("top", json!({"interface": "eth1", "bfd": true})));
    node.finds("bgp-peer/top", "fault", &["eth1", "No such device"]);

    cluster.router.ip("link add swp1 up type veth peer name eth1 netns a");
    node.ip("link set eth1 up");
    let neighbour = Neighbour { uses_bfd: true, ..Neighbour::new(Place::Unnumbered("swp1")) };
    let router = Router::start(&cluster.router, ROUTER_ASN, &[neighbour]);
    shows(&node, "top", json!({"state": "established", "bfd": "up", "prefixes": 2, "router": "eth1"}));
    // The node learns no route, so its operator gives it those to the clients.
    let gateway = cluster.router.sh("ip -o -6 address show dev swp1 | grep -o 'fe80[^/]*'");
    node.ip(&format!(
        "route add 192.168.20.0/24 via inet6 {gateway} dev eth1\nroute add fd00:20::/64 via {gateway} dev eth1"
    ));
    let own = node.sh("ip -o -6 address show dev eth1 | grep -o 'fe80[^/]*'").parse().unwrap();
    for to in frontends {
        eventually_eq(|| router.next_hops(to.ip()), BTreeSet::from([own]));
        client.reaches(Tcp, to, &["web"]);
    }

    let traffic = Traffic::start(&client, Udp, &frontends);
    node.stop_agent();
    node.start(Proxy::Nodeweir, &FLAGS);
    shows(&node, "top", json!({"state": "established", "bfd": "up"}));
    traffic.finish_unharmed();
}

#[test]
fn the_api_server_refuses_what_cannot_work() {
    let cluster = Cluster::start();
    cluster.allow_load_balancers();
    let refusal = |object: Value| {
        let path = Api::path(&object);
        cluster.api.send("POST", path.rsplit_once('/').unwrap().0, "application/json", &object.to_string()).err()
    };
    let to_router = |more| peer("top", merge(json!({"peerAddress": "192.0.2.1"}), more));
    let pool = |community| nodeweir_lab::load_balancer::pool("p", &ROUTED_RANGES, json!({"communities": [community]}));
    let cases = [
        (peer("top", json!({})), "either a peerAddress or an interface"),
        (to_router(json!({"interface": "eth0"})), "either a peerAddress or an interface"),
        (peer("top", json!({"interface": "eth0", "ebgpMultiHop": true})), "takes neither"),
        (to_router(json!({"myASN": 1_u64 << 32})), "myASN"),
        (to_router(json!({"holdTime": "2s"})), "from 3s to 65535s"),
        (to_router(json!({"passwordSecret": {"name": "a,b"}})), "passwordSecret"),
        (pool("65536:1"), "at most 65535"),
        (pool("1:4294967296:1"), "at most 65535"),
        (pool("none"), "communities"),
    ];
    for (object, words) in cases {
        let refusal = refusal(object.clone());
        assert!(refusal.as_ref().is_some_and(|text| text.contains(words)), "{object}: {refusal:?}");
    }
    assert_eq!(refusal(to_router(json!({"myASN": u32::MAX, "holdTime": "1m30s"}))), None);
    assert_eq!(refusal(pool("large:4294967295:0:1")), None);
}
