//! The table that closes the other ports of addresses that are announced over BGP. A node would otherwise send what no
//! Service has translated back to its router, and the packet would circle between the two.

use std::collections::BTreeSet;
use std::net::IpAddr;

use nodeweir_link::packet_path::floating::FILTER;
use nodeweir_model::Family;

use crate::floating::refusal;
use crate::nft::Field::Destination;
use crate::nft::{Batch, Chain, Holds, Hook, Rule, Set, TableId, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-bgp";

const ROUTED: Set = Set::new("routed", &[Destination], Holds::Keys);

/// After an error the table is in an unknown state: drop this value and load again.
pub struct BgpTable {
    nftables: Nftables,
    table: TableId,
    addresses: BTreeSet<IpAddr>,
}

impl BgpTable {
    /// With no addresses it has no chain, and so costs no packet anything.
    pub fn load(nftables: Nftables, family: Family, addresses: &BTreeSet<IpAddr>) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let refusal = refusal(family);
        let refuse = Rule::new(family).in_set(&ROUTED, ROUTED.key).then(Verdict::Goto(refusal.name.clone()));
        let chains = [Chain::filter("forward", Hook::Forward, FILTER, [refuse]), refusal];
        let chains = if addresses.is_empty() { &[] } else { &chains[..] };
        nftables.replace(table, &[ROUTED], chains, |batch| write(batch, &BTreeSet::new(), addresses))?;
        Ok(Self { nftables, table, addresses: addresses.clone() })
    }

    pub fn update(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<(), Error> {
        if addresses.is_empty() != self.addresses.is_empty() {
            *self = Self::load(self.nftables.clone(), self.table.family, addresses)?;
        } else if *addresses != self.addresses {
            let mut batch = Batch::new(self.table);
            write(&mut batch, &self.addresses, addresses);
            self.nftables.commit(batch)?;
            self.addresses = addresses.clone();
        }
        Ok(())
    }
}

fn write(batch: &mut Batch, old: &BTreeSet<IpAddr>, new: &BTreeSet<IpAddr>) {
    batch.change_keys(&ROUTED, old, new, |&address| address.into());
}
