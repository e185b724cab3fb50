//! The packet path: bare hosts, kube-proxy, and nodeweir with and without its fast path, all in turn in one run.

pub mod egress;
mod http;
mod kind;
mod kube_proxy;
mod paths;
mod rounds;
mod sockets;
mod workloads;

use nodeweir_lab::*;

use self::paths::{Network, Path};
use self::rounds::Rounds;
use self::workloads::{Connections, Workload};
use crate::chart;
use crate::figure::Figure;
use crate::report::{Column, Table};

pub fn run() -> Vec<Table> {
    allow_many_files();
    let cluster = chart::cluster();
    let network = Network::build(&cluster);
    let paths = &network.paths;

    let open = |family| paths.iter().map(|path| Connections::open(path, family)).collect::<Vec<_>>();
    let mut connections = Vec::new();
    let mut busy = Vec::new();
    for family in Family::ALL {
        // Only now, or conntrack would forget the UDP flows while the other family has its turn.
        let opened = open(family);
        busy.push(rounds::busy(&opened));
        connections.extend(opened);
    }
    // Both families share the pauses, which take most of the time.
    let pooled = rounds::pooled(&connections).split(paths.len());
    drop(connections);

    let mut tables = Vec::new();
    for ((family, mut measured), pooled) in Family::ALL.into_iter().zip(busy).zip(pooled) {
        measured.push((Workload::PooledRoundTrip, pooled));
        measured.sort_by_key(|&(workload, _)| workload);
        tables.push(table(family, paths, &measured));
    }
    // Last, since it leaves conntrack with many closed connections.
    tables.push(http::compare(&cluster, &network));
    tables
}

fn table(family: Family, paths: &[Path], measured: &[(Workload, Rounds)]) -> Table {
    let mut rows = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        for (name, peer) in path.kind.comparisons() {
            let peer = paths.iter().position(|path| path.kind == peer).unwrap();
            let mut row = Column::new(&name);
            for (workload, rounds) in measured {
                let (value, unit) = workload.figure(rounds.seconds(index));
                row.add(workload.label(), Figure::Compared { value, unit, ratio: rounds.speed_ratio(index, peer) });
            }
            rows.push(row);
        }
    }
    let title = format!("Packets over {family}, and their speed as a ratio to kube-proxy's");
    Table::grid(&format!("packets-{}", family.name().to_lowercase()), &title, "Path", rows)
}
