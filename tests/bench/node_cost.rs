//! What a change of one node costs the agent.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;
use std::{fs, thread};

use nodeweir_lab::*;

use crate::figure::median;
use crate::fleet::in_parallel;
use crate::report::{Column, Table};

const SIZES: [u32; 3] = [200, 2000, 5000];
const ROUNDS: u32 = 5;
/// Holds the other Nodes' addresses. They get direct routes while it is on-link, and the tunnel otherwise.
const SUBNET: &str = "172.16.0.0/16";
/// Longer than any worker waits after an event.
const QUIET: Duration = Duration::from_millis(300);

/// CPU time by the thread's name.
type Threads = BTreeMap<String, Duration>;

fn pod_range(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a80_0000 + (number << 8))
}

fn join(cluster: &Cluster, number: u32) {
    let range = format!("{}/24", pod_range(number));
    let address = Ipv4Addr::from_bits(0xac10_0001 + number);
    let node = json!({
        "metadata": {"name": format!("n{number}"), "annotations": {"nodeweir.io/on-link": "192.168.10.0/24"}},
        "spec": {"podCIDR": range, "podCIDRs": [range]},
        "status": {"addresses": [{"type": "InternalIP", "address": address}]},
    });
    cluster.api.send("POST", "/api/v1/nodes", "application/json", &node.to_string()).unwrap();
}

fn has_route(node: &Node, number: u32) -> bool {
    node.sh(&format!("ip route get fibmatch {} || true", pod_range(number))).contains("proto 119")
}

/// Waits until the agent uses under a twentieth of a core.
fn settle(agent: &Process) {
    within(Duration::from_mins(1), || {
        let before = agent.cpu();
        thread::sleep(QUIET);
        let used = agent.cpu() - before;
        if used < QUIET / 20 { Ok(()) } else { Err(format!("the agent is still busy: {used:?}")) }
    });
}

fn threads(agent: &Process) -> Threads {
    let mut threads = Threads::new();
    for task in fs::read_dir(format!("/proc/{}/task", agent.id())).unwrap().flatten() {
        let read = |file: &str| fs::read_to_string(task.path().join(file));
        let (Ok(name), Ok(times)) = (read("comm"), read("schedstat")) else { continue };
        let nanoseconds: u64 = times.split(' ').next().unwrap().parse().unwrap();
        *threads.entry(name.trim().into()).or_default() += Duration::from_nanos(nanoseconds);
    }
    threads
}

/// Returns the CPU time of the whole agent, and of each thread.
fn join_and_leave(cluster: &Cluster, node: &Node, number: u32) -> (Duration, Threads) {
    let agent = node.agent();
    let threads_before = threads(agent);
    let before = agent.cpu();
    join(cluster, number);
    eventually("the Node has a route", || has_route(node, number));
    settle(agent);
    cluster.api.delete(&format!("/api/v1/nodes/n{number}"));
    eventually("its route is gone", || !has_route(node, number));
    settle(agent);
    let whole = agent.cpu() - before;
    let mut used = threads(agent);
    for (name, time) in &mut used {
        *time = time.saturating_sub(threads_before.get(name).copied().unwrap_or_default());
    }
    (whole, used)
}

fn measure(cluster: &Cluster, node: &mut Node, size: u32, path: &str) -> Column {
    let cdi_dir = format!("--cdi-dir={}", node.folder("cdi").display());
    node.start(Proxy::Nodeweir, &["--network-policy", "--node-local-dns=169.254.20.10", "--dra", &cdi_dir]);
    settle(node.agent());
    assert_eq!(node.ip(&format!("route get {}", pod_range(0))).contains("nodeweir-vx"), path == "tunnelled");
    let rounds = Vec::from_iter((size..size + ROUNDS).map(|number| join_and_leave(cluster, node, number)));
    node.agent = None;

    let of_thread = |name: &str| median(rounds.iter().map(|round| round.1.get(name).copied().unwrap_or_default()));
    let mut column = Column::new(&format!("{size}, {path}"));
    column.add("The whole agent", median(rounds.iter().map(|round| round.0)));
    column.add("The pod network's worker", of_thread("pod-network"));
    let costly = rounds[0].1.keys().filter(|name| of_thread(name).size() > 0.0005);
    eprintln!("threads: {}", Vec::from_iter(costly.map(|name| format!("{name} {}", of_thread(name)))).join(", "));
    column
}

pub fn run() -> Vec<Table> {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let mut rows = Vec::new();
    let mut present = 0;
    for size in SIZES {
        in_parallel("Nodes", size - present, |number| join(&cluster, present + number));
        present = size;
        node.ip(&format!("route add {SUBNET} dev eth0"));
        rows.push(measure(&cluster, &mut node, size, "direct"));
        node.ip(&format!("route delete {SUBNET} dev eth0"));
        rows.push(measure(&cluster, &mut node, size, "tunnelled"));
    }
    vec![Table::grid("node-cost", "CPU time for one Node that joins and leaves", "Nodes", rows)]
}
