//! Fifty real agents against one API server.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use super::population::{FLAGS, Population, is_ready, set_policy};
use crate::figure::Figure::{self, Count, Kibibytes, Time};
use crate::report::{Column, Table};

const AGENTS: u32 = 50;
/// The chart's `maxUnavailable` is a tenth.
const ROLLOUT_BATCH: usize = 5;
const HEARTBEATS: u32 = 1000;
const PATIENCE: Duration = Duration::from_mins(10);
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const IDLE_SERVER: Duration = Duration::from_millis(100);

pub fn measure(population: &Population) -> Table {
    let cluster = &population.cluster;
    let minute = || thread::sleep(Duration::from_mins(1));
    let heartbeats = |first| (0..HEARTBEATS).for_each(|it| population.heartbeat(it % 100, first + it / 100));
    let mut rows = vec![
        observe(population, "An idle minute, no agents", minute),
        observe(population, "1,000 heartbeats, no agents", || heartbeats(100)),
        observe(population, "The server's restart, no agents", || cluster.api.restart(cluster, || ())),
    ];

    set_policy(cluster, json!({"podSelector": {}}));
    let mut nodes = Vec::from_iter((0..AGENTS).map(|number| cluster.idle_node(&format!("real{number}"), Subnet::Near)));
    nodes.chunks_mut(ROLLOUT_BATCH).for_each(restart);
    let _pods = Vec::from_iter(nodes.iter().map(|node| cluster.pod(node, &format!("n0/on-{}", node.name), json!({}))));
    population.mark_as_published(100);
    rows.push(observe(population, "A rollout, five at a time", || nodes.chunks_mut(ROLLOUT_BATCH).for_each(restart)));
    rows.push(observe(population, "All agents restart at once", || restart(&mut nodes)));
    rows.push(observe(population, "An idle minute", minute));
    rows.push(observe(population, "1,000 heartbeats", || heartbeats(200)));
    rows.push(observe(population, "The server's restart, until all agents are current", || {
        cluster.api.restart(cluster, || ());
        // Each agent has noticed by now, since the server's start takes seconds.
        for node in &nodes {
            within(PATIENCE, || node.status()["stale"].as_null().ok_or("an agent is stale"));
        }
    }));
    let title = format!("Fifty agents among {} Nodes and {} pods", population.size.nodes, population.size.pods);
    Table::grid("cluster-herd", &title, "The API server during", rows)
}

fn restart(nodes: &mut [Node]) {
    nodes.iter_mut().for_each(|node| node.spawn_agent(FLAGS));
    for node in nodes {
        within(PATIENCE, || if is_ready(node) { Ok(()) } else { Err("an agent is not ready") });
    }
}

fn observe(population: &Population, name: &str, work: impl FnOnce()) -> Column {
    let api = &population.cluster.api;
    population.settle(IDLE_SERVER);
    population.take_requests();
    let is_done = AtomicBool::new(false);
    let mut elapsed = Duration::ZERO;
    let mut samples = vec![api.usage().unwrap()];
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..PATIENCE.as_secs()).take_while(|_| !is_done.load(Relaxed)) {
                thread::sleep(SAMPLE_PERIOD);
                samples.extend(api.usage());
            }
        });
        let started = Instant::now();
        work();
        elapsed = started.elapsed();
        is_done.store(true, Relaxed);
    });
    // A new server begins at zero.
    let growth =
        |pair: &[Usage]| if pair[0].process == pair[1].process { pair[1].cpu - pair[0].cpu } else { pair[1].cpu };
    let cpu: Vec<Duration> = samples.windows(2).map(growth).collect();
    let requests = population.take_requests();
    let mut column = Column::new(name);
    column.add("Time", Time(elapsed));
    column.add("CPU time", Time(cpu.iter().sum()));
    column.add("Cores in the busiest second", Figure::Ratio(cpu.iter().max().unwrap().div_duration_f64(SAMPLE_PERIOD)));
    column.add("Peak memory", Kibibytes(samples[1..].iter().map(|it| it.memory).max().unwrap()));
    column.add("Watches opened", Count(requests.watches));
    column.add("Other requests", Count(requests.others));
    column
}
