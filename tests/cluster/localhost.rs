//! NodePorts on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};

use nix::sys::signal::Signal;
use nodeweir_lab::*;

fn local(family: Family) -> SocketAddr {
    SocketAddr::new(family.localhost(), 30080)
}

fn node_port(more: Value) -> Value {
    let ports =
        ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 80, "nodePort": 30080}));
    json!({"spec": merge(json!({"type": "NodePort", "ports": ports}), more)})
}

fn all_reach(node: &Node, expected: &[&str]) {
    for family in Family::ALL {
        for protocol in [Tcp, Udp] {
            node.reaches(protocol, local(family), expected);
        }
    }
}

#[test]
fn they_work_when_the_settings_ask_for_them() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    cluster.service("web", node_port(json!({})), &[&pod]);
    for (flags, expected) in [
        (&[][..], "web"),
        (&["--iptables-localhost-nodeports=false"], "refused"),
        (&["--proxy-mode=nftables", "--nodeport-addresses=primary,localhost"], "web"),
        (&["--proxy-mode=nftables", "--nodeport-addresses=all"], "refused"),
        (&["--proxy-mode=nftables", "--nodeport-addresses=127.0.0.0/8,::1/128"], "web"),
    ] {
        node.start(Proxy::Nodeweir, flags);
        all_reach(&node, &[expected]);
    }
    assert_eq!(node.sh("cat /proc/sys/net/ipv4/conf/*/route_localnet | sort -u"), "0");
}

#[test]
fn they_obey_policy_and_affinity_and_follow_endpoints() {
    let cluster = Cluster::start();
    let a = cluster.node("a", Proxy::Nodeweir);
    let b = cluster.node("b", Proxy::Nodeweir);
    let near = a.pod("near");
    let far = b.pod("far");
    let web = cluster.service("web", node_port(json!({})), &[&near, &far]);
    all_reach(&a, &["near", "far"]);
    web.patch(json!({"spec": {"externalTrafficPolicy": "Local"}}));
    all_reach(&a, &["near"]);

    let flow = a.flow(Udp, local(V6));
    assert_eq!(flow.ask_with(20_000).label(), "near");
    web.patch(json!({"spec": {"externalTrafficPolicy": "Cluster"}}));
    web.set_pods(&[&far]);
    eventually_eq(|| flow.ask().label(), "far");

    web.set_pods(&[&near, &far]);
    all_reach(&a, &["near", "far"]);
    web.patch(json!({"spec": {"sessionAffinity": "ClientIP"}}));
    for protocol in [Tcp, Udp] {
        eventually_eq(|| a.survey(protocol, local(V4)).len(), 1);
    }
    web.set_pods(&[]);
    all_reach(&a, &["refused"]);
}

#[test]
fn only_a_connection_that_is_complete_ends_with_a_fin() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    cluster.service("web", node_port(json!({})), &[&pod]);
    node.reaches(Tcp, local(V4), &["web"]);
    // The server answers an unfinished line only at the end of the stream.
    let Flow(mut socket) = node.flow(Tcp, local(V4));
    socket.write_all(b"unfinished").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert!(std::io::read_to_string(socket).unwrap().starts_with("web "));

    // This client reads nothing until the agent has closed, with much of the answer still unsent.
    let Flow(mut slow) = node.flow(Tcp, local(V4));
    slow.set_recv_buffer_size(32_768).unwrap();
    slow.write_all(&[b'\n'; 20_000]).unwrap();
    slow.shutdown(Shutdown::Write).unwrap();
    let orphans = || node.sh("ss -Htnp state last-ack sport = :30080 | grep -vc users: || true");
    eventually_eq(orphans, "1");
    assert_eq!(std::io::read_to_string(slow).unwrap().lines().count(), 20_000);

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        all_reach(&node, &["web"]);
        let flows: [Flow; 2] = Family::ALL.map(|family| node.flow(Tcp, local(family)));
        assert!(flows.iter().all(|flow| flow.ask().label() == "web"));
        node.agent().signal(signal);
        node.agent.as_mut().unwrap().exit();
        for Flow(mut socket) in flows {
            assert_eq!(socket.read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset), "{signal}");
        }
        node.start(Proxy::Nodeweir, &[]);
    }
}

#[test]
fn a_taken_port_is_reported_and_retried() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    let other_listener = node.enter(|| TcpListener::bind(local(V4))).unwrap();
    cluster.service("web", node_port(json!({})), &[&pod]);
    assert!(node.agent().logs("cannot listen").contains("default/web"));
    eventually("it retries", || node.metric("kubeproxy_nftables_localhost_nodeport_listener_creation_failures") > 2.0);
    assert_eq!(node.agent().lines_with("cannot listen").len(), 1);
    drop(other_listener);
    all_reach(&node, &["web"]);
    assert_eq!(node.metric("kubeproxy_nftables_localhost_nodeport_listeners"), 4.0);
}

#[test]
fn sessions_are_bounded_and_shared_among_ports() {
    allow_many_files();
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pod = node.pod("web");
    let files_at_rest = node.metric("process_open_fds");
    cluster.service("web", node_port(json!({})), &[&pod]);
    all_reach(&node, &["web"]);
    let other = cluster.service("other", json!({"spec": {"type": "NodePort"}}), &[&pod]);
    let other = SocketAddr::new(V4.localhost(), other.number("/spec/ports/0/nodePort"));
    node.reaches(Tcp, other, &["web"]);

    // The reset of a session too many can come before the connect returns.
    let open = |protocol| node.try_flow(protocol, local(V4)).ok().filter(|flow| flow.ask().label() == "web");
    let held: Vec<_> = (0..5000).map_while(|_| open(Tcp)).collect();
    assert_eq!(held.len(), 4096);
    assert_eq!(node.metric("kubeproxy_nftables_localhost_nodeport_rejected_packets_total"), 1.0);
    let others: Vec<_> = (0..100).map(|_| node.flow(Tcp, other)).collect();
    assert!(others.iter().all(|flow| flow.ask().label() == "web"));
    assert_eq!(held.iter().filter(|flow| flow.ask().label() == "web").count(), 4096 - 100);
    drop((held, others));
    node.reaches(Tcp, local(V4), &["web"]);

    // UDP has no close, so the idlest session makes way.
    let held: Vec<_> = (0..4500).map_while(|_| open(Udp)).collect();
    assert_eq!(held.len(), 4500);
    let files = node.metric("process_open_fds") - files_at_rest;
    assert!(files < 4150.0, "the sessions and their listeners hold {files} files");

    // A quiet port gets sessions, and keeps them however many the busy one opens.
    let quiet = node.flow(Udp, other);
    let sink = pod.bind_udp(PORT + 1);
    let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/other-main-ipv4";
    assert_eq!(quiet.ask().label(), "web");
    cluster.api.patch(slice, json!({"ports": [{"name": "udp", "protocol": "UDP", "port": PORT + 1}]}));
    let session = || quiet.0.send(b"?").and_then(|_| sink.recv_from(&mut [0; 8])).map(|it| it.1);
    let first = within(std::time::Duration::from_secs(40), session);
    assert_eq!((0..4500).map_while(|_| open(Udp)).collect::<Vec<_>>().len(), 4500);
    assert_eq!(session().unwrap(), first);
}
