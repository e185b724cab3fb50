//! Reads other programs' firewalls, and writes our openings into iptables.

mod iptables_nft;
mod nftables;

use nodeweir_model::firewall::{Edit, Opening, OpeningChain, Ruleset};
use nodeweir_model::{Concern, Family};

use self::iptables_nft::FILTER;
use crate::netfilter::family_number;
use crate::xtables::LegacyTable;
use crate::{Error, Nftables};

/// Where a firewall is kept, and so which tool changes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    IptablesLegacy,
    IptablesNft,
    /// `family` is the word that `nft` has for it.
    Nftables {
        family: &'static str,
        table: String,
    },
}

/// Every table of another program that filters packets of this family.
pub fn all(nftables: &Nftables, family: Family) -> Result<Vec<(Backend, Ruleset)>, Error> {
    let mut found = Vec::new();
    if let Some(table) = LegacyTable::read(family, FILTER)? {
        found.push((Backend::IptablesLegacy, table.ruleset()));
    }
    let own = (family_number(family), if family == Family::V4 { "ip" } else { "ip6" });
    for (number, word) in [own, (libc::NFPROTO_INET as u8, "inet")] {
        for table in nftables.active_tables(number)?.into_iter().filter(|table| !table.starts_with("nodeweir")) {
            let ruleset = nftables::read(nftables, number, &table, family)?;
            let is_iptables = ["INPUT", "FORWARD"].iter().any(|chain| ruleset.chains.contains_key(*chain));
            let backend = match (number, word) == own && table == FILTER && is_iptables {
                true => Backend::IptablesNft,
                false => Backend::Nftables { family: word, table },
            };
            found.push((backend, ruleset));
        }
    }
    Ok(found)
}

/// Gives each chain its openings in both backends of iptables, and removes a chain that has none. Names what it changed.
pub fn open(
    nftables: &Nftables,
    family: Family,
    chains: &[(OpeningChain, Vec<Opening>)],
) -> Result<Vec<String>, Error> {
    let mut changed = Vec::new();
    let read = || nftables::read(nftables, family_number(family), FILTER, family);
    let mut filter = read()?;
    for (chain, openings) in chains {
        if let Some(edit) = chain.plan(&filter, openings) {
            nftables.commit(iptables_nft::batch(family, &filter, *chain, openings, edit))?;
            changed.push(format!("iptables-nft chain {} ({family})", chain.name));
            filter = read()?;
        }
    }
    let mut legacy = LegacyTable::read(family, FILTER)?;
    for (chain, openings) in chains {
        let Some(table) = &legacy else { break };
        let outcome = match chain.plan(&table.ruleset(), openings) {
            None => continue,
            Some(Edit::Remove) => table.write_without(&[chain.name].into()),
            Some(Edit::Write { jump_at }) => table.write_with(*chain, openings, jump_at),
        };
        nftables.announcer().announce(&[Concern::Everything]);
        outcome?;
        changed.push(format!("iptables-legacy chain {} ({family})", chain.name));
        // The old table holds the lock that reading takes.
        drop(legacy);
        legacy = LegacyTable::read(family, FILTER)?;
    }
    Ok(changed)
}
