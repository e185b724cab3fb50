//! One agent's bytes and requests, by what its policies match.

use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use super::population::{FLAGS, Population, Size, is_ready, set_policy, uplink_bytes};
use crate::figure::Figure::{self, Count, Kibibytes, Time};
use crate::figure::middle;
use crate::fleet::in_parallel;
use crate::report::{Column, Table};

const CHANGES: u32 = 600;
const HEARTBEATS: u32 = 200;
const STARTS: usize = 3;
const IDLE_SERVER: Duration = Duration::from_millis(80);

pub fn measure(population: &Population) -> Table {
    let Population { cluster, size: Size { nodes, pods, .. } } = population;
    let mut node = cluster.idle_node("a", Subnet::Near);
    start(&mut node);
    let _pod = cluster.pod(&node, "n0/local", json!({}));
    let cases = [
        ("No policy", None),
        ("A policy admits its own namespace", Some(json!({"podSelector": {}}))),
        ("A policy admits every pod", Some(json!({"namespaceSelector": {}}))),
    ];
    let mut columns = Vec::new();
    for ((name, from), round) in cases.into_iter().zip(2..) {
        if let Some(from) = from {
            set_policy(cluster, from);
        }
        let mut column = Column::new(name);
        measure_starts(population, &mut node, &mut column);
        population.take_requests();
        let before = uplink_bytes(&node);
        thread::sleep(Duration::from_mins(1));
        column.add("Requests in an idle minute, apart from watches", Count(population.take_requests().others));
        column.add("Bytes in an idle minute", Figure::of_bytes(uplink_bytes(&node) - before));
        // The changes are spread evenly over the namespaces.
        let changes = || in_parallel("changes", CHANGES, |number| population.change_pod(number));
        column.add("600 changes of other nodes' pods", bytes_of(population, &node, changes));
        let heartbeats = || in_parallel("heartbeats", HEARTBEATS, |number| population.heartbeat(number, round));
        column.add("200 Nodes' heartbeats", bytes_of(population, &node, heartbeats));
        columns.push(column);
    }
    cluster.api.delete("/apis/networking.k8s.io/v1/namespaces/n0/networkpolicies/admit");
    Table::variants(&format!("cluster-{nodes}"), &format!("One agent among {nodes} Nodes and {pods} pods"), columns)
}

fn start(node: &mut Node) {
    node.spawn_agent(FLAGS);
    within(Duration::from_mins(5), || if is_ready(node) { Ok(()) } else { Err("the agent is not ready") });
}

fn measure_starts(population: &Population, node: &mut Node, column: &mut Column) {
    let mut bytes = 0;
    let mut times = Vec::new();
    let mut server_times = Vec::new();
    for _ in 0..STARTS {
        node.agent = None;
        population.settle(IDLE_SERVER);
        population.take_requests();
        let bytes_before = uplink_bytes(node);
        let cpu_before = population.cluster.api.cpu();
        let started = Instant::now();
        start(node);
        times.push(started.elapsed());
        server_times.push(population.cluster.api.cpu() - cpu_before);
        population.settle(IDLE_SERVER);
        bytes = uplink_bytes(node) - bytes_before;
    }
    let requests = population.take_requests();
    column.add("A start", Figure::of_bytes(bytes));
    column.add("The server's CPU time for it", Time(middle(server_times)));
    column.add("The time until the agent is ready", Time(middle(times)));
    column.add("Its watches", Count(requests.watches));
    column.add("Its other requests", Count(requests.others));
    column.add("The agent's peak memory", Kibibytes(node.agent().memory("VmHWM")));
}

fn bytes_of(population: &Population, node: &Node, work: impl FnOnce()) -> Figure {
    let before = uplink_bytes(node);
    work();
    population.settle(IDLE_SERVER);
    Figure::of_bytes(uplink_bytes(node) - before)
}
