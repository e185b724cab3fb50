//! The egress addresses' table of one family. It steers the selected pods' packets, and on a gateway translates them.

pub mod causes;
mod chains;
mod sets;

use std::collections::BTreeMap;

use nodeweir_link::packet_path::log_group;
use nodeweir_model::drops::Cause;
use nodeweir_model::egress::Plan;
use nodeweir_model::{Digest, Family};

use self::chains::Rules;
use self::sets::{Elements, NODES, PEERS, PROFILES, SELECTED};
use crate::drops::Drops;
use crate::nft::{Batch, Chain, Ranges, TableId};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-egress";
pub const STANDBY: &str = "nodeweir-egress-standby";

pub const DROPS: Drops = Drops {
    table: TABLE,
    group: log_group::EGRESS,
    causes: &[
        causes::NO_GATEWAY,
        causes::NO_ADDRESS,
        causes::UNPLACED,
        causes::MOVED,
        causes::STRAY,
        Cause::INVALID_PACKET,
    ],
};

/// After an error the table is in an unknown state: drop this value and load again.
pub struct EgressTable {
    nftables: Nftables,
    table: TableId,
    written: Content,
}

struct Content {
    inside: Ranges,
    elements: Elements,
    /// Of each chain's rules, by its name.
    digests: BTreeMap<String, Digest>,
}

impl Content {
    fn of(plan: &Plan, family: Family) -> (Self, Vec<Chain>) {
        let inside = Ranges::new("inside", &plan.inside.ranges(family));
        let chains = Rules { family, plan, inside: inside.set() }.all();
        let digests = chains.iter().map(|chain| (chain.name.clone(), Digest::of(chain))).collect();
        (Self { inside, elements: Elements::of(plan, family), digests }, chains)
    }
}

impl EgressTable {
    pub fn load(nftables: Nftables, family: Family, plan: &Plan) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let (written, chains) = Content::of(plan, family);
        let (hooks, plain): (Vec<Chain>, Vec<Chain>) = chains.into_iter().partition(Chain::is_base);
        nftables.install(table, STANDBY, &hooks, |batch| {
            written.inside.add_to(batch);
            for set in DROPS.sets().chain([SELECTED, PROFILES, NODES, PEERS]) {
                batch.add_set(&set);
            }
            batch.add_chains(&DROPS.chains(&nftables, family));
            batch.add_chains(&plain);
            written.elements.write(batch, &Elements::default());
        })?;
        Ok(Self { nftables, table, written })
    }

    pub fn update(&mut self, plan: &Plan) -> Result<(), Error> {
        let (new, mut chains) = Content::of(plan, self.table.family);
        let old = &self.written;
        // An interval set takes effect slightly after its commit's rules.
        if new.inside != old.inside {
            let mut batch = Batch::new(self.table);
            new.inside.add_to(&mut batch);
            self.nftables.commit(batch)?;
        }

        let mut batch = Batch::new(self.table);
        chains.retain(|chain| old.digests.get(&chain.name) != new.digests.get(&chain.name));
        for changed in chains.iter().filter(|chain| old.digests.contains_key(&chain.name)) {
            batch.flush_chain(&changed.name);
        }
        batch.add_chains(&chains);
        new.elements.write(&mut batch, &old.elements);
        self.nftables.commit(batch)?;

        // Older kernels cannot delete a chain in the commit that deletes the last element which leads to it.
        let mut batch = Batch::new(self.table);
        let unused = Vec::from_iter(old.digests.keys().filter(|name| !new.digests.contains_key(*name)));
        batch.harmless(|batch| {
            unused.iter().for_each(|name| batch.flush_chain(name));
            unused.iter().for_each(|name| batch.delete_chain(name));
        });
        if new.inside != old.inside {
            batch.delete_set(&old.inside.name);
        }
        self.written = new;
        self.nftables.commit(batch)
    }
}
