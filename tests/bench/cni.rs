//! The plugin beside the reference chain.

use std::thread;
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::figure::{Figure, median};
use crate::report::{Column, Table};

const ROUNDS: usize = 60;
const BURST: usize = 110;

/// As a runtime does: each plugin gets the result of the one before, and DEL goes backwards.
fn call(chain: &[Call], command: &str) -> Duration {
    let started = Instant::now();
    let mut result = Value::Null;
    let mut chain: Vec<_> = chain.iter().collect();
    if command == "DEL" {
        chain.reverse();
    }
    for plugin in chain {
        result = if result.is_null() {
            plugin.run(command)
        } else {
            plugin.with(json!({"prevResult": result})).run(command)
        }
        .unwrap();
    }
    started.elapsed()
}

pub fn run() -> Vec<Table> {
    let lab = Lab::enter();
    let disk = tempfile::tempdir_in(project().join("dist")).unwrap();
    assert_ne!(
        lab.router.sh(&format!("stat -f -c %T {}", disk.path().display())),
        "tmpfs",
        "the state must be on a disk"
    );
    let nodes = ["ours", "theirs"].map(|name| lab.host(name, Subnet::Near));
    let chain = |contender: usize, name: String| {
        let ours = json!({"ranges": ["10.244.1.0/24"], "mtu": 1500, "stateDir": disk.path().join("ours")});
        let ours = Call::new(&nodes[contender], &Host::bare(&format!("{name}-{contender}")), ours);
        let ipam = json!({
            "type": "host-local", "subnet": "10.244.1.0/24", "routes": [{"dst": "0.0.0.0/0"}], "dataDir": disk.path().join("theirs"),
        });
        match contender {
            0 => vec![ours],
            _ => vec![ours.reference("ptp", json!({"ipam": ipam, "mtu": 1500})), ours.reference("portmap", json!({}))],
        }
    };

    let mut columns = [Column::new("nodeweir-cni"), Column::new("ptp + host-local + portmap")];
    let pods: Vec<_> =
        (0..ROUNDS).map(|round| [0, 1].map(|contender| chain(contender, format!("pod{round}")))).collect();
    for (label, command) in [("ADD, median", "ADD"), ("DEL, median", "DEL")] {
        // In turns, so that both meet the same machine.
        let times: Vec<_> = pods.iter().map(|pair| pair.each_ref().map(|chain| call(chain, command))).collect();
        for (contender, column) in columns.iter_mut().enumerate() {
            column.add(label, median(times.iter().map(|pair| pair[contender])));
        }
    }
    for (contender, column) in columns.iter_mut().enumerate() {
        let chains: Vec<_> = (0..BURST).map(|number| chain(contender, format!("burst{number}"))).collect();
        let started = Instant::now();
        thread::scope(|scope| chains.iter().for_each(|chain| drop(scope.spawn(|| call(chain, "ADD")))));
        column.add("110 ADDs at once", Figure::Time(started.elapsed()));
    }
    vec![Table::contest("cni", "The CNI plugin", columns)]
}
