//! Any sequence of changes leaves the kernel as one full sync does.

use std::collections::BTreeSet;

use nodeweir_kernel::Nftables;
use nodeweir_kernel::services::{Pods, ServiceTable, Settings};
use nodeweir_lab::*;
use nodeweir_model::arbitrary::{self, Change};
use nodeweir_model::services::Planner;
use proptest::prelude::*;

fn load(host: &Host, family: Family, planner: &Planner) -> ServiceTable {
    let settings = Settings {
        masquerade_all: false,
        masquerade_mark: 0x4000,
        pods: Some(Pods::Link("nwp*".into())),
        spares_own_pods: true,
        node_port_ranges: vec![family.everything()],
    };
    let routes = planner.routes().filter(|(frontend, _)| frontend.family() == family);
    ServiceTable::load(host.enter(Nftables::open).unwrap(), family, settings, Vec::new(), routes).unwrap()
}

#[test]
fn changes_add_up_to_a_full_sync() {
    let _lab = Lab::enter();
    let [stepwise, at_once] = ["stepwise", "at-once"].map(Host::bare);
    let batches = prop::collection::vec(prop::collection::vec(arbitrary::change(), 1..6), 1..12);
    proptest!(arbitrary::seeded(40), |(batches in batches)| {
        // Neither host is emptied, so a load must also undo the case before.
        let mut planner = Planner::default();
        let mut tables = Family::ALL.map(|family| load(&stepwise, family, &planner));
        for (number, batch) in batches.iter().enumerate() {
            batch.iter().for_each(|change| change.apply(&mut planner));
            let changes = planner.plan().routes;
            for (family, table) in Family::ALL.into_iter().zip(&mut tables) {
                let own = changes.iter().filter(|(frontend, _)| frontend.family() == family);
                table.update(Vec::new(), own.map(|(frontend, route)| (*frontend, route.as_ref()))).unwrap();
                if number % 3 == 2 {
                    table.sweep().unwrap();
                }
            }
        }
        let fresh = Change::outcome(batches.iter().flatten());
        for mut table in tables.into_iter().chain(Family::ALL.map(|family| load(&at_once, family, &fresh))) {
            table.sweep().unwrap();
        }
        let left = stepwise.ruleset();
        let right = at_once.ruleset();
        prop_assert_eq!(left.symmetric_difference(&right).collect::<BTreeSet<_>>(), BTreeSet::new());
    });
}
