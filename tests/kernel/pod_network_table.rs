//! The pod network's table, through its updates. The cluster tier tries the tunnel itself.

use std::collections::BTreeSet;

use ipnet::IpNet;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::pod_network::{Forgery, PodNetworkTable};
use nodeweir_lab::*;
use nodeweir_model::arbitrary::ip;
use nodeweir_model::pod_network::{EncryptionInputs, MasqueradePorts, TableChange, TableInputs};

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
        nodes: [rig.node.address(family).into(), ip(family, 1, round).into()].into(),
        tunnelled: [ip(family, 2, round).into()].into(),
        pods: [ip(family, 2, round).into()].into(),
        excluded: Vec::new(),
        has_node_routes: false,
        narrow_path: None,
        multipath_source: None,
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
            nodes: [own_address.into()].into(),
            tunnelled: BTreeSet::new(),
            pods: BTreeSet::new(),
            excluded: vec![own_address.into()],
            has_node_routes: false,
            narrow_path: None,
            multipath_source: None,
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

/// This node has the range 0 of eight adjacent ones, and the tunnel leads to `others`.
fn among(family: Family, others: impl IntoIterator<Item = u8> + Clone) -> TableInputs {
    let whole: IpNet = ["10.9.0.0/21", "fd00:9::/61"][family as usize].parse().unwrap();
    let range = |number: u8| whole.subnets(whole.prefix_len() + 3).unwrap().nth(number.into()).unwrap();
    let ranges: BTreeSet<IpNet> = others.clone().into_iter().map(range).collect();
    let nodes: BTreeSet<IpNet> = others.into_iter().map(|number| ip(family, 1, number).into()).collect();
    TableInputs {
        own_address: None,
        own_range: Some(range(0)),
        nodes: nodes.clone(),
        tunnelled: ranges.clone(),
        pods: ranges.clone(),
        excluded: Vec::new(),
        has_node_routes: false,
        narrow_path: None,
        multipath_source: None,
        tunnel_port: 4789,
        masquerade_ports: MasqueradePorts::Random,
        encrypted: Some(EncryptionInputs { ranges, nodes, port: 51820, nat: None }),
    }
}

#[test]
fn changes_of_single_nodes_leave_no_gap_and_end_as_a_load_does() {
    let rig = Rig::new(&DUAL);
    let outsider = rig.lab.host("outsider", Subnet::Near);
    let fresh = rig.lab.host("fresh", Subnet::Near);
    rig.node.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
    let load = |host: &Host, inputs: TableInputs, family: Family| {
        PodNetworkTable::load(host.enter(Nftables::open).unwrap(), family, inputs).unwrap()
    };
    // From both ends of the one range that stays.
    let mut streams = Vec::new();
    for family in Family::ALL {
        let range: IpNet = among(family, [3]).tunnelled.pop_first().unwrap();
        for source in [range.network(), range.broadcast()] {
            streams.push((outsider.forge(source), rig.node.at(family, 4000), b"forged".to_vec()));
        }
    }
    let sink = rig.node.sink(4000);
    let flood = Flood::of(streams);
    sink.gets_some();
    let mut tables = Family::ALL.map(|family| load(&rig.node, among(family, []), family));
    let mut present: BTreeSet<u8> = BTreeSet::new();
    let mut toggle = |number: u8| {
        let old: Option<u8> = present.take(&number);
        let new: Option<u8> = old.is_none().then_some(number);
        present.extend(new);
        for (family, table) in Family::ALL.into_iter().zip(&mut tables) {
            table.change(&TableChange { old: among(family, old), new: among(family, new) }).unwrap();
        }
    };
    toggle(3);
    flood.advance();
    sink.take();
    let mut random = fastrand::Rng::with_seed(1);
    (0..300).for_each(|_| toggle(random.choice([1, 2, 4, 5, 6, 7]).unwrap()));
    sink.got_nothing();
    drop(flood);

    for family in Family::ALL {
        load(&fresh, among(family, present.clone()), family);
    }
    assert_eq!(rig.node.ruleset(), fresh.ruleset());

    // A range that swallows the others.
    for (family, table) in Family::ALL.into_iter().zip(&mut tables) {
        let inputs = TableInputs { excluded: vec![family.everything()], ..among(family, [3, 4]) };
        table.update(inputs.clone()).unwrap();
        load(&fresh, inputs, family);
    }
    assert_eq!(rig.node.ruleset(), fresh.ruleset());
}
