//! Lists the chains of all programs, so that `doctor` can name those of an earlier CNI.

use nodeweir_model::Family;

use crate::netfilter::family_number;
use crate::xtables::LegacyTable;
use crate::{Error, Nftables};

pub struct ChainName {
    /// Otherwise the chain is in nftables, where iptables-nft keeps its chains too.
    pub is_legacy: bool,
    pub table: String,
    pub chain: String,
}

pub fn chain_names(nftables: &Nftables, family: Family) -> Result<Vec<ChainName>, Error> {
    let in_nftables = nftables.chains(family_number(family))?.into_iter();
    let mut names: Vec<_> =
        in_nftables.map(|it| ChainName { is_legacy: false, table: it.table, chain: it.name }).collect();
    for table in ["raw", "mangle", "nat", "filter"] {
        let chains = LegacyTable::read(family, table)?.map(|it| it.chains()).unwrap_or_default();
        names.extend(chains.into_iter().map(|it| ChainName { is_legacy: true, table: table.into(), chain: it.name }));
    }
    Ok(names)
}
