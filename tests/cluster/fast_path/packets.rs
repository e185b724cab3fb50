//! Unusual packets, and changes of the network under busy flows.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use aya::programs::{SchedClassifier, TcAttachType};
use nodeweir_lab::*;

use super::{bypasses, cached_flow, each_way, node, tunnelled_nodes};

#[test]
fn packets_over_the_next_links_mtu_draw_an_error_or_are_cut() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let outside = cluster.host("outside", Subnet::Far);
    let client = node.pod("client");
    let _server = outside.serve(PORT);
    // Only a route says so, and the links would carry more.
    for family in Family::ALL {
        node.ip(&format!("route add {} via {} mtu 1300", outside.address(family), cluster.router.address(family)));
    }
    outside.sh("nft 'table inet tally { chain large { type filter hook prerouting priority -500; meta l4proto udp meta length > 1300 counter; }; }'");
    let knows_the_mtu = |family| client.ip(&format!("route get {}", outside.address(family))).contains("mtu 1300");
    for (family, protocol) in each_way() {
        client.sh("ip -4 route flush cache; ip -6 route flush cache");
        let flow = cached_flow(&client, protocol, outside.at(family, PORT), &outside, &[&node]);
        assert!(!knows_the_mtu(family));
        if protocol == Udp {
            flow.0.send(&[b' '; 1400]).unwrap();
            eventually("the error arrives", || flow.0.take_error().unwrap().is_some());
        }
        // TCP sends these as offloaded packets, and UDP now in fragments.
        for size in [1400, 50_000] {
            assert_eq!(flow.ask_with(size).label(), "outside");
        }
        assert!(knows_the_mtu(family));
        bypasses(&flow, &outside, &[(&node, "forwarded")]);
    }
    assert_eq!(outside.counted("large"), 0);
}

#[test]
fn a_tunnel_carries_fragments_and_large_transfers() {
    let cluster = Cluster::start();
    let [a, b] = &tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let web = b.pod("web");
    let service = cluster.service("web", json!({}), &[&web]);
    // The outer packets of the larger datagrams no longer fit, and the tunnel's device has not been told.
    a.ip(&format!("route add {} dev eth0 mtu 1300", b.address(V4)));
    for (family, protocol) in each_way() {
        let flow = cached_flow(&client, protocol, service.cluster_ip(family), &web, &[a, b]);
        for size in [1, 1000, 1, 1150, 5000, 1, 60_000, 1].repeat(20) {
            assert_eq!(flow.ask_with(size).label(), "web", "{size} bytes");
        }
    }
}

#[test]
fn icmp_errors_reach_a_busy_flow() {
    let cluster = Cluster::start();
    let [a, b] = ["a", "b"].map(|name| node(&cluster, name, &[]));
    let client = a.pod("client");
    let web = b.pod("web");
    let service = cluster.service("web", json!({}), &[&web]);
    let flows = Family::ALL.map(|family| cached_flow(&client, Udp, service.cluster_ip(family), &web, &[&a, &b]));
    let expired =
        |node: &Node| node.sh("nstat --ignore --noupdate '*OutTimeExcds' | awk '{ sum += $2 } END { print sum }'");
    for (family, flow) in Family::ALL.into_iter().zip(&flows) {
        let set_hops = |hops| if family == V4 { flow.0.set_ttl_v4(hops) } else { flow.0.set_unicast_hops_v6(hops) };
        for hops in [1, 2] {
            (0..10).for_each(|_| assert_eq!(flow.ask().label(), "web"));
            set_hops(hops).and_then(|()| flow.0.send(b"\n")).and_then(|_| set_hops(64)).unwrap();
        }
    }
    eventually_eq(|| [&a, &b].map(expired), ["2"; 2]);

    let flows = flows.map(BusyFlow::of);
    drop(web.server);
    flows.iter().for_each(|flow| _ = flow.lag(Instant::now(), "web", "refused"));
}

#[test]
fn a_busy_flow_follows_a_changed_route_or_neighbour() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let client = node.pod("client");
    let [one, two] = ["one", "two"].map(|name| cluster.host(name, Subnet::Near));
    let _servers = [&one, &two].map(|host| {
        host.ip("address add 198.51.100.1/32 dev lo\naddress add 2001:db8::1/128 dev lo nodad");
        // Replies come from the address that was asked.
        for (family, shared) in Family::ALL.into_iter().zip(["198.51.100.1", "2001:db8::1"]) {
            host.ip(&format!("route add {} dev eth0 src {shared}", node.address(family)));
        }
        host.serve(PORT)
    });
    for (family, shared) in Family::ALL.into_iter().zip(["198.51.100.1", "2001:db8::1"]) {
        let route = |host: &Host| format!("route replace {shared} via {}", host.address(family));
        let mac = |host: &Host| host.sh("ip -brief link show eth0 | grep -oE '(..:){5}..'");
        let neighbour = |host| format!("neighbour replace {} dev eth0 lladdr {}", one.address(family), mac(host));
        node.ip(&route(&one));
        let flow = BusyFlow::of(cached_flow(
            &client,
            Udp,
            (shared.parse::<std::net::IpAddr>().unwrap(), PORT).into(),
            &one,
            &[&node],
        ));
        let changes = [
            (route(&two), &one, &two),
            (route(&one), &two, &one),
            (neighbour(&two), &one, &two),
            (neighbour(&one), &two, &one),
        ];
        for (change, old, new) in changes {
            node.ip(&change);
            let lag = flow.lag(Instant::now(), &old.name, &new.name);
            assert!(lag < Duration::from_millis(400), "{lag:?} after {change}");
        }
    }
}

#[test]
fn bandwidth_limits_hold() {
    const RATE: u32 = 8_000_000;
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let free = node.pod("free");
    let receiver = node.pod_with("receiver", json!({"bandwidth": {"ingressRate": RATE}}));
    let sender = node.pod_with("sender", json!({"bandwidth": {"egressRate": RATE}}));
    let later = node.pod("later");
    // The last pod's link has its programs, and so have the others.
    let of_later = cached_flow(&free, Tcp, later.at(V4, PORT), &later, &[&node]);
    node.sh(&format!("tc qdisc add dev {} root tbf rate {RATE} burst 20k latency 50ms", node.link_of(&later)));
    let flows = [free.flow(Tcp, receiver.at(V6, PORT)), sender.flow(Tcp, free.at(V4, PORT)), of_later];
    for Flow(mut socket) in flows {
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        // The agent hears of the last limit a moment late, and until then packets pass it.
        within(Duration::from_secs(1), || {
            let started = Instant::now();
            socket.write_all(&[&[b' '; 1_000_000][..], b"\n"].concat()).unwrap();
            assert_ne!(socket.read(&mut [0; 128]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
            Some(started.elapsed()).filter(|&time| time > Duration::from_millis(900)).ok_or(started.elapsed())
        });
    }
}

#[test]
fn other_programs_filters_see_every_packet() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let outside = cluster.host("outside", Subnet::Far);
    node.ip("link add copies up type veth peer name unused\nlink set unused up");
    let copy = |link: &str, place: &str| {
        format!(
            "tc filter add dev {link} {place} protocol ip u32 match ip protocol 17 0xff action mirred egress mirror dev copies continue"
        )
    };
    node.sh(&format!("tc qdisc add dev eth0 ingress; {}", copy("eth0", "parent ffff:")));
    node.start(Proxy::Nodeweir, &[super::ON]);
    super::count_stack(&node);
    let client = node.pod("client");
    let _server = outside.serve(PORT);
    let flow = cached_flow(&client, Udp, outside.at(V4, PORT), &outside, &[&node]);
    let copies =
        |node: &Node| node.sh("ip -stats -json link show copies | jq .[0].stats64.tx.packets").parse::<u64>().unwrap();
    let sees = |node: &Node, each: u64| {
        eventually("the filters see all", || {
            let before = copies(node);
            (0..100).for_each(|_| assert_eq!(flow.ask().label(), "outside"));
            copies(node) >= before + 100 * each
        });
        bypasses(&flow, &outside, &[(node, "forwarded")]);
    };
    sees(&node, 1);

    // The agent puts its program back, and filters that come later still run before it.
    node.sh("tc qdisc delete dev eth0 ingress");
    bypasses(&flow, &outside, &[(&node, "forwarded")]);
    // If the two got the same priority, tc would list each on both sides.
    let filters = [copy("eth0", "ingress"), copy("eth0", "egress pref 1")].join("\n");
    node.sh(&format!("tc qdisc add dev eth0 clsact\n{filters}"));
    sees(&node, 2);
    let link = node.link_of(&client);
    node.sh(&format!("tc qdisc add dev {link} clsact; {}", copy(&link, "ingress")));
    sees(&node, 3);

    node.agent = None;
    node.run("cleanup").unwrap();
    assert_eq!(
        node.sh("for side in ingress egress; do tc filter show dev eth0 $side; done").matches("mirred").count(),
        2
    );
}

/// Another program's tcx attachment goes last by default. Our egress program, harmless there, stands in for it.
#[test]
fn a_later_tcx_program_is_let_past() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let outside = cluster.host("outside", Subnet::Far);
    let client = node.pod("client");
    let _server = outside.serve(PORT);
    let flow = cached_flow(&client, Udp, outside.at(V4, PORT), &outside, &[&node]);
    let order = || {
        let (_, programs) = node.enter(|| SchedClassifier::query_tcx("eth0", TcAttachType::Ingress)).unwrap();
        programs.iter().map(|it| it.name_as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let (_, learners) = node.enter(|| SchedClassifier::query_tcx("eth0", TcAttachType::Egress)).unwrap();
    let mut other = SchedClassifier::from_program_info(learners.into_iter().next().unwrap(), "other".into()).unwrap();
    node.enter(|| other.attach("eth0", TcAttachType::Ingress)).unwrap();
    eventually_eq(order, ["nodeweir_uplink", "nodeweir_learn", "nodeweir_fast"]);
    bypasses(&flow, &outside, &[(&node, "forwarded")]);
}

#[test]
fn a_later_tcx_program_on_the_tunnel_is_let_past() {
    let cluster = Cluster::start();
    let [a, _b] = &tunnelled_nodes(&cluster, V4);
    let programs = || a.enter(|| SchedClassifier::query_tcx("nodeweir-vx4", TcAttachType::Egress)).map(|it| it.1);
    let order = || Vec::from_iter(programs().iter().flatten().map(|it| it.name_as_str().unwrap().to_owned()));
    eventually_eq(order, ["nodeweir_learn", "nodeweir_wrap"]);
    let (_, backstops) = a.enter(|| SchedClassifier::query_tcx("eth0", TcAttachType::Ingress)).unwrap();
    let mut other = SchedClassifier::from_program_info(backstops.into_iter().next().unwrap(), "other".into()).unwrap();
    a.enter(|| other.attach("nodeweir-vx4", TcAttachType::Egress)).unwrap();
    eventually_eq(order, ["nodeweir_learn", "nodeweir_uplink", "nodeweir_wrap"]);
}
