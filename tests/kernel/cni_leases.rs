//! No address is given twice, and none is lost.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::time::Instant;

use nodeweir_lab::*;

use crate::{DUAL, Rig};

/// Five addresses for pods.
const SMALL: [&str; 1] = ["10.244.1.0/29"];

fn last_byte((pod, _): &(Host, Call)) -> u8 {
    let IpAddr::V4(address) = pod.addresses[0] else { unreachable!() };
    address.octets()[3]
}

fn fill(rig: &Rig, prefix: &str) -> Vec<(Host, Call)> {
    let add = |number| {
        let (mut pod, call) = rig.sandbox(&format!("{prefix}{number}"));
        let result =
            call.run("ADD").inspect_err(|full| assert!(full.message.contains("10.244.1.0/29 is full"), "{full:?}"));
        pod.addresses = Call::addresses(&result.ok()?);
        Some((pod, call))
    };
    (0..10).map_while(add).collect()
}

#[test]
fn two_hundred_and_fifty_adds_at_once_get_distinct_addresses() {
    let rig = Rig::new(&DUAL);
    let calls: Vec<_> = (0..250).map(|number| rig.sandbox(&format!("pod{number}")).1).collect();
    let mut plugins: Vec<_> = calls.iter().map(|call| call.start("ADD")).collect();
    for plugin in &mut plugins {
        Call::send(plugin, calls[0].configuration.to_string().as_bytes());
    }
    let addresses = plugins.into_iter().flat_map(|plugin| Call::addresses(&Call::finish(plugin).unwrap()));
    assert_eq!(addresses.collect::<BTreeSet<_>>().len(), 500);
}

#[test]
fn a_plugin_killed_at_any_moment_neither_doubles_nor_leaks() {
    let rig = Rig::new(&SMALL);
    let live = [rig.add("live0"), rig.add("live1")];
    let started = Instant::now();
    let (_, timed) = rig.add("timed");
    let whole = started.elapsed();
    timed.run("DEL").unwrap();

    let mut random = fastrand::Rng::with_seed(4);
    let mut interrupt = |call: &Call, command| {
        let mut plugin = call.start(command);
        Call::send(&mut plugin, call.configuration.to_string().as_bytes());
        std::thread::sleep(whole.mul_f64(random.f64()));
        plugin.kill().unwrap();
        plugin.wait().unwrap();
    };
    for round in 0..60 {
        let (victim, call) = rig.sandbox(&format!("victim{round}"));
        interrupt(&call, "ADD");
        if round % 3 == 0 {
            interrupt(&call, "DEL");
        }
        let witness = rig.add(&format!("witness{round}"));
        let address = format!("inet {}/", witness.0.addresses[0]);
        assert!(![&victim, &live[0].0, &live[1].0].iter().any(|pod| pod.ip("address show").contains(&address)));
        witness.1.run("DEL").unwrap();
        // The runtime's DEL may be lost too.
        if round % 2 == 0 { drop(call.run("DEL").unwrap()) } else { victim.delete() }
    }
    let all: BTreeSet<_> = fill(&rig, "last").iter().chain(&live).map(last_byte).collect();
    assert_eq!(all, [2, 3, 4, 5, 6].into());
}

#[test]
fn a_freed_address_is_the_last_to_be_reused() {
    let rig = Rig::new(&SMALL);
    let pods = ["a", "b", "c"].map(|name| rig.add(name));
    pods[1].1.run("DEL").unwrap();
    pods[0].1.run("DEL").unwrap();
    assert_eq!(fill(&rig, "next").iter().map(last_byte).collect::<Vec<_>>(), [5, 6, 3, 2]);
    pods[0].1.run("STATUS").expect("a full range must not make the node NotReady");
}

#[test]
fn del_needs_no_namespace() {
    let rig = Rig::new(&SMALL);
    let pods = fill(&rig, "pod");
    pods[0].1.variable("CNI_NETNS", "").run("DEL").unwrap();
    pods[1].0.delete();
    pods[1].1.run("DEL").unwrap();
    for (_, call) in &pods[..2] {
        let check = call.variable("CNI_NETNS", "/run/netns/pod4").with(json!({"prevResult": {}}));
        assert_eq!(check.run("CHECK").unwrap_err().code, 3, "the lease is still there");
    }
    assert_eq!(rig.pod_links(), 3);
}

#[test]
fn only_leases_of_vanished_pods_are_reclaimed() {
    let rig = Rig::new(&SMALL);
    let pods = fill(&rig, "pod");
    pods[1].0.delete();
    pods[3].0.delete();
    assert_eq!(fill(&rig, "next").iter().map(last_byte).collect::<BTreeSet<_>>(), [3, 5].into());
}

#[test]
fn a_lost_or_damaged_database_spares_live_pods() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [(Damage, bool); 4] = [
        (|_| None, false),
        (|_| Some(Vec::new()), false),
        (|_| Some(vec![b'x'; 5000]), true),
        (|old| Some([&old[..100], &[0xff; 9000]].concat()), true),
    ];
    for (damage, reported) in damages {
        let rig = Rig::new(&SMALL);
        let live = [rig.add("a"), rig.add("b")];
        let path = rig.lab.path("state/leases.db");
        let old = fs::read(&path).unwrap();
        fs::remove_dir_all(rig.lab.path("state")).unwrap();
        if let Some(bytes) = damage(old) {
            fs::create_dir(rig.lab.path("state")).and_then(|()| fs::write(&path, bytes)).unwrap();
        }
        if reported {
            let failure = rig.sandbox("unlucky").1.run("ADD").unwrap_err();
            assert!(failure.code == 5 && failure.message.contains("leases.db is damaged"), "{failure:?}");
            assert!(rig.lab.path("state/leases.db.damaged").exists());
        }
        assert_eq!(fill(&rig, "next").iter().map(last_byte).collect::<BTreeSet<_>>(), [4, 5, 6].into());
        live[0].1.run("DEL").unwrap();
        assert_eq!(last_byte(&rig.add("again")), 2);
    }
}

#[test]
fn a_full_disk_is_named_and_loses_nothing() {
    let rig = Rig::new(&SMALL);
    rig.node.sh("mkdir /run/lab/state && mount -t tmpfs -o size=512k small /run/lab/state");
    let first = rig.add("first");
    rig.node.try_sh("cat /dev/zero >/run/lab/state/filler").unwrap_err();
    let failure = rig.sandbox("unlucky").1.run("ADD").unwrap_err();
    assert!(failure.code == 5 && failure.message.contains("disk is full"), "{failure:?}");
    assert_eq!(rig.pod_links(), 1);
    fs::remove_file(rig.lab.path("state/filler")).unwrap();
    assert_eq!([first, rig.add("second")].each_ref().map(last_byte), [2, 3]);
}

#[test]
fn a_database_from_a_later_version_is_left_alone() {
    let rig = Rig::new(&SMALL);
    let (_, call) = rig.add("pod");
    let database = rusqlite::Connection::open(rig.lab.path("state/leases.db")).unwrap();
    database.pragma_update(None, "user_version", 99).unwrap();
    drop(database);
    assert!(call.run("STATUS").unwrap_err().message.contains("has version 99"));
    assert!(!rig.lab.path("state/leases.db.damaged").exists());
}

#[test]
fn a_query_that_fails_is_not_taken_for_damage() {
    for (harm, heal) in [
        ("ALTER TABLE freed RENAME TO moved", "ALTER TABLE moved RENAME TO freed"),
        ("INSERT INTO freed (address) VALUES ('nonsense')", "DELETE FROM freed"),
    ] {
        let rig = Rig::new(&SMALL);
        let first = rig.add("first");
        let edit =
            |sql| rusqlite::Connection::open(rig.lab.path("state/leases.db")).unwrap().execute_batch(sql).unwrap();
        edit(harm);
        let failure = rig.sandbox("unlucky").1.run("ADD").unwrap_err();
        assert!(failure.code == 5 && failure.message.contains("cannot use lease database"), "{failure:?}");
        assert!(!rig.lab.path("state/leases.db.damaged").exists());
        edit(heal);
        assert_eq!([first, rig.add("second")].each_ref().map(last_byte), [2, 3]);
    }
}
