//! NetworkPolicy at 10,000 pods and 1,000 policies, of which 110 pods are on the node.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::fleet::in_parallel;
use crate::report::Figure::{Kibibytes, Time};
use crate::report::{self, Column, Figure, median};
use crate::services::settled;

const NAMESPACES: u32 = 100;
const PODS: u32 = 10_000;
const POLICIES: u32 = 1000;
const LOCAL_PODS: u32 = 110;

fn create(cluster: &Cluster, object: &Value) {
    let path = Api::path(object);
    cluster.api.send("POST", path.rsplit_once('/').unwrap().0, "application/json", &object.to_string()).unwrap();
}

fn policy(namespace: &str, name: &str, peers: Value) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name},
        "spec": {"podSelector": {"matchLabels": {"app": name}}, "ingress": [{"from": peers, "ports": [{"port": PORT}]}]},
    })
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

pub fn run() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let mut column = Column::new("nodeweir");
    node.start(Proxy::Nodeweir, &[]);
    let [client, server, stranger] =
        ["client", "server", "stranger"].map(|it| cluster.pod(&node, &format!("default/{it}"), json!({})));
    let to = server.at(V4, PORT);
    settled(node.agent());
    let without = node.agent().memory("VmHWM");
    column.add("TCP connect, without --network-policy", connects(&client, to));
    cluster.api.apply(&policy("default", "server", json!([{"podSelector": {"matchLabels": {"app": "client"}}}])));
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    column.add("TCP connect to an isolated pod, 1 policy", connects(&client, to));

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
        create(&cluster, &pod);
        let address = Ipv4Addr::from_bits(0x0a80_0001 + number);
        cluster
            .api
            .patch(&(Api::path(&pod) + "/status"), json!({"status": {"podIP": address, "podIPs": [{"ip": address}]}}));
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
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    column.add("Process start to all policies in force", Time(started.elapsed()));
    assert_eq!(stranger.ask(Tcp, to), Outcome::Dropped);
    settled(node.agent());
    column.add("Peak memory, above that without --network-policy", Kibibytes(node.agent().memory("VmHWM") - without));
    column.add("TCP connect to an isolated pod, 1,001 policies", connects(&client, to));

    let (mut labels, mut policies) = (Vec::new(), Vec::new());
    let until = |allowed: bool, started: Instant| {
        while stranger.enter(|| connect(to, Duration::from_millis(if allowed { 1 } else { 20 }))).is_some() != allowed {
            assert!(started.elapsed() < Duration::from_secs(30));
        }
        started.elapsed()
    };
    let relabel = |app| {
        cluster.api.patch("/api/v1/namespaces/default/pods/stranger", json!({"metadata": {"labels": {"app": app}}}))
    };
    for _ in 0..20 {
        let started = Instant::now();
        relabel("client");
        labels.push(until(true, started));
        relabel("stranger");
        until(false, started);
        let (started, open) = (
            Instant::now(),
            merge(
                policy("default", "server", json!([{"namespaceSelector": {}}])),
                json!({"metadata": {"name": "open"}}),
            ),
        );
        create(&cluster, &open);
        policies.push(until(true, started));
        cluster.api.delete(&Api::path(&open));
        until(false, started);
    }
    column.add("One label changed, API write to packet", median(labels));
    column.add("A policy added that names all 10,000 pods", median(policies));
    report::table("policy", "NetworkPolicy at 10,000 pods and 1,000 policies", &[column]);
}
