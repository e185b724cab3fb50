//! The benchmark. docs/performance.md has the method.

mod bgp;
mod chart;
mod cluster;
mod cluster_policy;
mod cni;
mod cuts;
mod dns;
mod egress;
mod failover;
mod figure;
mod fleet;
mod flows;
mod hit_rates;
mod node_cost;
mod packets;
mod pod_cost;
mod policy;
mod report;
mod schedulers;
mod services;
mod tenants;
mod trial;

use std::ops::RangeInclusive;
use std::process::ExitCode;

/// It takes the number of Services.
type Part = fn(u32) -> Vec<report::Table>;

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let mut number = |range: RangeInclusive<u32>| arguments.next()?.parse().ok().filter(|it| range.contains(it));
    let size = number(100..=100_000);
    let runs = number(1..=99);
    let parts: [(&str, Part); 21] = [
        ("packets", |_| packets::run()),
        ("hit-rates", |_| hit_rates::run()),
        ("cuts", |_| cuts::run()),
        ("failover", |_| failover::run()),
        ("bgp", |_| bgp::run()),
        ("egress", |_| egress::run()),
        ("flows", |_| flows::run()),
        ("cni", |_| cni::run()),
        ("pod-cost", |_| pod_cost::run()),
        ("node-cost", |_| node_cost::run()),
        ("dns", |_| dns::run()),
        ("policy", |_| policy::run()),
        ("cluster-policy", |_| cluster_policy::run()),
        ("services", services::compare),
        ("handshakes", |_| services::handshakes()),
        ("wide", |_| services::wide()),
        ("affinity", |_| services::affinity()),
        ("schedulers", schedulers::run),
        ("tenants", |_| tenants::run()),
        ("cluster", |_| cluster::run()),
        ("alone", services::alone),
    ];
    let only: Vec<_> = arguments.collect();
    let (Some(size), Some(runs), true) = (size, runs, only.iter().all(|name| parts.iter().any(|part| part.0 == name)))
    else {
        eprintln!("usage: make bench [SIZE=100..100000] [RUNS=1..99] [ONLY='{}']", parts.map(|part| part.0).join(" "));
        return ExitCode::FAILURE;
    };
    nodeweir_lab::Api::use_stock_settings();
    for (name, part) in parts {
        if only.iter().any(|it| it == name) || only.is_empty() && !["cluster", "alone"].contains(&name) {
            let run = |run| {
                eprintln!("==> {name}, run {run} of {runs}");
                // A lab belongs to its thread.
                std::thread::spawn(move || part(size)).join().unwrap()
            };
            let runs: Vec<_> = (1..=runs).map(run).collect();
            (0..runs[0].len()).for_each(|table| report::publish(&Vec::from_iter(runs.iter().map(|run| &run[table]))));
        }
    }
    ExitCode::SUCCESS
}
