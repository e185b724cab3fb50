//! Clients that try again from the same port, and so meet their old conntrack entry.

use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

const DELETED: &str = "kubeproxy_conntrack_reconciler_deleted_entries_total";
const SEARCHES: &str = "kubeproxy_conntrack_reconciler_sync_duration_seconds_count";

/// The kernel repeats its SYN until that gets an answer.
fn dial(client: &Host, to: SocketAddr) -> Socket {
    let socket = client.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.connect(&to.into()).unwrap_err().raw_os_error(), Some(nix::libc::EINPROGRESS));
    socket
}

fn unanswered(node: &Node) -> usize {
    node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6").lines().filter(|it| it.contains("SYN_SENT")).count()
}

fn all_get_through(sockets: Vec<Socket>, server: &str) {
    for socket in sockets {
        eventually(&format!("{:?} connects", socket.local_addr().unwrap().as_socket()), || socket.peer_addr().is_ok());
        socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(5)))).unwrap();
        assert_eq!(Flow(socket).ask().label(), server);
    }
}

/// A pod that takes packets and answers none.
fn silence(pod: &Pod) {
    pod.sh("nft 'table inet silence { chain input { type filter hook input priority 0; meta l4proto { 6, 132 } drop; }; }'");
}

/// A Service with every kind of address, and those addresses but its ClusterIPs.
fn every_kind(node: &Node) -> (Value, Vec<SocketAddr>) {
    let externals = ["198.51.100.1", "2001:db8::1"];
    let balancers = ["198.51.100.2", "2001:db8::2"];
    let ports =
        ["TCP", "SCTP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 80, "nodePort": 30080}));
    let object = json!({
        "spec": {"type": "LoadBalancer", "externalIPs": externals, "ports": ports},
        "status": {"loadBalancer": {"ingress": balancers.map(|ip| json!({"ip": ip}))}},
    });
    let addresses = externals.into_iter().chain(balancers).map(|ip| SocketAddr::new(ip.parse().unwrap(), 80));
    (object, addresses.chain(Family::ALL.map(|family| node.at(family, 30080))).collect())
}

/// Also runs on the older kernels.
pub fn retries_follow_the_service(cluster: &Cluster, node: &Node, [client, dead, live]: [&Pod; 3]) {
    let (object, mut frontends) = every_kind(node);
    let service = cluster.service("retried", object, &[dead]);
    frontends.extend(Family::ALL.map(|family| service.cluster_ip(family)));
    let from = |to: &SocketAddr| client.at(Family::of(to.ip()), 5000);
    let associate = |server: &str| {
        frontends
            .iter()
            .for_each(|to| eventually_eq(|| (to, client.ask_from(Sctp, from(to), *to).label()), (to, server.into())));
    };
    associate(&dead.name);
    frontends.iter().for_each(|&to| client.reaches(Tcp, to, &[&dead.name]));
    let established: Vec<_> = frontends.iter().map(|&to| client.flow(Tcp, to)).collect();

    silence(dead);
    assert!(frontends.iter().all(|to| client.ask_from(Sctp, from(to), *to) == Outcome::Dropped));
    let before = unanswered(node);
    let sockets: Vec<_> = frontends.iter().map(|&to| dial(client, to)).collect();
    eventually("all handshakes are stuck", || unanswered(node) >= before + sockets.len());
    service.set_pods(&[live]);
    all_get_through(sockets, &live.name);
    associate(&live.name);

    dead.sh("nft delete table inet silence");
    assert!(established.iter().all(|flow| flow.ask().label() == dead.name), "an established connection has ended");
    service.delete();
}

#[test]
fn a_retry_leaves_a_dead_endpoint_and_established_connections_stay() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let pods: [Pod; 3] = ["client", "dead", "live"].map(|name| node.pod(name));
    retries_follow_the_service(&cluster, &node, pods.each_ref());
    an_association_stays_while_its_endpoint_is_listed(&cluster, pods.each_ref());
}

fn an_association_stays_while_its_endpoint_is_listed(cluster: &Cluster, [client, old, new]: [&Pod; 3]) {
    let service: Service = cluster.service("associated", json!({}), &[old]);
    let all_inits_reach = |server: &Pod, port: u16| {
        for family in Family::ALL {
            let from: SocketAddr = client.at(family, port);
            eventually_eq(|| client.ask_from(Sctp, from, service.cluster_ip(family)).label(), server.name.clone());
        }
    };
    all_inits_reach(old, 5001);
    let closing = Family::ALL.map(|family| client.associate(5003, service.cluster_ip(family)));
    let associations = Family::ALL.map(|family| client.associate(5002, service.cluster_ip(family)));
    let answers = || associations.each_ref().map(|ask| ask().label());
    assert_eq!(answers(), [old.name.as_str(); 2]);

    let unready: Value = old.endpoint(json!({"conditions": {"ready": false, "serving": false}}));
    service.set_slice("main", &[unready, new.endpoint(json!({}))]);
    // The check that moves these has seen the associations too.
    all_inits_reach(new, 5001);
    drop(closing);
    Family::ALL.into_iter().for_each(|family| client.abort_association(5003, service.cluster_ip(family)));
    all_inits_reach(new, 5003);
    assert_eq!(answers(), [old.name.as_str(); 2]);

    service.set_pods(&[new]);
    eventually("the associations end", || !answers().contains(&old.name));
}

#[test]
fn a_retry_finds_a_service_that_came_later_and_no_other_handshake_is_touched() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, live, dead] = ["client", "live", "dead"].map(|name| node.pod(name));
    let (object, frontends) = every_kind(&node);
    silence(&dead);
    for family in Family::ALL {
        let range = if family == V4 { "198.51.100.0/24" } else { "2001:db8::/64" };
        node.ip(&format!("route add {range} via {}", dead.address(family)));
    }
    node.sh(
        "nft 'table inet silence { chain output { type filter hook output priority -300; tcp sport 30080 drop; }; }'",
    );
    dead.sh("nft 'table inet silence { chain early { type filter hook prerouting priority 0; tcp dport 80 drop; }; }'");
    let slow = cluster.service("slow", json!({}), &[&dead]);
    let marker = cluster.service("marker", json!({}), &[&live]);
    client.reaches(Tcp, marker.cluster_ip(V6), &["live"]);

    let _others = [dial(&client, dead.at(V4, 80)), dial(&client, slow.cluster_ip(V4))];
    let sockets: Vec<_> = frontends.iter().map(|&to| dial(&client, to)).collect();
    eventually_eq(|| unanswered(&node), 2 + sockets.len());
    // A start must find them too.
    node.agent = None;
    cluster.service("late", object, &[&live]);
    node.start(Proxy::Nodeweir, &[]);
    all_get_through(sockets, "live");
    assert_eq!((node.metric(DELETED), unanswered(&node)), (frontends.len() as f64, 2));
}

#[test]
fn an_added_endpoint_does_not_cancel_the_check_that_an_earlier_change_needs() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, dead, live, added] = ["client", "dead", "live", "added"].map(|name| node.pod(name));
    let service = cluster.service("growing", json!({}), &[&live]);
    silence(&dead);
    for round in 0..3 {
        service.set_pods(&[&dead]);
        eventually_eq(|| client.ask(Tcp, service.cluster_ip(V4)), Outcome::Dropped);
        let socket = dial(&client, service.cluster_ip(V4));
        // Another Service's check begins a pause, in which the two changes arrive.
        cluster.service(&format!("other-{round}"), json!({}), &[]);
        service.set_pods(&[&live]);
        service.set_pods(&[&live, &added]);
        eventually("the retry gets through", || socket.peer_addr().is_ok());
    }
}

fn only_tcp() -> Value {
    json!({"spec": {"ports": [{"name": "tcp", "port": 80}]}})
}

#[test]
fn an_endpoint_that_has_answered_every_handshake_leaves_without_a_search() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two, three] = ["client", "one", "two", "three"].map(|name| node.pod(name));
    let _server = node.serve(PORT);
    // A new Service needs a search, which the start's then covers.
    node.agent = None;
    let service = cluster.service("web", only_tcp(), &[&one]);
    node.start(Proxy::Nodeweir, &[]);
    eventually_eq(|| node.metric(SEARCHES), 2.0);
    for server in [&one.host, &node.host, &two.host, &three.host] {
        service.set_slice("main", &[json!({"addresses": server.addresses})]);
        for to in Family::ALL.map(|family| service.cluster_ip(family)) {
            client.reaches(Tcp, to, &[&server.name]);
            node.reaches(Tcp, to, &[&server.name]);
        }
    }
    // Until the agent's last look at the counts.
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(node.metric(SEARCHES), 2.0, "{}", node.sh("nft list ruleset | grep -A9 'set handshakes'"));
}

/// The client holds its retries back, so only the first SYN can have shown the handshake.
#[test]
fn a_stuck_handshake_is_found_before_its_first_retry() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, dead, live] = &["client", "dead", "live"].map(|name| node.pod(name));
    let service = cluster.service("counted", only_tcp(), &[live]);
    let frontends = Family::ALL.map(|family| service.cluster_ip(family));
    let _server = node.serve(PORT);
    let forget_counts = "nft delete table ip nodeweir; nft delete table ip6 nodeweir";
    for (server, meanwhile) in [(&dead.host, None), (&node.host.clone(), None), (&dead.host, Some(forget_counts))] {
        service.set_slice("main", &[json!({"addresses": server.addresses})]);
        frontends.iter().for_each(|&to| eventually_eq(|| client.ask(Tcp, to).label(), &*server.name));
        // Before conntrack, which must see the SYN and no answer.
        let silent = format!("chain output {{ type filter hook output priority -300; tcp sport {PORT} drop; }}");
        server.sh(&format!("nft 'table inet silence {{ {silent}; }}'"));
        client.sh("nft 'table inet once { chain output { type filter hook output priority 0; tcp dport 80 ct status confirmed drop; }; }'");
        let before = unanswered(&node);
        let sockets = Vec::from(frontends.map(|to| dial(client, to)));
        eventually_eq(|| unanswered(&node), before + 2);
        if let Some(script) = meanwhile {
            node.agent = None;
            node.sh(script);
            node.start(Proxy::Nodeweir, &[]);
            eventually("the start's own search is over", || node.metric(SEARCHES) >= 2.0);
        }
        service.set_pods(&[live]);
        eventually("the entries are gone", || unanswered(&node) <= before);
        client.sh("nft delete table inet once");
        server.sh("nft delete table inet silence");
        all_get_through(sockets, &live.name);
    }
}
