//! Finds and removes the rules that kube-proxy has left on the node.

pub mod ipvs_mode;

use std::collections::HashSet;

use nodeweir_model::{Concern, Family};

use crate::netfilter::family_number;
use crate::nft::{Batch, TableId};
use crate::xtables::{ChainSummary, LegacyTable};
use crate::{Error, Nftables};

const TABLE: &str = "kube-proxy";
const IPTABLES: [&str; 3] = ["nat", "filter", "mangle"];
/// Omits `KUBE-FIREWALL`: the kubelet shares it, and it protects loopback while `route_localnet` stays on.
const CHAINS: [&str; 17] = [
    "SERVICES",
    "EXTERNAL-SERVICES",
    "NODEPORTS",
    "NODE-PORT",
    "LOAD-BALANCER",
    "SOURCE-RANGES-FIREWALL",
    "POSTROUTING",
    "MARK-MASQ",
    "FORWARD",
    "PROXY-FIREWALL",
    "PROXY-CANARY",
    "SVC-*",
    "SVL-*",
    "SEP-*",
    "EXT-*",
    "FW-*",
    "XLB-*",
];
/// These keep clients from the node's own ports on a Service's address, so they stay while `kube-ipvs0` has any.
const IPVS_GUARDS: [&str; 2] = ["IPVS-FILTER", "IPVS-OUT-FILTER"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Find,
    Remove,
}

/// The chains with these names after `KUBE-`, except those that another chain jumps to or a firewall needs.
/// A name that ends in `*` is a prefix.
fn removable<'a>(chains: &'a [ChainSummary], names: &[&str]) -> HashSet<&'a str> {
    let is_named =
        |it: &str| names.iter().any(|name| name.strip_suffix('*').map_or(it == *name, |p| it.starts_with(p)));
    let is_theirs = |name: &&str| name.strip_prefix("KUBE-").is_some_and(is_named);
    let mut removable: HashSet<_> = chains.iter().map(|chain| &*chain.name).filter(is_theirs).collect();
    // If the firewall drops by default, Service traffic passes only thanks to these chains.
    for (built_in, hole) in [("FORWARD", "KUBE-FORWARD"), ("INPUT", "KUBE-NODEPORTS"), ("INPUT", "KUBE-NODE-PORT")] {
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
        for name in needed {
            removable.remove(name.as_str());
        }
    }
}

/// Names the tables in which kube-proxy has rules.
pub fn find(nftables: &Nftables, family: Family) -> Result<Vec<String>, Error> {
    let mut places = Vec::new();
    if nftables.exists(TableId { family, name: TABLE })? {
        places.push(own_table(family));
    }
    places.extend(visit(nftables, family, &CHAINS, Action::Find)?);
    Ok(places)
}

/// Removes kube-proxy's rules, and names the tables that had some.
pub fn remove(nftables: &Nftables, family: Family) -> Result<Vec<String>, Error> {
    let mut places = Vec::new();
    if nftables.remove(family, TABLE)? {
        places.push(own_table(family));
    }
    places.extend(remove_chains(nftables, family, &CHAINS)?);
    Ok(places)
}

fn own_table(family: Family) -> String {
    format!("nftables table {TABLE} ({family})")
}

fn remove_chains(nftables: &Nftables, family: Family, names: &[&str]) -> Result<Vec<String>, Error> {
    visit(nftables, family, names, Action::Remove)
}

fn visit(nftables: &Nftables, family: Family, names: &[&str], action: Action) -> Result<Vec<String>, Error> {
    let mut places = Vec::new();
    for name in IPTABLES {
        if in_nftables(nftables, TableId { family, name }, names, action)? {
            places.push(format!("iptables-nft table {name} ({family})"));
        }
        let Some(table) = LegacyTable::read(family, name)? else { continue };
        let chains = table.chains();
        let removable = removable(&chains, names);
        if !removable.is_empty() {
            if action == Action::Remove {
                let outcome = table.write_without(&removable);
                nftables.announcer().announce(&[Concern::Everything]);
                outcome?;
            }
            places.push(format!("iptables-legacy table {name} ({family})"));
        }
    }
    Ok(places)
}

fn in_nftables(nftables: &Nftables, table: TableId, names: &[&str], action: Action) -> Result<bool, Error> {
    let listed = nftables.chains(family_number(table.family))?.into_iter().filter(|chain| chain.table == table.name);
    let mut chains: Vec<_> = listed
        .map(|it| ChainSummary {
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
    let removable = removable(&chains, names);
    let mut batch = Batch::new(table);
    if action == Action::Remove {
        let entrances = jumps.iter().filter(|jump| removable.contains(&*jump.to) && !removable.contains(&*jump.from));
        for jump in entrances {
            batch.delete_rule(&jump.from, jump.handle);
        }
        for name in &removable {
            batch.flush_chain(name);
        }
        for name in &removable {
            batch.delete_chain(name);
        }
    }
    nftables.commit(batch).map(|()| !removable.is_empty())
}
