//! The Service proxy beside kube-proxy in two modes, in turn, against one API server.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::figure::Figure::{Kibibytes, Time};
use crate::fleet::{Fleet, connect, endpoints_of, service_address, until_reached};
use crate::report::{Column, Table};
use crate::trial::{CONTENDERS, Trial, peak_memory, settled};

/// How far behind the proxy is after two seconds of changes, and after six.
fn churn(Trial { fleet, client, column, .. }: &mut Trial, size: u32) {
    let fleet = *fleet;
    let client = &*client;
    let started = Instant::now();
    let lags = thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                for change in (writer..1200).step_by(4) {
                    sleep((Duration::from_millis(5) * change).saturating_sub(started.elapsed()));
                    fleet.replace_endpoint(2 + change % (size - 2));
                }
            });
        }
        let probe = |service, seconds| {
            sleep(Duration::from_secs(seconds));
            let written = Instant::now();
            until_reached(client, service, Some(fleet.replace_endpoint(service)), written)
        };
        [scope.spawn(move || probe(0, 2)), scope.spawn(move || probe(1, 6))].map(|it| it.join().unwrap())
    });
    column.add("At 200 changes a second, one change after 2 s", Time(lags[0]));
    column.add("At 200 changes a second, one change after 6 s", Time(lags[1]));
}

fn everything(mut trial: Trial, size: u32, first_unused: u32) -> Column {
    let fleet = trial.fleet;
    let (proxy, memory) = trial.cold_start(size);
    trial.column.add("Peak memory, children included", memory);
    let replaced = trial.time(&proxy, |round| (round, Some(fleet.replace_endpoint(round))));
    let added = trial.time(&proxy, |round| {
        let new = fleet.unused_endpoint();
        fleet.write_slice("PUT", 30 + round, 0, endpoints_of(30 + round).chain([new]));
        (30 + round, Some(new))
    });
    let created = trial.time(&proxy, |round| {
        fleet.write_slice("POST", first_unused + round, 0, endpoints_of(0));
        fleet.create_service(first_unused + round, &json!({}));
        (first_unused + round, None)
    });
    for (label, figure) in [
        ("One endpoint replaced, from the API server's answer", replaced.from_answer),
        ("One endpoint added, from the answer", added.from_answer),
        ("One Service added, from the answer", created.from_answer),
        ("One endpoint replaced, from the request", replaced.from_request),
        ("One endpoint added, from the request", added.from_request),
        ("One Service added, from the request", created.from_request),
        ("CPU for an endpoint replaced, children included", replaced.cpu),
        ("CPU for an endpoint added", added.cpu),
        ("CPU for a Service added", created.cpu),
    ] {
        trial.column.add(label, figure);
    }
    trial.connects(size - 1);
    trial.column.add("Memory that is the program's own file", Kibibytes(proxy.memory("RssFile")));
    churn(&mut trial, size);

    settled(&proxy);
    drop(proxy);
    let new = fleet.replace_endpoint(0);
    let started = Instant::now();
    let proxy = trial.start();
    let (time, memory) = peak_memory(&proxy, || until_reached(&trial.client, 0, Some(new), started));
    trial.column.add("Restart with the rules in place", Time(time));
    trial.column.add("Peak memory of that restart", memory);
    // kube-proxy would wait for its next periodic sync.
    if trial.mode.is_none() {
        trial.node.sh("nft flush ruleset");
        let repair = until_reached(&trial.client, 0, None, Instant::now());
        trial.column.add("Repair after a flush of the ruleset", Time(repair));
    }
    trial.column
}

pub fn compare(size: u32) -> Vec<Table> {
    let fleet = Fleet::new(size, &json!({}));
    let trial = |(turn, contender): (u32, _)| everything(Trial::new(&fleet, contender), size, size + 100 * turn);
    let columns: Vec<_> = (0..).zip(CONTENDERS).map(trial).collect();
    vec![Table::contest(&format!("services-{size}"), &format!("{size} Services"), columns).with_chart(5)]
}

/// For sizes at which kube-proxy takes too long.
pub fn alone(size: u32) -> Vec<Table> {
    let column = everything(Trial::new(&Fleet::new(size, &json!({})), CONTENDERS[0]), size, size);
    vec![Table::variants(&format!("alone-{size}"), &format!("{size} Services, nodeweir alone"), [column])]
}

/// An endpoint that leaves may cost a search of the conntrack table, for the handshakes that wait for it.
pub fn handshakes() -> Vec<Table> {
    const ENTRIES: u16 = 30_000;
    const ROUNDS: u32 = 30;
    // The endpoints from here on are in 10.191.0.0/16, and never answer.
    const SILENT: u32 = 63 << 16;
    let fleet = Fleet::new(2 * ROUNDS + 1, &json!({}));
    fleet.backend.sh(
        "nft 'table ip silence { chain input { type filter hook input priority 0; ip daddr 10.191.0.0/16 drop; }; }'",
    );
    let stuck = ROUNDS + 1..2 * ROUNDS + 1;
    stuck.clone().for_each(|service| fleet.write_slice("PUT", service, 0, [SILENT + service]));
    let mut trial = Trial::new(&fleet, CONTENDERS[0]);
    let proxy = trial.start();
    until_reached(&trial.client, ROUNDS, None, Instant::now());
    // The first endpoint to leave after a start costs a search in any case.
    settled(&proxy);
    until_reached(&trial.client, ROUNDS, Some(fleet.replace_endpoint(ROUNDS)), Instant::now());

    trial.node.sysctl("net/netfilter/nf_conntrack_udp_timeout", 600);
    let socket = trial.node.udp(V4);
    (0..ENTRIES).for_each(|entry| _ = socket.send_to(b"x", fleet.backend.at(V4, 10_000 + entry)).unwrap());
    assert!(trial.node.sh("conntrack -C").trim().parse::<u32>().unwrap() >= ENTRIES.into());
    let answered = trial.time(&proxy, |round| (round, Some(fleet.replace_endpoint(round))));
    trial.column.add("CPU for an endpoint replaced, with no handshake pending", answered.cpu);

    // Conntrack keeps a handshake for two minutes after its client has given up.
    for service in stuck.clone() {
        assert_eq!(trial.client.enter(|| connect(service_address(service), Duration::from_millis(1))), None);
    }
    let pending = trial.time(&proxy, |round| {
        let new = fleet.unused_endpoint();
        fleet.write_slice("PUT", stuck.start + round, 0, [new]);
        (stuck.start + round, Some(new))
    });
    trial.column.add("The same, with a handshake that waits for it", pending.cpu);
    vec![Table::variants("handshakes", "An endpoint replaced beside 30,000 conntrack entries", [trial.column])]
}

pub fn affinity() -> Vec<Table> {
    let fleet = Fleet::new(1000, &json!({"sessionAffinity": "ClientIP"}));
    let columns = CONTENDERS.map(|contender| {
        let mut trial = Trial::new(&fleet, contender);
        let (proxy, memory) = trial.cold_start(1000);
        // A client would stay with its endpoint, so all five are replaced.
        let change = trial.time(&proxy, |round| {
            let new = fleet.unused_endpoint();
            fleet.write_slice("PUT", round, 0, [new]);
            (round, Some(new))
        });
        trial.column.add("A Service's endpoints replaced, from the request", change.from_request);
        trial.column.add("CPU for that change, children included", change.cpu);
        trial.column.add("Peak memory, children included", memory);
        trial.connects(999);
        trial.column
    });
    vec![Table::contest("affinity", "1,000 Services with ClientIP affinity", columns)]
}

pub fn wide() -> Vec<Table> {
    let fleet = Fleet::new(2, &json!({}));
    fleet.widen(1, 50);
    let columns = CONTENDERS.map(|contender| {
        let mut trial = Trial::new(&fleet, contender);
        let (proxy, memory) = trial.cold_start(2);
        // One endpoint in 5,000 is slow to find, so a small Service's change, which comes after it, stands witness.
        let change = trial.time(&proxy, |_| {
            fleet.change_wide(1, 1);
            (0, Some(fleet.replace_endpoint(0)))
        });
        trial.column.add("One endpoint replaced, then one of a small Service", change.from_request);
        trial.column.add("CPU for the two changes, children included", change.cpu);
        trial.column.add("Peak memory, children included", memory);
        trial.connects(1);
        trial.column
    });
    vec![Table::contest("wide", "One Service with 5,000 endpoints", columns)]
}
