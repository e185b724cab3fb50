//! Other programs' rules that matter to ours: kube-proxy's, and firewalls that drop forwarded traffic.

use std::collections::HashSet;

use nodeweir_model::Family;

use crate::message::family_number;
use crate::nft::{Batch, Table};
use crate::{Error, Nftables, xtables};

const IPTABLES: [&str; 3] = ["nat", "filter", "mangle"];
/// Not `KUBE-FIREWALL`, which the kubelet shares, and which guards the `route_localnet` that stays on.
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

/// An iptables chain, in either backend.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    pub name: String,
    pub built_in: bool,
    pub drops_by_default: bool,
    pub jumps_to: Vec<String>,
}

/// kube-proxy's chains, but for those that something else needs.
fn doomed(chains: &[Chain]) -> HashSet<&str> {
    let is_theirs = |name: &&str| {
        name.strip_prefix("KUBE-").is_some_and(|it| CHAINS.contains(&it) || PREFIXES.iter().any(|p| it.starts_with(p)))
    };
    let mut doomed: HashSet<_> = chains.iter().map(|chain| &*chain.name).filter(is_theirs).collect();
    // These two are the holes through which Services pass such a firewall.
    for (built_in, hole) in [("FORWARD", "KUBE-FORWARD"), ("INPUT", "KUBE-NODEPORTS")] {
        if chains.iter().any(|chain| chain.name == built_in && chain.drops_by_default) {
            doomed.remove(hole);
        }
    }
    loop {
        let staying = chains.iter().filter(|chain| !chain.built_in && !doomed.contains(&*chain.name));
        let needed: Vec<_> =
            staying.flat_map(|chain| &chain.jumps_to).filter(|name| doomed.contains(name.as_str())).collect();
        if needed.is_empty() {
            return doomed;
        }
        needed.into_iter().for_each(|name| _ = doomed.remove(name.as_str()));
    }
}

/// Names the places where kube-proxy has rules, and with `remove` takes them out.
pub fn kube_proxy(nftables: &Nftables, family: Family, remove: bool) -> Result<Vec<String>, Error> {
    let (mut places, own) = (Vec::new(), Table { family, name: "kube-proxy" });
    if if remove { nftables.remove(family, own.name)? } else { nftables.exists(own)? } {
        places.push(format!("nftables table kube-proxy ({family})"));
    }
    for name in IPTABLES {
        if in_nftables(nftables, Table { family, name }, remove)? {
            places.push(format!("iptables-nft table {name} ({family})"));
        }
        let Some(table) = xtables::Table::read(family, name)? else { continue };
        let chains = table.chains();
        if let doomed = doomed(&chains)
            && !doomed.is_empty()
        {
            remove.then(|| table.write_without(&doomed)).transpose()?;
            places.push(format!("iptables-legacy table {name} ({family})"));
        }
    }
    Ok(places)
}

fn in_nftables(nftables: &Nftables, table: Table, remove: bool) -> Result<bool, Error> {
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
    let (doomed, mut batch) = (doomed(&chains), Batch::new(table));
    if remove {
        let entrances = jumps.iter().filter(|jump| doomed.contains(&*jump.to) && !doomed.contains(&*jump.from));
        entrances.for_each(|jump| batch.delete_rule(&jump.from, jump.handle));
        doomed.iter().for_each(|name| batch.flush_chain(name));
        doomed.iter().for_each(|name| batch.delete_chain(name));
    }
    nftables.commit(batch).map(|()| !doomed.is_empty())
}

/// The chains that drop forwarded packets unless a rule accepts them.
pub fn forward_firewalls(nftables: &Nftables) -> Result<Vec<String>, Error> {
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
        let chains = xtables::Table::read(family, "filter")?.map(|table| table.chains()).unwrap_or_default();
        let drops = chains.iter().any(|chain| chain.name == "FORWARD" && chain.drops_by_default);
        found.extend(drops.then(|| format!("iptables-legacy chain FORWARD ({family})")));
    }
    Ok(found)
}
