//! No connection is lost when the cache goes away from under it, whatever conntrack has missed.

use nix::sys::signal::Signal;
use nodeweir_lab::*;

use super::rig::{Rig, Target, exchange, sysctls};
use super::{OFF, ON, remains, start_without_ebpf};

#[test]
fn an_agent_that_was_killed_has_a_successor() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    for flags in [&[ON][..], &[ON, "--bpf-clsact"], &[OFF]] {
        rig.get_ahead_without_agent(&connections);
        rig.node.start(Proxy::Nodeweir, flags);
        rig.all_live(&connections);
    }
    assert_eq!(remains(&rig.node), "");
    // Conntrack has caught up, and needs no exception.
    assert!(!rig.is_liberal(&connections[0]));
}

#[test]
fn its_successor_cannot_read_the_pins() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    rig.get_ahead_without_agent(&connections);
    start_without_ebpf(&mut rig.node, OFF);
    assert_eq!(remains(&rig.node), "");
    rig.all_live(&connections);
    assert!(rig.is_liberal(&connections[0]));
}

#[test]
fn an_agent_that_exits_leaves_nothing_that_a_connection_needs() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    rig.get_ahead_without_agent(&connections);
    rig.node.agent().signal(Signal::SIGTERM);
    rig.node.agent().signal(Signal::SIGCONT);
    assert!(rig.node.agent.as_mut().unwrap().exit().success());
    connections.iter().for_each(|ends| (0..100).for_each(|_| exchange(ends)));
    start_without_ebpf(&mut rig.node, OFF);
    assert_eq!(remains(&rig.node), "");
    rig.all_live(&connections);
    assert!(!rig.is_liberal(&connections[0]));
}

#[test]
fn the_uplink_is_no_longer_one() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    let links = || rig.node.finding("fast-path")["detail"].as_str().unwrap().split(';').next().unwrap().to_owned();
    let before = links();
    std::thread::scope(|scope| {
        let (_is_busy, has_ended) = std::sync::mpsc::channel::<()>();
        let connections = &connections;
        scope.spawn(move || {
            while has_ended.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                connections.iter().for_each(exchange);
            }
        });
        for (family, flag) in Family::ALL.into_iter().zip(["-4", "-6"]) {
            let outside = rig.targets[2].server.address(family);
            let router = cluster.router.address(family);
            rig.node.sh(&format!("ip route add {outside} via {router} && ip {flag} route delete default"));
        }
        eventually("it has lost its programs", || links() != before);
    });
    rig.all_live(&connections);
}

/// An earlier release hid segments from conntrack, as the rule here does, and set these sysctls.
#[test]
fn the_sysctls_of_an_earlier_release_go_back_and_its_connections_live() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let Target { server, listener, .. } = &rig.targets[0];
    let direct = Target { to: server.at(V4, PORT), server: server.clone(), listener: listener.try_clone().unwrap() };
    let as_released = |node: &Node| {
        node.sysctl("net/netfilter/nf_conntrack_tcp_be_liberal", 1);
        node.sysctl("net/netfilter/nf_conntrack_tcp_timeout_unacknowledged", 86_400);
        let _before_linux_5_14 = node.try_sh("echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_ignore_invalid_rst");
    };
    let old = [rig.connect(&direct)];
    rig.node.start(Proxy::Nodeweir, &[OFF]);
    as_released(&rig.node);
    rig.node.sh("nft 'table ip hide { chain hide { type filter hook prerouting priority raw; notrack; }; }'");
    (0..100).for_each(|_| exchange(&old[0]));
    rig.node.sh("nft delete table ip hide");

    // The second agent finds the work half done.
    for switch in [OFF, ON] {
        rig.node.start(Proxy::Nodeweir, &[switch]);
        assert!(matches!(sysctls(&rig.node)[..], [0, (86_400..)] | [0, (86_400..), 0]));
        rig.all_live(&old);
        assert!(rig.entry_of(&old[0]).1 > 86_000);
    }
    rig.node.finds("fast-path", "ok", &["until those of an earlier release end"]);
    let _new = rig.connect_all();
    drop(old);
    eventually("all are back", || [0, 300, 0].starts_with(&sysctls(&rig.node)));

    // What the operator asks for stays.
    rig.node.agent = None;
    rig.node.sh("conntrack -F");
    as_released(&rig.node);
    rig.node.start(Proxy::Nodeweir, &[ON, "--conntrack-tcp-be-liberal"]);
    assert!([1, 300, 0].starts_with(&sysctls(&rig.node)));
    rig.node.start(Proxy::Nodeweir, &[ON]);
    assert!([1, 300, 0].starts_with(&sysctls(&rig.node)));
}

/// An earlier release removed the rest when its pod lacked the folder of the pins.
#[test]
fn programs_that_have_lost_their_table_and_marker_are_removed() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &[ON, dns::FLAG]);
    let _pod = node.pod("pod");
    node.start(Proxy::Nodeweir, &[OFF, "--bpf-dir=/run/lab/elsewhere"]);
    let has_pins = |node: &Node| ["bpf-dir/dns", "bpf-dir/fast-path"].map(|pins| node.folder(pins).exists());
    assert_eq!(has_pins(&node), [true; 2]);
    node.start(Proxy::Nodeweir, &[OFF]);
    assert_eq!(has_pins(&node), [false; 2]);
}
