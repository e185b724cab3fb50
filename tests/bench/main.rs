//! The benchmark. docs/performance.md has the method.

mod cluster_policy;
mod cni;
mod cuts;
mod dns;
mod fleet;
mod flows;
mod packets;
mod policy;
mod report;
mod services;
mod tenants;
mod workloads;

use std::process::ExitCode;

/// It takes the number of Services.
type Part = fn(u32);

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let size = arguments.next().and_then(|size| size.parse().ok()).filter(|size| (100..=100_000).contains(size));
    let parts: [(&str, Part); 12] = [
        ("packets", |_| packets::run()),
        ("cuts", |_| cuts::run()),
        ("flows", |_| flows::run()),
        ("cni", |_| cni::run()),
        ("dns", |_| dns::run()),
        ("policy", |_| policy::run()),
        ("cluster-policy", |_| cluster_policy::run()),
        ("services", services::compare),
        ("wide", |_| services::wide()),
        ("affinity", |_| services::affinity()),
        ("tenants", |_| tenants::run()),
        ("alone", services::alone),
    ];
    let only: Vec<_> = arguments.collect();
    let (Some(size), true) = (size, only.iter().all(|name| parts.iter().any(|part| part.0 == name))) else {
        eprintln!("usage: make bench [SIZE=100..100000] [ONLY='{}']", parts.map(|part| part.0).join(" "));
        return ExitCode::FAILURE;
    };
    for (name, part) in parts {
        if only.iter().any(|it| it == name) || only.is_empty() && name != "alone" {
            eprintln!("==> {name}");
            // A lab belongs to its thread.
            std::thread::spawn(move || part(size)).join().unwrap();
        }
    }
    ExitCode::SUCCESS
}
