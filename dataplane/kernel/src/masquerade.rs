//! The table that masquerades what leaves the pod network.

use ipnet::IpNet;
use nodeweir_model::Family;

use crate::nft::Field::{Destination, Source};
use crate::nft::{Chain, Element, Holds, Hook, Rule, SRCNAT, Set, Table};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-masquerade";

const EXEMPT: Set = Set::new("exempt", &[Destination], Holds::Ranges);

/// Masquerades what pods in `own` send outside `exempt`, and what others send into the `tunnels`.
pub fn write(nftables: &Nftables, own: IpNet, exempt: &[IpNet], tunnels: &str) -> Result<(), Error> {
    let family = Family::of(own.addr());
    let rules = [
        Rule::new(family).within(Source, own, true).member(&EXEMPT, EXEMPT.key, false).masquerade(),
        // Only an address of our range brings the reply back through the tunnel.
        Rule::new(family).leaves_on(tunnels).within(Source, own, false).masquerade(),
    ];
    let chain = Chain::nat("postrouting", Hook::Postrouting, SRCNAT + 10, rules);
    let exempt = [family.ranges(exempt), vec![own]].concat();
    let fill = |batch: &mut crate::nft::Batch| batch.add_elements(&EXEMPT, Element::ranges(exempt.clone()));
    nftables.replace(Table { family, name: TABLE }, &[EXEMPT], &[chain], fill).map(drop)
}
