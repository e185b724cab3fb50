//! Conntrack sees few of a cached connection's segments, and must judge it as if it had seen all. The ends here are
//! the kernel's own TCP.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use etherparse::TcpHeader;
use nix::sys::signal::Signal;
use nix::sys::socket::setsockopt;
use nodeweir_lab::*;
use socket2::{Domain, SockRef, Socket, Type};

use super::raw::{self, Wire};
use super::rig::{Ends, Rig, exchange, listen, pass, sysctls};

/// Returns the client's address.
fn reset(mut ends: Ends, side: usize) -> SocketAddr {
    let client = ends[0].local_addr().unwrap();
    ends.swap(0, side);
    let [closing, mut other] = ends;
    SockRef::from(&closing).set_linger(Some(Duration::ZERO)).unwrap();
    drop(closing);
    assert_eq!(other.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    client
}

fn canonical(address: std::io::Result<SocketAddr>) -> SocketAddr {
    address.map(|it| SocketAddr::new(it.ip().to_canonical(), it.port())).unwrap()
}

#[test]
fn it_sees_each_step_of_a_close() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    for (target, first) in rig.targets.iter().zip([0, 1, 1, 0]) {
        let ends = rig.connect(target);
        // With a delayed acknowledgement outstanding, the FIN would be sent twice, and count as both.
        ends.iter().for_each(|end| SockRef::from(end).set_tcp_quickack(true).unwrap());
        ends[first].shutdown(Shutdown::Write).unwrap();
        eventually_eq(|| rig.entry_of(&ends).0, "CLOSE_WAIT");
        let client = ends[0].local_addr().unwrap();
        (0..100).for_each(|_| pass(&ends[1 - first], &ends[first]));
        ends[1 - first].shutdown(Shutdown::Write).unwrap();
        eventually_eq(|| rig.entry(client).0, "TIME_WAIT");
    }
    assert_eq!(rig.node.counted("invalid"), 0);
    eventually_eq(|| rig.node.metric("nodeweir_fast_path_connections"), 0.0);
}

#[test]
fn a_stray_reset_ends_nothing() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    // A reset that conntrack believed would cost the entry within the silence below.
    rig.node.sysctl("net/netfilter/nf_conntrack_tcp_timeout_close", 1);
    let cases = Vec::from_iter(rig.targets.iter().flat_map(|target| [(target, 0), (target, 1)]));
    let connections = Vec::from_iter(cases.iter().map(|(target, _)| rig.connect(target)));
    for ((target, side), ends) in cases.into_iter().zip(&connections) {
        let hosts = [&rig.client.host, &target.server];
        let family = Family::of(target.to.ip());
        rig.get_ahead(ends);
        let listener = Wire::new(hosts[1 - side], family);
        pass(&ends[side], &ends[1 - side]);
        let port = ends[1 - side].local_addr().unwrap().port();
        let mut heard = listener.take().into_iter().filter(|it| it.destination.port() == port);
        let (last, _) = heard.find_map(|it| it.tcp.filter(|(_, length)| *length == 1)).unwrap();

        let header = TcpHeader { rst: true, ..TcpHeader::new(0, 0, last.sequence_number.wrapping_add(1 << 30), 0) };
        let [from, to] = [ends[side].local_addr(), ends[side].peer_addr()].map(canonical);
        let packet = raw::segment(raw::ip_header(from.ip(), to.ip()), from, to, header, &[]);
        Wire::new(hosts[side], family).send(&packet, to.ip());
    }
    eventually_eq(|| rig.node.counted("invalid"), 8);
    for ends in &connections {
        eventually("it has been silent for three seconds", || (86_000..=86_397).contains(&rig.entry_of(ends).1));
        pass(&ends[1], &ends[0]);
    }
}

#[test]
fn a_connection_whose_peer_vanishes_is_soon_forgotten_even_without_the_agent() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    rig.get_ahead_without_agent(&connections);
    rig.targets.iter().for_each(|target| raw::deafen(&target.server));
    for ends in &connections {
        (&ends[0]).write_all(b"anyone there?").unwrap();
        eventually("it is kept for five minutes", || matches!(rig.entry_of(ends), (_, 200..=300)));
    }
}

#[test]
fn after_the_clients_reset_its_next_connection_on_those_ports_gets_a_ready_endpoint() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let targets = &rig.targets[..2];
    let connections = Vec::from_iter(targets.iter().map(|target| rig.connect(target)));
    let next = rig.node.pod("next");
    let terminating = json!({"ready": false, "serving": true, "terminating": true});
    let old = json!({"addresses": rig.targets[0].server.addresses, "nodeName": "a", "conditions": terminating});
    rig.service.set_slice("main", &[old, next.endpoint(json!({}))]);
    // Until then, the old endpoint's listener takes the connection and does not answer.
    targets.iter().for_each(|target| rig.client.reaches(Tcp, target.to, &["next"]));

    rig.node.agent().signal(Signal::SIGSTOP);
    for (target, ends) in targets.iter().zip(connections) {
        rig.get_ahead(&ends);
        let reused = reset(ends, 0);
        let socket = rig.client.enter(|| Socket::new(Domain::for_address(target.to), Type::STREAM, None)).unwrap();
        when_free(|| socket.bind(&reused.into()));
        socket
            .set_read_timeout(Some(Duration::from_secs(20)))
            .and_then(|()| socket.connect(&target.to.into()))
            .unwrap();
        assert_eq!(Flow(socket).ask().label(), "next");
    }
}

#[test]
fn it_keeps_a_connection_that_falls_silent_while_the_agent_is_down() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    rig.node.agent = None;
    for ends in &connections {
        let is_kept_for_a_day = || matches!(rig.entry_of(ends), (state, 86_000..) if state == "ESTABLISHED");
        rig.get_ahead(ends);
        eventually("it is kept for a day", is_kept_for_a_day);

        // The receiver's window closes, and opens again.
        let [mut sender, mut receiver] = ends.each_ref();
        let mut sent = 0;
        sender.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        while let Ok(length) = sender.write(&[0; 1 << 16]) {
            sent += length;
        }
        eventually("it is kept for five minutes", || rig.entry_of(ends).1 <= 300);
        receiver.read_exact(&mut vec![0; sent]).unwrap();
        eventually("it is kept for a day again", is_kept_for_a_day);
    }
    for ends in &connections {
        eventually("its flows have ended", || rig.entry_of(ends).1 <= 86_397);
    }
    rig.all_live(&connections);
}

/// By then the sequence numbers have covered over half their range, in thousands of windows.
#[test]
fn a_reset_passes_after_three_gibibytes() {
    let cluster = Cluster::start();
    let mut rig = Rig::new(&cluster);
    let [mut client, mut server] = rig.connect(&rig.targets[0]);
    rig.node.agent = None;
    let chunk = Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..3 << 10).for_each(|_| server.write_all(&chunk).unwrap()));
        let mut arrived = vec![0; chunk.len()];
        for number in 0..3 << 10 {
            client.read_exact(&mut arrived).unwrap();
            assert!(arrived == chunk, "mebibyte {number} differs");
        }
    });
    assert_eq!(rig.entry(reset([client, server], 1)).0, "CLOSE");
    assert_eq!(rig.node.counted("invalid"), 0);
}

/// Steering spreads a link's packets over the CPUs, and a catch-up must keep its order all the same.
#[test]
fn both_ends_stream_at_once_under_receive_packet_steering() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    let steer = "for queue in /sys/class/net/[en]*/queues/rx-*; do echo 1 >$queue/rps_cpus; done";
    run(rig.node.command("sh").args(["-ec", steer]));
    let before = rig.node.metric("nodeweir_fast_path_hits");
    std::thread::scope(|scope| {
        for [client, server] in &connections {
            for (mut from, to) in [(client, server), (server, client)] {
                scope.spawn(move || (0..4000).for_each(|_| from.write_all(&[0; 10_000]).unwrap()));
                scope.spawn(move || std::io::copy(&mut to.take(40_000_000), &mut std::io::sink()).unwrap());
            }
        }
    });
    assert!(rig.node.metric("nodeweir_fast_path_hits") > before + 100.0);
    rig.all_live(&connections);
}

/// Each of these loses the stand-ins on one of their two ways.
#[test]
fn a_catch_up_gets_past_a_new_mac_and_past_notrack_on_loopback() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let connections = rig.connect_all();
    rig.get_ahead_without_agent(&connections);
    let mac = "02:00:00:00:77:01";
    rig.node.ip(&format!("link set eth0 address {mac}"));
    for family in Family::ALL {
        cluster.router.ip(&format!("neighbour replace {} dev br10 lladdr {mac}", rig.node.address(family)));
    }
    let catch_up_on_all = || {
        for ends in &connections {
            eventually("its flows have ended", || (86_000..=86_397).contains(&rig.entry_of(ends).1));
        }
        rig.all_live(&connections);
    };
    catch_up_on_all();

    rig.node
        .sh("nft 'table inet tuned { chain quick { type filter hook prerouting priority raw; iif lo notrack; }; }'");
    rig.get_ahead_without_agent(&connections);
    catch_up_on_all();
}

#[allow(unsafe_code, reason = "nix's macro calls setsockopt")]
mod options {
    use nix::{setsockopt_impl, sockopt_impl};

    sockopt_impl!(Ip, SetOnly, libc::IPPROTO_IP, libc::IP_OPTIONS, [u8; 8]);
    sockopt_impl!(Destination, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, [u8; 8]);
}

/// The checksum of such a segment is unfinished, and lies beyond the end of a stand-in.
#[test]
fn a_connection_takes_up_ip_options() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let connections = [&rig.targets[0], &rig.targets[1]].map(|target| rig.connect(target));
    rig.get_ahead_without_agent(&connections);
    setsockopt(&connections[0][0], options::Ip, &[1; 8]).unwrap();
    setsockopt(&connections[1][0], options::Destination, &[0, 0, 1, 4, 0, 0, 0, 0]).unwrap();
    connections.iter().for_each(exchange);
    rig.all_live(&connections);
}

#[test]
fn the_nodes_own_connections_keep_the_kernels_checks() {
    let cluster = Cluster::start();
    let rig = Rig::new(&cluster);
    let _cached = rig.connect_all();
    assert!([0, 300, 0].starts_with(&sysctls(&rig.node)));
    let peer = cluster.host("peer", Subnet::Near);
    let listener = listen(&peer);
    let ends = [TcpStream::from(rig.node.flow(Tcp, peer.at(V4, PORT)).0), listener.accept().unwrap().0];
    (0..100).for_each(|_| exchange(&ends));
    raw::deafen(&peer);
    (&ends[0]).write_all(b"anyone there?").unwrap();
    assert!(rig.entry_of(&ends).1 <= 300);
}
