//! What each scheduler and affinity cost, at a start and under churn.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

use crate::figure::Figure::{Count, Time};
use crate::figure::median;
use crate::fleet::{Fleet, Sought, connect, endpoint_address, endpoints_of, service_address, until_reached};
use crate::report::{Column, Table};
use crate::trial::{Trial, settled};

/// Each with its name in IPVS mode.
const SCHEDULERS: [(&str, &str); 4] = [("random", ""), ("round-robin", "rr"), ("source-hash", "sh"), ("maglev", "mh")];
const AFFINITY: &str = "affinity";
/// About as many hashed Services as fit in one namespace.
const MOST_HASHED: u32 = 2500;

pub fn run(size: u32) -> Vec<Table> {
    // A lab belongs to its thread.
    let in_lab = |work: fn(u32) -> Vec<Column>| thread::spawn(move || work(size)).join().unwrap();
    let columns = [in_lab(many_scheduled), in_lab(many_sticky)].into_iter().flatten().collect::<Vec<_>>();
    let title = "One Service of 2,000 endpoints, of which seven change each second";
    vec![
        Table::variants(
            &format!("schedulers-{size}"),
            &format!("{size} Services with a scheduler or affinity"),
            columns,
        ),
        Table::variants("churn", title, in_lab(|_| one_wide())),
    ]
}

fn many_scheduled(size: u32) -> Vec<Column> {
    let fleet = Fleet::new(size, &json!({}));
    let fitting = SCHEDULERS.into_iter().take(if size > MOST_HASHED { 2 } else { 4 });
    (0..).zip(fitting).map(|(turn, scheduler)| many(&fleet, size, scheduler, size / 4 * turn)).collect()
}

fn many_sticky(size: u32) -> Vec<Column> {
    vec![many(&Fleet::new(size, &json!({"sessionAffinity": "ClientIP"})), size, (AFFINITY, ""), 0)]
}

/// It changes up to 30 Services from `first` on.
fn many(fleet: &Fleet, size: u32, (name, default): (&'static str, &str), first: u32) -> Column {
    let mut trial = Trial::new(fleet, (name, None));
    trial.flags = vec!["--proxy-mode=ipvs".into(), format!("--ipvs-scheduler={default}")];
    let (proxy, memory) = trial.cold_start(size);
    trial.column.add("Peak memory", memory);
    let change = trial.time(&proxy, |round| {
        // A client may always get the same endpoint, so the change is to replace that one.
        let service = first + round % (size / 4);
        let client = &trial.client;
        let old = client.enter(|| connect(service_address(service), Duration::from_secs(1))).unwrap().1;
        let others = endpoints_of(service).filter(|&number| endpoint_address(number) != old);
        let new = fleet.unused_endpoint();
        fleet.write_slice("PUT", service, 0, others.chain([new]));
        let keeps_clients = name == AFFINITY || default == "sh";
        (service, if keeps_clients { Sought::Other(old) } else { Sought::This(new) })
    });
    trial.column.add("One endpoint replaced, from the API server's answer", change.from_answer);
    trial.column.add("CPU for that change", change.cpu);
    trial.connects(size - 1);
    trial.column
}

/// The first Service is a plain one, and stands by.
fn one_wide() -> Vec<Column> {
    const CHANGES: u32 = 35;
    let fleet = &Fleet::new(2, &json!({}));
    fleet.widen(1, 20);
    let variant = |name: &'static str| {
        let (scheduler, affinity) = if name == AFFINITY { ("random", "ClientIP") } else { (name, "None") };
        let patch = json!({"metadata": {"annotations": {"nodeweir.io/scheduler": scheduler}}, "spec": {"sessionAffinity": affinity}});
        fleet.cluster.api.patch("/api/v1/namespaces/default/services/s1", patch);
        let mut trial = Trial::new(fleet, (name, None));
        let (proxy, _) = trial.cold_start(2);
        let cpu = settled(&proxy);
        let started = Instant::now();
        let change = |round| {
            sleep((Duration::from_secs(1) * round / 7).saturating_sub(started.elapsed()));
            // As in a rolling update, the number of endpoints changes too.
            fleet.change_wide(1, round % 2);
            let written = Instant::now();
            until_reached(&trial.client, 0, Some(fleet.replace_endpoint(0)), written)
        };
        let waits: Vec<_> = (0..CHANGES).map(change).collect();
        trial.column.add("Another Service's change right after one, from the request", median(waits.clone()));
        trial.column.add("The longest of those", Time(waits.into_iter().max().unwrap()));
        trial.column.add("CPU for the two changes", Time((settled(&proxy) - cpu) / CHANGES));
        let rules = trial.node.sh("nft --json --terse list table ip nodeweir").matches("\"rule\":").count();
        trial.column.add("Rules in the table afterwards", Count(rules as u64));
        trial.connects(1);
        trial.column
    };
    SCHEDULERS.into_iter().map(|it| it.0).chain([AFFINITY]).map(variant).collect()
}
