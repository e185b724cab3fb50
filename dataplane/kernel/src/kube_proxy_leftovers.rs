//! Finds and removes the rules that kube-proxy has left on the node, in any of its modes but IPVS.

use std::collections::HashSet;

use nodeweir_model::Family;

use crate::message::family_number;
use crate::nft::{Batch, TableId};
use crate::xtables::{Chain, LegacyTable};
use crate::{Error, Nftables};

const IPTABLES: [&str; 3] = ["nat", "filter", "mangle"];
/// Omits `KUBE-FIREWALL`: the kubelet shares it, and it protects loopback while `route_localnet` stays on.
const CHAINS: [&str; 8] = [
    "SERVICES",
    "EXTERNAL-SERVICES",
    "NODEPORTS",
    "POSTROUTING",
    "MARK-MASQ",
    "FORWARD",
    "PROXY-FIREWALL",
    "PROXY-CANARY",
];
const PREFIXES: [&str; 6] = ["SVC-", "SVL-", "SEP-", "EXT-", "FW-", "XLB-"];

/// kube-proxy's chains, except those that another chain jumps to or a firewall needs.
fn removable(chains: &[Chain]) -> HashSet<&str> {
    let is_theirs = |name: &&str| {
        name.strip_prefix("KUBE-").is_some_and(|it| CHAINS.contains(&it) || PREFIXES.iter().any(|p| it.starts_with(p)))
    };
    let mut removable: HashSet<_> = chains.iter().map(|chain| &*chain.name).filter(is_theirs).collect();
    // If the firewall drops by default, Service traffic passes only thanks to these two chains.
    for (built_in, hole) in [("FORWARD", "KUBE-FORWARD"), ("INPUT", "KUBE-NODEPORTS")] {
        if chains.iter().any(|chain| chain.name == built_in && chain.drops_by_default) {
            removable.remove(hole);
        }
    }
    loop {
        let staying = chains.iter().filter(|chain| !chain.built_in && !removable.contains(&*chain.name));
        let needed: Vec<_> =
            staying.flat_map(|chain| &chain.jumps_to).filter(|name| removable.contains(name.as_str())).collect();
        if needed.is_empty() {
            return removable;
        }
        needed.into_iter().for_each(|name| _ = removable.remove(name.as_str()));
    }
}

/// Names the tables in which kube-proxy has rules.
pub fn find(nftables: &Nftables, family: Family) -> Result<Vec<String>, Error> {
    visit(nftables, family, false)
}

/// Removes kube-proxy's rules, and names the tables that had some.
pub fn remove(nftables: &Nftables, family: Family) -> Result<Vec<String>, Error> {
    visit(nftables, family, true)
}

fn visit(nftables: &Nftables, family: Family, remove: bool) -> Result<Vec<String>, Error> {
    let (mut places, own) = (Vec::new(), TableId { family, name: "kube-proxy" });
    if if remove { nftables.remove(family, own.name)? } else { nftables.exists(own)? } {
        places.push(format!("nftables table kube-proxy ({family})"));
    }
    for name in IPTABLES {
        if in_nftables(nftables, TableId { family, name }, remove)? {
            places.push(format!("iptables-nft table {name} ({family})"));
        }
        let Some(table) = LegacyTable::read(family, name)? else { continue };
        let chains = table.chains();
        if let removable = removable(&chains)
            && !removable.is_empty()
        {
            remove.then(|| table.write_without(&removable)).transpose()?;
            places.push(format!("iptables-legacy table {name} ({family})"));
        }
    }
    Ok(places)
}

fn in_nftables(nftables: &Nftables, table: TableId, remove: bool) -> Result<bool, Error> {
    let listed = nftables.chains(family_number(table.family))?.into_iter().filter(|chain| chain.table == table.name);
    let mut chains: Vec<_> = listed
        .map(|it| Chain {
            built_in: it.hook.is_some(),
            drops_by_default: it.drops_by_default,
            name: it.name,
            jumps_to: Vec::new(),
        })
        .collect();
    if !chains.iter().any(|chain| chain.name.starts_with("KUBE-")) {
        return Ok(false);
    }
    chains.sort_by(|a, b| a.name.cmp(&b.name));
    let jumps = nftables.jumps(table)?;
    for jump in &jumps {
        if let Ok(at) = chains.binary_search_by(|chain| chain.name.cmp(&jump.from)) {
            chains[at].jumps_to.push(jump.to.clone());
        }
    }
    let (removable, mut batch) = (removable(&chains), Batch::new(table));
    if remove {
        let entrances = jumps.iter().filter(|jump| removable.contains(&*jump.to) && !removable.contains(&*jump.from));
        entrances.for_each(|jump| batch.delete_rule(&jump.from, jump.handle));
        removable.iter().for_each(|name| batch.flush_chain(name));
        removable.iter().for_each(|name| batch.delete_chain(name));
    }
    nftables.commit(batch).map(|()| !removable.is_empty())
}
