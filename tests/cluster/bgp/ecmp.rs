//! What becomes of open connections when a node leaves the router's set of next hops.

use std::net::{IpAddr, SocketAddr};

use nodeweir_lab::bgp::Router;
use nodeweir_lab::*;

use super::{FLAGS, cordon, ips, start};

/// Enough for a router that hashes anew to move some.
const FLOWS: usize = 100;

#[test]
fn connections_go_on_unless_the_router_moves_them() {
    let (cluster, _controller, client) = start();
    let router = Router::of_the_manual(&cluster.router);
    let nodes = ["a", "b", "c"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &FLAGS));
    let [a, b, c] = &nodes;
    let pods = [b.pod("web-b"), c.pod("web-c")];
    cluster.peer("top", json!({}));
    let open_flows = |frontends: [SocketAddr; 2]| {
        Vec::from_iter(frontends.into_iter().flat_map(|to| [to; FLOWS]).map(|to| client.flow(Tcp, to)))
    };
    let mut stages = Stages::default();

    for scheduler in ["random", "maglev"] {
        let annotations = json!({"metadata": {"annotations": {"nodeweir.io/scheduler": scheduler}}});
        let service = cluster.balancer(scheduler, annotations, &[&pods[0], &pods[1]]);
        let frontends = service.frontends();
        let all_serve = || {
            router.routes(ips(frontends), &[a, b, c]);
            frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web-b", "web-c"]));
        };
        stages.run(&format!("{scheduler}, with a router that hashes anew"), || {
            let mut moved_between_others = 0;
            let mut resets = 0;
            let mut silences = 0;
            // Which flows move depends on the node's place among the next hops.
            for (leaver, others) in [(a, [b, c]), (b, [a, c])] {
                all_serve();
                let flows = open_flows(frontends);
                let before = ask_all(&cluster.router, &flows);
                cordon(&cluster, leaver, true);
                router.routes(ips(frontends), &others.map(|node| &node.host));
                let after = ask_all(&cluster.router, &flows);
                cordon(&cluster, leaver, false);
                for ((through, answer), (then_through, outcome)) in before.into_iter().zip(after) {
                    assert!(matches!(answer, Outcome::Answered(_)));
                    let has_moved = then_through != through;
                    moved_between_others += u32::from(has_moved && !leaver.addresses.contains(&through));
                    match outcome {
                        _ if !has_moved => assert_eq!(outcome, answer, "through {through}"),
                        Outcome::Refused => resets += 1,
                        // The new node may still track an earlier connection with these ports.
                        Outcome::Dropped => silences += 1,
                        other => panic!("a flow that has moved is {other:?}"),
                    }
                }
            }
            println!("{scheduler}: {moved_between_others} of {} flows moved between the others", 4 * FLOWS);
            assert!(moved_between_others > 0);
            assert!(resets > 10 * silences, "{resets} were reset, and {silences} got no answer");
        });
        stages.run(&format!("{scheduler}, with resilient hashing"), || {
            all_serve();
            // Debian's routers cannot ask the kernel for it, so this copies their next hops.
            let hash_resiliently = || ips(frontends).into_iter().for_each(|address| make_resilient(&router, address));
            hash_resiliently();
            let flows = open_flows(frontends);
            let before = ask_all(&cluster.router, &flows);
            cordon(&cluster, a, true);
            router.routes(ips(frontends), &[b, c]);
            hash_resiliently();
            let after = ask_all(&cluster.router, &flows);
            cordon(&cluster, a, false);
            let through_others = before.iter().zip(&after).filter(|((through, _), _)| !a.addresses.contains(through));
            assert!(through_others.inspect(|(before, after)| assert_eq!(before, after)).count() > FLOWS);
        });
    }
}

/// Each flow's outcome, after the next hop that the router has chosen for it.
fn ask_all(router: &Host, flows: &[Flow]) -> Vec<(IpAddr, Outcome)> {
    for (family, address) in [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")] {
        router.sh(&format!(
            "nft 'add table {family} seen; delete table {family} seen; add table {family} seen
             add set {family} seen hops {{ type inet_service . {address}; flags dynamic; }}
             add chain {family} seen routed {{ type filter hook forward priority 0; }}
             add rule {family} seen routed tcp dport 80 iif br20 add @hops {{ tcp sport . rt {family} nexthop }}'"
        ));
    }
    let outcomes = Vec::from_iter(flows.iter().map(Flow::ask));
    let seen = router.sh("nft list set ip seen hops; nft list set ip6 seen hops");
    let next_hop = |flow: &Flow| {
        let own = flow.0.local_addr().unwrap().as_socket().unwrap();
        let key = format!("{} . ", own.port());
        let mut hops = seen.split(&key).skip(1).filter_map(|rest| rest.split([',', ' ']).next()?.parse().ok());
        hops.find(|&hop| Family::of(own.ip()).has(hop)).unwrap()
    };
    flows.iter().map(next_hop).zip(outcomes).collect()
}

/// In a table of its own, which the router does not touch.
fn make_resilient(router: &Router, address: IpAddr) {
    let (family, base) = if address.is_ipv4() { ("-4", 40_000) } else { ("-6", 60_000) };
    let number = |address: IpAddr| (Family::number_of(address) & 0xff) as u32;
    let hops = router.next_hops(address);
    let ids = Vec::from_iter(hops.iter().map(|&hop| (base + number(hop)).to_string()));
    for (hop, id) in hops.iter().zip(&ids) {
        router.host.sh(&format!("ip nexthop get id {id} || ip nexthop add id {id} via {hop} dev br10"));
    }
    let group = base + 1000 + number(address);
    router.host.sh(&format!(
        "ip nexthop replace id {group} group {} type resilient buckets 96
         ip {family} route replace {address} nhid {group} table 7
         ip {family} rule add priority 7 lookup 7 2>/dev/null || true",
        ids.join("/")
    ));
}
