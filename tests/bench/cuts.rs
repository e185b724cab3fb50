//! How long a busy flow goes on as before, after a change that should end it or move it.

use std::time::{Duration, Instant};

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use crate::figure::Figure;
use crate::report::{Column, Table};

/// Several times what a busy connection needs to get into the cache.
const UNTIL_CACHED: Duration = Duration::from_millis(100);

fn worst(mut lag: impl FnMut() -> Duration) -> Figure {
    Figure::Time((0..10).map(|_| lag()).max().unwrap())
}

fn measure(cluster: &Cluster, name: &str, id: &str, flag: &str) -> Column {
    // The agent would otherwise let established connections past the firewall's rule.
    let node = cluster.node_with(id, Proxy::Nodeweir, &["--network-policy", "--open-firewall=false", flag]);
    let [client, one, two] =
        ["client", "one", "two"].map(|it| cluster.pod(&node, &format!("default/{id}-{it}"), json!({})));
    let service = cluster.service(id, json!({}), &[&one]);
    let to = service.cluster_ip(V4);
    let mut row = Column::new(name);

    let cut = |change: &dyn Fn()| {
        let flow = BusyFlow::start(&client, Tcp, to);
        std::thread::sleep(UNTIL_CACHED);
        let started = Instant::now();
        change();
        flow.lag(started, &one.name, "dropped")
    };
    let closed = policy("default", id, json!({"podSelector": app(&one.name)}));
    let by_policy = || {
        let lag = cut(&|| drop(cluster.api.apply(&closed)));
        cluster.api.delete(&Api::path(&closed));
        lag
    };
    row.add("A policy cuts TCP", worst(by_policy));

    let flow = BusyFlow::start(&client, Udp, to);
    let mut pods = [&one, &two];
    let by_endpoint = || {
        flow.advance();
        let started = Instant::now();
        service.set_pods(&[pods[1]]);
        pods.reverse();
        flow.lag(started, &pods[1].name, &pods[0].name)
    };
    row.add("UDP follows its endpoint", worst(by_endpoint));
    drop(flow);

    for (label, tool) in [("iptables-nft cuts TCP", "iptables-nft"), ("iptables-legacy cuts TCP", "iptables-legacy")] {
        let by_firewall = || {
            let lag = cut(&|| drop(node.sh(&format!("{tool} -I FORWARD -p tcp -j DROP"))));
            node.sh(&format!("{tool} -D FORWARD -p tcp -j DROP"));
            lag
        };
        row.add(label, worst(by_firewall));
    }
    row
}

pub fn run() -> Vec<Table> {
    let cluster = Cluster::start();
    let rows = [("Fast path", "fast", "--fast-path"), ("Ordinary path", "ordinary", "--fast-path=false")];
    let rows = rows.map(|(name, id, flag)| measure(&cluster, name, id, flag));
    vec![Table::grid("cuts", "From a change to a busy flow's last old answer, worst of 10", "Path", rows)]
}
