//! The pod network's table, through its updates. The cluster tier tries the tunnel itself.

use nodeweir_kernel::Nftables;
use nodeweir_kernel::pod_network::{Forgery, PodNetworkTable};
use nodeweir_lab::*;
use nodeweir_model::arbitrary::ip;
use nodeweir_model::pod_network::{MasqueradePorts, TableInputs};

use crate::{DUAL, Rig};

#[test]
fn no_update_or_load_passes_a_forged_packet() {
    let rig = Rig::new(&DUAL);
    let [victim, friend] = ["victim", "friend"].map(|name| rig.add(name).0);
    let outsider = rig.lab.host("outsider", Subnet::Near);
    rig.node.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
    let nftables = rig.node.enter(Nftables::open).unwrap();
    let settings = |family: Family, round: u8| TableInputs {
        own_address: Some(rig.node.address(family)),
        own_range: DUAL[family as usize].parse().ok(),
        nodes: vec![rig.node.address(family).into(), ip(family, 1, round).into()],
        tunnelled: vec![ip(family, 2, round).into()],
        pods: vec![ip(family, 2, round).into()],
        excluded: Vec::new(),
        tunnel_port: 4789,
        masquerade_ports: MasqueradePorts::Random,
        encrypted: None,
    };
    let load = |family| PodNetworkTable::load(nftables.clone(), family, settings(family, 0)).unwrap();
    let mut streams = Vec::new();
    for family in Family::ALL {
        outsider.ip(&format!("route add {} via {}", victim.address(family), rig.node.address(family)));
        streams.push((outsider.forge(friend.address(family)), victim.at(family, 4000), b"source".to_vec()));
        streams.push((outsider.udp(family), rig.node.at(family, 4789), b"\x08\0\0\0\0nw\0".to_vec()));
    }
    let sinks = [victim.sink(4000), rig.node.sink(4789)];
    let flood = Flood::of(streams);
    sinks.iter().for_each(Sink::gets_some);

    let mut tables = Family::ALL.map(load);
    flood.advance();
    sinks.iter().for_each(|sink| drop(sink.take()));
    for round in 1..=250 {
        Family::ALL
            .into_iter()
            .zip(&mut tables)
            .for_each(|(family, table)| table.update(settings(family, round)).unwrap());
        if round % 25 == 1 {
            tables = Family::ALL.map(load);
        }
    }
    sinks.iter().for_each(Sink::got_nothing);
    assert!(Forgery::ALL.iter().all(|&forgery| PodNetworkTable::drops(&nftables, V6, forgery).unwrap() > 0));

    // Another VXLAN network on the same port is none of our business.
    drop(flood);
    outsider.udp(V4).send_to(b"\x08\0\0\0\0nx\0", rig.node.at(V4, 4789)).unwrap();
    sinks[1].gets_some();
    rig.node.sh("nft list ruleset");
}

#[test]
fn a_node_that_is_excluded_from_masquerading_takes_no_forged_source() {
    let rig = Rig::new(&DUAL);
    let (pod, _) = rig.add("pod");
    let outsider = rig.lab.host("outsider", Subnet::Near);
    rig.node.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
    let nftables = rig.node.enter(Nftables::open).unwrap();
    let sink = rig.node.sink(4000);
    for family in Family::ALL {
        let own_address = rig.node.address(family);
        let inputs = TableInputs {
            own_address: Some(own_address),
            own_range: DUAL[family as usize].parse().ok(),
            nodes: vec![own_address.into()],
            tunnelled: Vec::new(),
            pods: Vec::new(),
            excluded: vec![own_address.into()],
            tunnel_port: 4789,
            masquerade_ports: MasqueradePorts::Random,
            encrypted: None,
        };
        let target = rig.node.at(family, 4000);
        let forger = outsider.forge(pod.address(family));
        forger.send_to(b"forged", target).unwrap();
        sink.gets_some();

        PodNetworkTable::load(nftables.clone(), family, inputs).unwrap();
        forger.send_to(b"forged", target).unwrap();
        let drops = || PodNetworkTable::drops(&nftables, family, Forgery::Source).unwrap();
        eventually("the forged packet is dropped", || drops() == 1);
        sink.got_nothing();

        for honest in [&pod, &outsider] {
            honest.udp(family).send_to(b"honest", target).unwrap();
            sink.gets_some();
        }
    }
}
