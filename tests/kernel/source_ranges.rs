//! A load balancer's source ranges, while they change and while the table is loaded again.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use nodeweir_lab::*;
use nodeweir_model::arbitrary::{ip, ready_endpoint};
use nodeweir_model::services::{self, Locality, Name, ServicePort, Slice, SlicePort};

use crate::proxy::Proxy;
use crate::{DUAL, Rig};

const SINK_PORT: u16 = 4000;

fn balancer(family: Family) -> SocketAddr {
    (ip(family, 200, 1), 80).into()
}

/// `welcome` and 2,000 others of each family, which differ in each version.
fn describe(proxy: &mut Proxy, version: u32, welcome: &Host, server: &Host) {
    let others = (0..2000).map(|number| 2 * (2000 * version + number)).flat_map(|host: u32| -> [IpAddr; 2] {
        [
            Ipv4Addr::from_bits(0x6440_0000 + host).into(),
            Ipv6Addr::from_bits((0x2001_0db8 << 96) + u128::from(host)).into(),
        ]
    });
    let name = Name::new("default", "web");
    let service = services::Service {
        cluster_ips: Family::ALL.map(|family| ip(family, 96, 1)).into(),
        load_balancer_ips: Family::ALL.map(|family| balancer(family).ip()).into(),
        source_ranges: others.chain(welcome.addresses.iter().copied()).map(IpNet::from).collect(),
        ports: [ServicePort { name: "".into(), protocol: Udp, port: 80, node_port: None }].into(),
        ..Default::default()
    };
    proxy.planner.set_service(name.clone(), Some(service));
    for family in Family::ALL {
        let ports = [SlicePort { name: "".into(), protocol: Udp, port: SINK_PORT }].into();
        let endpoints = [ready_endpoint(server.address(family), Locality::Here)].into();
        let slice = Slice { service: name.clone(), family, ports, endpoints };
        proxy.planner.set_slice(Name::new(family.name(), "web"), Some(slice));
    }
}

#[test]
fn no_change_and_no_reload_drops_an_allowed_client_or_admits_another() {
    let rig = Rig::new(&DUAL);
    let [welcome, stranger, server] = ["welcome", "stranger", "server"].map(|name| rig.add(name).0);
    let mut proxy = Proxy::new(&rig.node);
    describe(&mut proxy, 0, &welcome, &server);
    assert_eq!(proxy.commit(), [""; 0]);
    // The Service masquerades, so clients are told by what they send. A datagram is counted on its way to the server and
    // then dropped, so that it leaves no conntrack entry and the next one meets the rules again.
    let [from_welcome, from_stranger] = [b'w', b's'].map(|letter| format!("udp dport {SINK_PORT} @th,64,8 {letter}"));
    rig.node.sh(&format!(
        "nft 'table inet tally {{
           chain sent {{ type filter hook prerouting priority -300; udp dport 80 @th,64,8 {} counter; }}
           chain arrived {{ type filter hook forward priority 0; {from_welcome} counter; }}
           chain intruded {{ type filter hook forward priority 1; {from_stranger} counter; }}
           chain forget {{ type filter hook forward priority 2; meta l4proto udp drop; }}
         }}'",
        b'w'
    ));
    let stream = |client: &Host, family| (client.udp(family), balancer(family), client.name.clone().into_bytes());
    let flood =
        Flood::of(Family::ALL.into_iter().flat_map(|it| [stream(&welcome, it), stream(&stranger, it)]).collect());
    for version in 1..=12 {
        describe(&mut proxy, version, &welcome, &server);
        match version % 3 {
            0 => proxy = Proxy::load(&rig.node, std::mem::take(&mut proxy.planner)),
            _ => assert_eq!(proxy.commit(), [""; 0]),
        }
        if version % 4 == 0 {
            proxy = Proxy::load(&rig.node, std::mem::take(&mut proxy.planner));
        }
    }
    flood.advance();
    drop(flood);
    eventually_eq(|| rig.node.counted("sent") - rig.node.counted("arrived"), 0);
    assert!(rig.node.counted("arrived") > 2000);
    assert_eq!(rig.node.counted("intruded"), 0);

    // Only the list in use is left, and a reload undoes what another program has added to it.
    let sets: String = rig.node.sh("nft --terse list table ip nodeweir | grep -o 'set sources-[0-9a-f]*'");
    assert_eq!(sets.lines().count(), 1);
    rig.node.sh(&format!("nft add element ip nodeweir {} '{{ {} }}'", &sets[4..], stranger.address(V4)));
    rig.node.sh("nft delete table inet tally");
    let _proxy = Proxy::load(&rig.node, proxy.planner);
    let sink = server.sink(SINK_PORT);
    drop(Flood::start(&stranger, &[balancer(V4)]));
    sink.got_nothing();
    welcome.udp(V4).send_to(b"welcome", balancer(V4)).unwrap();
    sink.gets_some();
}
