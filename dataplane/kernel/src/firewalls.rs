//! Finds other programs' firewalls that would drop pods' traffic.

use nodeweir_model::Family;

use crate::xtables::LegacyTable;
use crate::{Error, Nftables};

/// The chains that drop forwarded packets unless a rule accepts them.
pub fn dropping_forwarded_traffic(nftables: &Nftables) -> Result<Vec<String>, Error> {
    let mut found = Vec::new();
    for (number, label) in [(libc::NFPROTO_IPV4, "ip"), (libc::NFPROTO_IPV6, "ip6"), (libc::NFPROTO_INET, "inet")] {
        let dropping = nftables
            .chains(number as u8)?
            .into_iter()
            .filter(|it| it.drops_by_default && it.hook == Some(libc::NF_INET_FORWARD as u32));
        found.extend(dropping.map(|chain| {
            format!("nftables chain {label} {} {}", chain.table.escape_debug(), chain.name.escape_debug())
        }));
    }
    for family in Family::ALL {
        let chains = LegacyTable::read(family, "filter")?.map(|table| table.chains()).unwrap_or_default();
        let drops = chains.iter().any(|chain| chain.name == "FORWARD" && chain.drops_by_default);
        found.extend(drops.then(|| format!("iptables-legacy chain FORWARD ({family})")));
    }
    Ok(found)
}
