//! Services with no agent.

use nodeweir_kernel::Nftables;
use nodeweir_kernel::services::{ServiceTable, Settings};
use nodeweir_lab::{Family, Host};
use nodeweir_model::services::Planner;

pub struct Proxy {
    pub planner: Planner,
    tables: [ServiceTable; 2],
}

impl Proxy {
    pub fn new(node: &Host) -> Self {
        Self::load(node, Planner::default())
    }

    pub fn load(node: &Host, mut planner: Planner) -> Self {
        planner.plan();
        let load = |family: Family| {
            let settings = Settings {
                masquerade_mark: 0x4000,
                node_port_ranges: vec![family.everything()],
                ..Settings::default()
            };
            let routes = planner.routes().filter(|(frontend, _)| frontend.family() == family);
            ServiceTable::load(node.enter(Nftables::open).unwrap(), family, settings, Vec::new(), routes).unwrap()
        };
        Self { tables: Family::ALL.map(load), planner }
    }

    /// Returns the Services that were refused.
    pub fn commit(&mut self) -> Vec<String> {
        let mut refused = Vec::new();
        while self.planner.has_more() {
            let changes = self.planner.plan_a_turn();
            refused.extend(changes.refusals.iter().map(|refusal| refusal.object.to_string()));
            for (family, table) in Family::ALL.into_iter().zip(&mut self.tables) {
                let own = changes.routes.iter().filter(|it| it.0.family() == family);
                table.update(Vec::new(), own.map(|it| (it.0, it.1.as_ref()))).unwrap();
                table.sweep().unwrap();
                table.take_refusals().into_iter().for_each(|refusal| self.planner.revert_refused(refusal));
            }
        }
        refused
    }
}
