//! UDP flows, which keep their first translation until someone deletes them.

use std::net::{SocketAddr, UdpSocket};

use nodeweir_lab::*;

const DELETED: &str = "kubeproxy_conntrack_reconciler_deleted_entries_total";

fn all_reach(flows: &[Flow], expected: &str) {
    for flow in flows {
        let to = flow.0.peer_addr().unwrap().as_socket();
        eventually_eq(|| (to, flow.ask().label()), (to, expected.into()));
    }
}

#[test]
fn flows_leave_endpoints_that_stop_serving() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let externals = ["198.51.100.1", "2001:db8::1"];
    let balancers = ["198.51.100.2", "2001:db8::2"];
    let mut frontends: Vec<_> =
        [externals, balancers].concat().iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 80)).collect();
    frontends.extend(Family::ALL.map(|family| node.at(family, 30080)));
    // These begin before the Service exists, and so untranslated.
    let mut flows: Vec<_> = frontends.iter().map(|&to| client.flow(Udp, to)).collect();
    assert!(flows.iter().all(|flow| !matches!(flow.ask(), Outcome::Answered(_))));

    let object = json!({
        "spec": {"type": "LoadBalancer", "externalIPs": externals, "ports": [{"name": "udp", "protocol": "UDP", "port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": balancers.map(|ip| json!({"ip": ip}))}},
    });
    let dns = cluster.service("dns", object, &[&one]);
    flows.extend(Family::ALL.map(|family| client.flow(Udp, dns.cluster_ip(family))));
    all_reach(&flows, "one");

    let draining = one.endpoint(json!({"conditions": {"ready": false, "serving": true, "terminating": true}}));
    let reviews = || node.metric("kubeproxy_conntrack_reconciler_sync_duration_seconds_count");
    let before = reviews();
    dns.set_slice("main", &[draining, two.endpoint(json!({}))]);
    eventually("both families are reviewed", || reviews() >= before + 2.0);
    assert!(flows.iter().all(|flow| flow.ask().label() == "one"), "a flow left an endpoint that still serves");

    dns.set_pods(&[&two]);
    all_reach(&flows, "two");
    dns.set_pods(&[]);
    all_reach(&flows, "refused");
    dns.set_pods(&[&one]);
    all_reach(&flows, "one");
    dns.patch(json!({"spec": {"ports": [{"name": "udp", "protocol": "UDP", "port": 81, "nodePort": 30081}]}}));
    for flow in &flows {
        eventually("the flow to the old port ends", || flow.ask().label() != "one");
    }
    let last = client.flow(Udp, node.at(V4, 30081));
    eventually_eq(|| last.ask().label(), "one");
    dns.delete();
    eventually_eq(|| last.ask().label(), "refused");
}

#[test]
fn a_restart_keeps_valid_flows_and_ends_stale_ones() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let [kept, moved, deleted] = ["kept", "moved", "deleted"].map(|name| cluster.service(name, json!({}), &[&one]));
    let flows = [&kept, &moved, &deleted].map(|service| client.flow(Udp, service.cluster_ip(V4)));
    all_reach(&flows, "one");

    node.agent = None;
    moved.set_pods(&[&two]);
    deleted.delete();
    node.start(Proxy::Nodeweir, &[]);
    eventually_eq(|| flows.each_ref().map(|flow| flow.ask().label()), ["one", "two", "dropped"]);
    eventually_eq(|| node.metric(DELETED), 2.0);
}

#[test]
fn flows_of_others_are_never_deleted() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let external: Host = cluster.host("external", Subnet::Near);
    let _server: Server = external.serve(PORT);
    let ports =
        ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 80, "nodePort": 30080}));
    let dns = cluster.service(
        "dns",
        json!({"spec": {"type": "NodePort", "ports": ports, "externalIPs": [external.address(V4)]}}),
        &[&one],
    );
    let ours = client.flow(Udp, dns.cluster_ip(V4));
    eventually_eq(|| ours.ask().label(), "one");

    // An overlay on the NodePort's number, the Service's port elsewhere, its address on another port, and TCP.
    let outside = cluster.host("outside", Subnet::Near);
    let _servers = [outside.serve(30080), outside.serve(80)];
    let others = [
        node.flow(Udp, outside.at(V4, 30080)),
        node.flow(Udp, outside.at(V6, 30080)),
        client.flow(Udp, outside.at(V4, 80)),
        client.flow(Udp, external.at(V4, PORT)),
        client.flow(Tcp, dns.cluster_ip(V4)),
    ];
    // From here on these flows are silent, so an entry that is deleted does not come back.
    node.sysctl("net/netfilter/nf_conntrack_udp_timeout", 600);
    assert_eq!(others.each_ref().map(|flow| flow.ask().label()), ["outside", "outside", "outside", "external", "one"]);

    dns.set_pods(&[&two]);
    eventually_eq(|| ours.ask().label(), "two");
    dns.delete();
    eventually_eq(|| ours.ask().label(), "dropped");
    assert_eq!(client.ask(Udp, external.at(V4, PORT)).label(), "external");
    let entries = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
    for flow in &others {
        let [from, to] = [flow.0.local_addr(), flow.0.peer_addr()].map(|end| end.unwrap().as_socket().unwrap());
        let tuple = format!("src={} dst={} sport={} dport={} ", from.ip(), to.ip(), from.port(), to.port());
        assert!(entries.contains(&tuple), "{tuple}is not among\n{entries}");
    }
}

#[test]
fn a_quarter_of_a_million_flows_take_little_memory() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let dns = cluster.service("dns", json!({}), &[&one]);
    let flow = client.flow(Udp, dns.cluster_ip(V4));
    eventually_eq(|| flow.ask().label(), "one");

    // To the Service's port, so that the kernel's filter passes each of them to the agent.
    node.sysctl("net/netfilter/nf_conntrack_udp_timeout", 600);
    let sender = node.enter(|| UdpSocket::bind("127.0.0.1:80")).unwrap();
    for number in 0..250_000 {
        sender.send_to(&[], (std::net::Ipv4Addr::from_bits(0x7f01_0000 + number), 80)).unwrap();
    }
    let count = || node.sh("conntrack -C").parse::<u32>().unwrap();
    assert!(count() >= 250_000, "the machine's conntrack table is too small for this test");

    // Forgets the peak of the agent's start.
    std::fs::write(format!("/proc/{}/clear_refs", node.agent().id()), "5").unwrap();
    let before = node.agent().memory("VmRSS");
    dns.set_pods(&[&two]);
    eventually_eq(|| flow.ask().label(), "two");
    let added = node.agent().memory("VmHWM").saturating_sub(before);
    println!("reconciling added {added} KiB");
    assert!(added < 10 * 1024, "{added} KiB");
    assert!(count() >= 250_000);
    node.sh("conntrack -F");
}
