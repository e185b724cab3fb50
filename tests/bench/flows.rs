//! What floods cost the agent that records them, and how long `doctor` takes among nodes that do not answer.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use crate::figure::Figure;
use crate::report::{Column, Table};

const WARM_UP: Duration = Duration::from_secs(15);
const PERIOD: Duration = Duration::from_secs(20);

fn measure(name: &str, node: &Node, flood: impl FnOnce() -> Option<Flood>) -> Column {
    let agent = node.agent();
    let mut row = Column::new(name);
    row.add("Memory before", Figure::Kibibytes(agent.memory("RssAnon")));
    let _flood = flood();
    sleep(WARM_UP);
    row.add("After 15 s", Figure::Kibibytes(agent.memory("RssAnon")));
    let cpu = agent.cpu();
    sleep(PERIOD);
    row.add("After 35 s", Figure::Kibibytes(agent.memory("RssAnon")));
    row.add("CPU time a second", Figure::Time((agent.cpu() - cpu) / PERIOD.as_secs() as u32));
    // Last, since the answer takes memory of its own.
    let status = node.status();
    for (label, key) in [("Records", "recorded"), ("Lost", "lost")] {
        row.add(label, Figure::Count(status["flows"][0][key].as_u64().unwrap()));
    }
    row
}

fn floods() -> Vec<Column> {
    allow_many_files();
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let pod = |name: String| cluster.pod(&node, &format!("default/{name}"), json!({}));
    let clients = Vec::from_iter((0..100).map(|number| pod(format!("client{number}"))));
    let closed = pod("closed".into());
    cluster.api.apply(&policy("default", "closed", json!({"podSelector": app("closed")})));
    let [denied, empty] =
        [("closed", &[&closed][..]), ("empty", &[])].map(|(name, pods)| cluster.service(name, json!({}), pods));
    let client = &clients[0];
    let to = denied.cluster_ip(V4);
    let forged = |number: u32| {
        (client.forge((0x0b00_0000 + number).to_be_bytes().into()), ((0x0c00_0000 + number).to_be_bytes(), 80).into())
    };
    let targets = [to, closed.at(V4, 1), closed.at(V4, 2), closed.at(V4, 3), closed.at(V4, 4)];
    let of_all = clients.iter().flat_map(|pod| targets.map(|to| (pod.udp(V4), to)));
    let cases = [
        ("No flood", Vec::new()),
        ("One pod, denied by a policy", vec![(client.udp(V4), to)]),
        ("One pod, refused by a Service", vec![(client.udp(V4), empty.cluster_ip(V4))]),
        ("One pod, with 10,000 forged sources", (0..10_000).map(forged).collect()),
        ("100 pods, denied at five ports", of_all.collect()),
    ];
    let case = |(name, streams): (&str, Vec<_>)| {
        node.start(Proxy::Nodeweir, &["--network-policy"]);
        let streams: Vec<_> = streams.into_iter().map(|(socket, to)| (socket, to, b"flood".to_vec())).collect();
        measure(name, &node, || (!streams.is_empty()).then(|| Flood::spawn(streams)))
    };
    cases.map(case).into()
}

fn doctor() -> Column {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let mut narrow = cluster.idle_node("narrow", Subnet::Far);
    let mut column = Column::new("nodeweir");
    let mut time = |label, words: &str| {
        eventually(label, || node.finding("reachability")["detail"].as_str().unwrap().contains(words));
        let once = |_| {
            let started = Instant::now();
            node.finding("reachability");
            started.elapsed()
        };
        column.add(label, Figure::Time((0..3).map(once).max().unwrap()));
    };
    narrow.start(Proxy::Nodeweir, &["--pod-mtu=1450"]);
    time("One other node, which answers", "all 1 other");
    // A Node with other settings is always in the sample.
    narrow.start(Proxy::Nodeweir, &["--pod-mtu=1440"]);
    cluster.router.sh(
        "nft 'table inet harm { chain forward { type filter hook forward priority 0; meta length > 1400 drop; }; }'",
    );
    for number in 0..2000_u16 {
        let [high, low] = number.to_be_bytes();
        cluster.api.apply(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("silent-{number}")},
            "spec": {"podCIDR": format!("10.{}.{low}.0/24", 100 + high)},
            "status": {"addresses": [{"type": "InternalIP", "address": format!("172.16.{high}.{low}")}]},
        }));
    }
    time("2,000 silent nodes, and one that loses large packets", "1350 works");
    column
}

pub fn run() -> Vec<Table> {
    let rows = std::thread::spawn(floods).join().unwrap();
    vec![
        Table::grid("flows", "The agent under a flood of packets that the node stops", "Flood", rows),
        Table::variants("doctor", "The longest of three calls of doctor", [doctor()]),
    ]
}
