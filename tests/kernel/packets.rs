//! Packets through each table and program. With no API server needed, these also run on older kernels.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use nodeweir_kernel::bpf::{self, DnsProgram, Guard, Hook, Logging};
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::{Nftables, dns as dns_table};
use nodeweir_lab::*;
use nodeweir_link::{Child, Edit, Namespace, Netlink};
use nodeweir_model::arbitrary::{ip, ready_endpoint};
use nodeweir_model::services::{self, Locality, Name, ServicePort, Slice, SlicePort};

use crate::proxy::Proxy;
use crate::{DUAL, Rig};

fn front(family: Family, number: u8) -> SocketAddr {
    SocketAddr::new(ip(family, 96, number), 80)
}

/// Addresses of both families, for endpoints that are no pod's.
fn crowd(size: u16) -> Vec<[IpAddr; 2]> {
    (0..size).map(|n| Family::ALL.map(|family| ip(family, 100 + (n / 250) as u8, 1 + (n % 250) as u8))).collect()
}

impl Proxy {
    /// Each endpoint has an address for each family.
    fn set(&mut self, number: u8, affinity_seconds: Option<u32>, endpoints: &[&[IpAddr]]) {
        let name = Name::new("default", &number.to_string());
        let ports = PROTOCOLS
            .map(|protocol| ServicePort { name: protocol.name().into(), protocol, port: 80, node_port: None })
            .into();
        let cluster_ips = Family::ALL.map(|family| front(family, number).ip()).into();
        self.planner.set_service(
            name.clone(),
            Some(services::Service { cluster_ips, ports, affinity_seconds, ..Default::default() }),
        );
        for family in Family::ALL {
            let endpoint = |addresses: &&[IpAddr]| ready_endpoint(addresses[family as usize], Locality::Here);
            let ports =
                PROTOCOLS.map(|protocol| SlicePort { name: protocol.name().into(), protocol, port: PORT }).into();
            let slice =
                Slice { service: name.clone(), family, ports, endpoints: endpoints.iter().map(endpoint).collect() };
            self.planner.set_slice(Name::new(family.name(), name.name()), Some(slice));
        }
    }
}

#[test]
fn services_carry_every_protocol() {
    let rig = Rig::new(&DUAL);
    let [client, one, two] = ["client", "one", "two"].map(|name| rig.add(name).0);
    let _servers = [one.serve(PORT), two.serve(PORT)];
    let mut proxy = Proxy::new(&rig.node);
    proxy.set(1, None, &[&one.addresses, &two.addresses]);
    proxy.set(2, Some(60), &[&one.addresses, &two.addresses]);
    proxy.set(3, None, &[]);
    assert_eq!(proxy.commit(), [""; 0]);
    for (family, protocol) in Family::ALL.into_iter().flat_map(|family| PROTOCOLS.map(|it| (family, it))) {
        client.reaches(protocol, front(family, 1), &["one", "two"]);
        one.reaches(protocol, front(family, 1), &["one", "two"]);
        eventually_eq(|| client.survey(protocol, front(family, 2)).len(), 1);
        // A real SCTP stack ignores "port unreachable".
        if protocol != Sctp {
            client.reaches(protocol, front(family, 3), &["refused"]);
        }
    }

    proxy.set(1, None, &[&one.addresses]);
    proxy.commit();
    let flow = client.flow(Udp, front(V6, 1));
    assert_eq!(flow.ask().label(), "one");
    proxy.set(1, None, &[&two.addresses]);
    proxy.commit();
    assert_eq!(flow.ask().label(), "one");
    rig.node
        .enter(Conntrack::open)
        .unwrap()
        .delete_udp(V6, Some(80), 0, &Default::default(), |flow| flow.delivered_to.ip() == one.address(V6))
        .unwrap();
    assert_eq!(flow.ask().label(), "two");
    rig.node.sh("nft list ruleset");
}

/// A packet can read its verdict before a commit and the endpoints after it. It is then in the chain for the old
/// number of endpoints, whose map no longer has its Service. An added rule sends every first packet that way.
#[test]
fn a_packet_that_straddles_a_commit_is_dispatched_again() {
    let rig = Rig::new(&DUAL);
    let [client, one, two] = ["client", "one", "two"].map(|name| rig.add(name).0);
    let _servers = [one.serve(PORT), two.serve(PORT)];
    let mut proxy = Proxy::new(&rig.node);
    // The second Service keeps the old chain from being swept.
    (1..=2).for_each(|number| proxy.set(number, None, &[&one.addresses, &two.addresses]));
    proxy.commit();
    proxy.set(1, None, &[&one.addresses]);
    proxy.commit();
    for (family, table) in Family::ALL.into_iter().zip(["ip", "ip6"]) {
        for (chain, sender) in [("prerouting", &client), ("output", &rig.node)] {
            rig.node.sh(&format!("nft insert rule {table} nodeweir {chain} goto pick-2"));
            for protocol in PROTOCOLS {
                assert_eq!(sender.ask(protocol, front(family, 1)).label(), "one", "{chain}, {family}, {protocol:?}");
            }
        }
    }
}

#[test]
fn no_first_packet_is_lost_while_the_number_of_endpoints_changes() {
    let rig = Rig::new(&DUAL);
    let [client, one, two] = ["client", "one", "two"].map(|name| rig.add(name).0);
    let endpoints = [&one.addresses[..], &two.addresses];
    let mut proxy = Proxy::new(&rig.node);
    proxy.set(1, None, &endpoints);
    proxy.commit();
    // A sink overflows, so the node counts. It then drops the packet before conntrack keeps its flow, which makes
    // each datagram a first packet.
    rig.node.sh(&format!(
        "nft 'table inet tally {{
             chain sent {{ type filter hook prerouting priority -300; udp dport 80 counter; }}
             chain translated {{ type filter hook forward priority 0; udp dport {PORT} counter drop; }}; }}'"
    ));
    let flood = Flood::start(&client, &Family::ALL.map(|family| front(family, 1)));
    for round in 0..1000 {
        proxy.set(1, None, &endpoints[..1 + round % 2]);
        proxy.commit();
    }
    flood.advance();
    drop(flood);
    let [sent, translated] = ["sent", "translated"].map(|chain| rig.node.counted(chain));
    assert!(sent > 2000 && translated == sent, "{translated} of {sent} were translated");
}

#[test]
fn a_service_that_the_kernel_refuses_keeps_its_rules_and_blocks_no_other() {
    let rig = Rig::new(&DUAL);
    let [client, one, two] = ["client", "one", "two"].map(|name| rig.add(name).0);
    let _servers = [one.serve(PORT), two.serve(PORT)];
    let mut proxy = Proxy::new(&rig.node);
    (1..10).for_each(|number| proxy.set(number, None, &[&one.addresses]));
    proxy.commit();
    client.reaches(Tcp, front(V4, 4), &["one"]);
    let traffic = Traffic::start(&client, Tcp, &[front(V4, 4), front(V4, 5)]);

    // No API object gets this far: an IPv6 endpoint does not fit in the IPv4 map.
    (1..10).for_each(|number| proxy.set(number, None, &[&two.addresses]));
    proxy.set(4, None, &[&one.addresses, &[two.address(V6); 2]]);
    assert_eq!(proxy.commit(), ["default/4"]);
    assert_eq!([3, 4, 5].map(|number| client.ask(Tcp, front(V4, number)).label()), ["two", "one", "two"]);
    assert_eq!(client.ask(Tcp, front(V6, 4)).label(), "one", "its rules stay whole, in both families");
    proxy.set(4, None, &[&two.addresses]);
    assert_eq!(proxy.commit(), [""; 0]);
    assert_eq!(client.ask(Tcp, front(V4, 4)).label(), "two");
    traffic.finish_unharmed();
    assert!(!rig.node.sh("nft list tables").contains("trial"));

    proxy.set(4, None, &[&[two.address(V6); 2]]);
    assert_eq!(proxy.commit(), ["default/4"]);
    // Its endpoint has left, and the kernel takes no other.
    client.is_blocked(Tcp, front(V4, 4), (&client, front(V4, 5)));
    proxy.planner.set_service(Name::new("default", "4"), None);
    proxy.commit();
    Family::ALL.into_iter().for_each(|family| client.is_blocked(Tcp, front(family, 4), (&client, front(family, 5))));
}

#[test]
fn a_large_table_grows_past_the_room_that_it_was_loaded_with() {
    let rig = Rig::new(&DUAL);
    let [client, one, two] = ["client", "one", "two"].map(|name| rig.add(name).0);
    let _servers = [one.serve(PORT), two.serve(PORT)];
    let mut proxy = Proxy::new(&rig.node);
    let crowd = crowd(250);
    let crowd: Vec<_> = crowd.iter().map(|addresses| &addresses[..]).collect();
    proxy.set(1, None, &[&one.addresses]);
    (10..22).for_each(|number| proxy.set(number, None, &crowd));
    let mut proxy = Proxy::load(&rig.node, proxy.planner);
    let traffic = Traffic::start(&client, Tcp, &Family::ALL.map(|family| front(family, 1)));

    (22..70).for_each(|number| proxy.set(number, None, &crowd));
    proxy.set(2, None, &[&two.addresses]);
    assert_eq!(proxy.commit(), [""; 0]);
    assert_eq!(Family::ALL.map(|family| client.ask(Tcp, front(family, 2)).label()), ["two"; 2]);
    proxy.set(69, None, &[&one.addresses]);
    assert_eq!(proxy.commit(), [""; 0]);
    assert_eq!(Family::ALL.map(|family| client.ask(Tcp, front(family, 69)).label()), ["one"; 2]);
    traffic.finish_unharmed();
}

#[test]
fn a_service_moves_to_a_map_of_its_own_and_back() {
    let rig = Rig::new(&DUAL);
    let [client, server] = ["client", "server"].map(|name| rig.add(name).0);
    let _server = server.serve(PORT);
    let mut proxy = Proxy::new(&rig.node);
    for (family, range) in Family::ALL.into_iter().zip(["10.64.0.0/10", "fd00:60::/28"]) {
        server.ip(&format!("link set lo up\nroute add local {range} dev lo"));
        rig.node.ip(&format!("route add {range} via {}", server.address(family)));
    }
    let crowd = crowd(600);
    let empty = rig.node.ruleset();
    for range in [0..2, 0..300, 200..600, 0..3, 100..400] {
        proxy.set(1, None, &crowd[range].iter().map(|addresses| &addresses[..]).collect::<Vec<_>>());
        assert_eq!(proxy.commit(), [""; 0]);
        Family::ALL.into_iter().for_each(|family| client.reaches(Tcp, front(family, 1), &["server"]));
    }
    rig.node.sh("nft list ruleset");
    proxy.planner.set_service(Name::new("default", "1"), None);
    proxy.commit();
    assert_eq!(rig.node.ruleset(), empty);
}

#[test]
fn the_dns_program_steers_while_the_cache_has_a_socket() {
    let rig = Rig::new(&DUAL);
    let [client, server] = ["client", "server"].map(|name| rig.add(name).0);
    let pins = rig.lab.path("bpf");
    let _server = server.serve(53);
    bpf::prepare(&pins).unwrap();
    rig.node.enter(|| {
        let mut netlink = Netlink::open().unwrap();
        let index = netlink.route_to(client.address(V4), None).unwrap().unwrap().target.link().unwrap();
        // Twice, as after an upgrade.
        for _ in 0..2 {
            let mut program = DnsProgram::load(&pins, Logging::On).unwrap().0;
            program.attach(Hook::best(), index, &netlink.link_at(index).unwrap().unwrap().name).unwrap();
            for (family, cache) in Family::ALL.map(|family| (family, dns::cache_address(family))) {
                netlink.add_passive_address(cache).unwrap();
                dns_table::write(&Nftables::open().unwrap(), cache, 0x2000, 53).unwrap();
                program.steer(family, Some((server.address(family), cache)), 0x2000).unwrap();
                program.set_cache_answers(family, true).unwrap();
            }
        }
    });
    for family in Family::ALL {
        let flow = client.flow(Udp, server.at(family, 53));
        let at_cache = (dns::cache_address(family), 53);
        eventually_eq(|| flow.ask().label(), "server");
        let (datagrams, streams) =
            rig.node.enter(|| (UdpSocket::bind(at_cache).unwrap(), TcpListener::bind(at_cache).unwrap()));
        datagrams.set_read_timeout(Some(Duration::from_secs(10))).and_then(|()| streams.set_nonblocking(true)).unwrap();
        // In fragments.
        flow.0.send(&[0; 3000]).unwrap();
        assert_eq!(datagrams.recv(&mut [0; 4000]).unwrap(), 3000);
        let _connection = client.flow(Tcp, server.at(family, 53));
        eventually("the cache has the connection", || streams.accept().is_ok());
        drop((datagrams, streams));
        eventually_eq(|| [flow.ask(), client.ask(Tcp, server.at(family, 53))].map(|it| it.label()), ["server"; 2]);
    }
}

fn a_guarded_child_keeps_to_its_addresses(child: Child, hook: Hook) {
    let lab = Lab::enter();
    let [node, neighbour] = ["node", "neighbour"].map(|name| lab.host(name, Subnet::Near));
    let pod = Host::bare("pod");
    let pins = lab.path("bpf");
    let _server = neighbour.serve(PORT);
    let [granted, forged] = [200, 201].map(|host| Family::ALL.map(|it| Subnet::Near.address(it, host)));
    let mut netlink = node.enter(Netlink::open).unwrap();
    let namespace = Namespace::open(&pod.path()).unwrap();
    let parent = netlink.existing_link("eth0").unwrap();
    netlink
        .create_child(child, &parent, Edit { namespace: Some(&namespace), name: Some("net1"), ..Edit::default() })
        .unwrap();
    bpf::prepare(&pins).unwrap();
    pod.enter(|| {
        let mac = Netlink::open().unwrap().existing_link("net1").unwrap().mac;
        Guard::load(&pins, mac.0, Some(&granted)).unwrap().attach(hook, "net1", &pins).unwrap();
    });
    for ([v4, v6], passes) in [(granted, true), (forged, false)] {
        pod.ip(&format!("link set net1 up\naddress flush dev net1 scope global\naddress add {v4}/24 dev net1\naddress add {v6}/64 dev net1 nodad"));
        for family in Family::ALL {
            eventually_eq(|| pod.ask(Udp, neighbour.at(family, PORT)).label() == "neighbour", passes);
            node.reaches(Udp, neighbour.at(family, PORT), &["neighbour"]);
        }
        let traffic = Guard::traffic(&pins).unwrap();
        assert!(
            traffic.sent_bytes > 0 && traffic.received_packets > 0 && (traffic.dropped_packets == 0) == passes,
            "{traffic:?}"
        );
    }
}

#[test]
fn a_macvlan_child_is_guarded() {
    for hook in [Hook::best(), Hook::Clsact] {
        a_guarded_child_keeps_to_its_addresses(Child::Macvlan, hook);
    }
}

#[test]
#[ignore = "needs a kernel with ipvlan; `make test-matrix` runs it"]
fn an_ipvlan_child_is_guarded() {
    a_guarded_child_keeps_to_its_addresses(Child::Ipvlan, Hook::best());
}
