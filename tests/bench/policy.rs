//! NetworkPolicy at 10,000 pods and 1,000 policies, of which 110 pods are on the node.

use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::policy::{app, blocks};
use nodeweir_lab::*;

use crate::figure::Figure::{Kibibytes, Time};
use crate::figure::middle;
use crate::figure::{Figure, median};
use crate::fleet::in_parallel;
use crate::report::{Column, Table};
use crate::trial::settled;

pub const ORDINARY_PATH: &str = "--fast-path=false";
const NAMESPACES: u32 = 100;
const PODS: u32 = 10_000;
const POLICIES: u32 = 1000;
const LOCAL_PODS: u32 = 110;

fn create(cluster: &Cluster, object: &Value) {
    let path = Api::path(object);
    cluster.api.send("POST", path.rsplit_once('/').unwrap().0, "application/json", &object.to_string()).unwrap();
}

/// With an address that follows from `number`, and no namespace behind it.
pub fn add_pod(cluster: &Cluster, pod: &Value, number: u32) {
    create(cluster, pod);
    let address = Ipv4Addr::from_bits(0x0a80_0001 + number);
    cluster
        .api
        .patch(&(Api::path(pod) + "/status"), json!({"status": {"podIP": address, "podIPs": [{"ip": address}]}}));
}

fn policy(namespace: &str, name: &str, peers: Value) -> Value {
    policy::policy(
        namespace,
        name,
        json!({"podSelector": app(name), "ingress": [{"from": peers, "ports": [{"port": PORT}]}]}),
    )
}

fn connect(to: SocketAddr, patience: Duration) -> Option<Duration> {
    let started = Instant::now();
    let stream = TcpStream::connect_timeout(&to, patience).ok()?;
    let elapsed = started.elapsed();
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).ok().map(|()| elapsed)
}

fn connects(client: &Host, to: SocketAddr) -> Figure {
    client.enter(|| median((0..3000).map(|_| connect(to, Duration::from_secs(3)).unwrap())))
}

/// The time from `started` until connections are `allowed`, or are not.
pub fn until(client: &Host, to: SocketAddr, allowed: bool, started: Instant) -> Duration {
    while client.enter(|| connect(to, Duration::from_millis(if allowed { 1 } else { 20 }))).is_some() != allowed {
        assert!(started.elapsed() < Duration::from_mins(3));
    }
    started.elapsed()
}

/// For each client and server. One thread sends and receives, so this is a datagram's CPU time.
pub fn datagram_costs(ways: &[(&Host, &Host)]) -> Vec<Duration> {
    let sockets = ways.iter().zip(4000..).map(|((client, server), port)| {
        let sender = client.udp(V4);
        sender.connect(server.at(V4, port)).unwrap();
        (sender, server.bind_udp(port))
    });
    let batch = |(sender, receiver): &(UdpSocket, UdpSocket)| {
        let started = Instant::now();
        (0..100).for_each(|_| _ = sender.send(b"?").and_then(|_| receiver.recv(&mut [0])).unwrap());
        started.elapsed() / 100
    };
    let sockets: Vec<_> = sockets.collect();
    let times: Vec<Vec<_>> = (0..200).map(|_| sockets.iter().map(batch).collect()).collect();
    (0..ways.len()).map(|way| middle(times.iter().map(|round| round[way]))).collect()
}

/// The client's block is the last of its rule.
fn packet_cost(cluster: &Cluster, node: &Node, client: &Host, column: &mut Column) {
    let cases = [
        ("few", 10, "A packet to an isolated pod, rule of 10 ipBlocks"),
        ("many", 5000, "A packet to an isolated pod, rule of 5,000 ipBlocks"),
    ];
    let servers = cases.map(|(name, count, _)| {
        let from = [blocks(0, count - 1), vec![json!({"ipBlock": {"cidr": format!("{}/32", client.address(V4))}})]];
        create(
            cluster,
            &policy::policy("default", name, json!({"podSelector": app(name), "ingress": [{"from": from.concat()}]})),
        );
        settled(node.agent());
        cluster.pod(node, &format!("default/{name}"), json!({}))
    });
    for ((name, _, label), cost) in
        cases.into_iter().zip(datagram_costs(&servers.each_ref().map(|it| (client, &it.host))))
    {
        column.add(label, Time(cost));
        cluster.api.delete(&Api::path(&policy("default", name, json!([]))));
    }
}

/// The time for which an allowed flood is stopped after each flush, where the table cannot be locked.
fn flush_gap(cluster: &Cluster, node: &mut Node, client: &Host, server: &Host) -> Figure {
    let ingress = json!([{"ports": [{"port": 4000, "protocol": "UDP"}]}]);
    create(cluster, &policy::policy("default", "flood", json!({"podSelector": app("server"), "ingress": ingress})));
    node.start(Proxy::Nodeweir, &[ORDINARY_PATH, "--network-policy", "--lock-tables=false"]);
    let receiver = server.bind_udp(4000);
    receiver.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let _flood = Flood::start(client, &[server.at(V4, 4000)]);
    let gap = |_| {
        settled(node.agent());
        let end = Instant::now() + Duration::from_secs(2);
        let arrivals = thread::scope(|scope| {
            scope.spawn(|| node.sh("nft flush ruleset"));
            let arrival = || receiver.recv(&mut [0]).ok().map(|_| Instant::now());
            Vec::from_iter(std::iter::from_fn(arrival).take_while(|&time| time < end))
        });
        [arrivals, vec![end]].concat().windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
    };
    Time((0..10).map(gap).max().unwrap())
}

pub fn run() -> Vec<Table> {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let mut column = Column::new("nodeweir");
    node.start(Proxy::Nodeweir, &[ORDINARY_PATH]);
    let [client, server, stranger] =
        ["client", "server", "stranger"].map(|it| cluster.pod(&node, &format!("default/{it}"), json!({})));
    let to = server.at(V4, PORT);
    settled(node.agent());
    column.add("TCP connect, without --network-policy", connects(&client, to));
    cluster.api.apply(&policy("default", "server", json!([{"podSelector": {"matchLabels": {"app": "client"}}}])));
    node.start(Proxy::Nodeweir, &[ORDINARY_PATH, "--network-policy"]);
    column.add("TCP connect to an isolated pod, 1 policy", connects(&client, to));
    packet_cost(&cluster, &node, &client, &mut column);

    node.agent = None;
    node.sh("nft flush ruleset");
    (0..NAMESPACES)
        .for_each(|number| cluster.namespace(&format!("n{number}"), json!({"team": (number % 10).to_string()})));
    in_parallel("pods", PODS, |number| {
        let app = format!("app{}", number / NAMESPACES % 10);
        let labels = json!({"app": app, "pod-template-hash": "5d4f8c7b96", "tier": (number % 7).to_string()});
        let place = json!({"metadata": {"labels": labels}, "spec": {"nodeName": if number % (PODS / LOCAL_PODS) == 0 { "a" } else { "b" }}});
        let pod =
            merge(pod_object(&node, &format!("n{}/pod{number}", (number + number / NAMESPACES) % NAMESPACES)), place);
        add_pod(&cluster, &pod, number);
    });
    in_parallel("policies", POLICIES, |number| {
        let team = json!({"matchLabels": {"team": (number % 10).to_string()}});
        let peers = json!([
            {"podSelector": {"matchLabels": {"app": format!("app{}", (number + 1) % 10)}}},
            {"namespaceSelector": team, "podSelector": {"matchLabels": {"tier": (number % 7).to_string()}}},
        ]);
        create(&cluster, &policy(&format!("n{}", number / 10), &format!("app{}", number % 10), peers));
    });

    let started = Instant::now();
    node.start(Proxy::Nodeweir, &[ORDINARY_PATH, "--network-policy"]);
    column.add("Process start to all policies in force", Time(started.elapsed()));
    stranger.is_blocked(Tcp, to, (&client, to));
    settled(node.agent());
    column.add("Peak memory", Kibibytes(node.agent().memory("VmHWM")));
    column.add("TCP connect to an isolated pod, 1,001 policies", connects(&client, to));

    let mut labels = Vec::new();
    let mut policies = Vec::new();
    let until = |allowed, started| until(&stranger, to, allowed, started);
    let relabel = |app| {
        cluster.api.patch("/api/v1/namespaces/default/pods/stranger", json!({"metadata": {"labels": {"app": app}}}))
    };
    for _ in 0..20 {
        let started = Instant::now();
        relabel("client");
        labels.push(until(true, started));
        relabel("stranger");
        until(false, started);
        let started = Instant::now();
        let open = merge(
            policy("default", "server", json!([{"namespaceSelector": {}}])),
            json!({"metadata": {"name": "open"}}),
        );
        create(&cluster, &open);
        policies.push(until(true, started));
        cluster.api.delete(&Api::path(&open));
        until(false, started);
    }
    column.add("One label changed, API write to packet", median(labels));
    column.add("A policy added that names all 10,000 pods", median(policies));
    column.add(
        "Pods cut off after a flush, with --lock-tables=false, worst of 10",
        flush_gap(&cluster, &mut node, &client, &server),
    );
    vec![Table::variants("policy", "NetworkPolicy at 10,000 pods and 1,000 policies", [column])]
}
