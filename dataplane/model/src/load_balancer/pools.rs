//! Judges the pools, and counts their addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::addresses::{Addresses, is_ordinary};
use super::cluster::{Cluster, Condition, Pool, Usage};
use crate::services::Name;
use crate::{Family, PerFamily};

/// No pool may reach into these.
const SPECIAL: [&str; 7] =
    ["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32", "::/64", "fe80::/10", "ff00::/8"];

pub(super) struct JudgedPool<'a> {
    pub name: &'a Name,
    pub pool: &'a Pool,
    /// Those of its spec, or of its last good one. No other pool has any of them.
    pub addresses: Addresses,
    /// A bad pool gives out nothing, and takes nothing back.
    pub fault: Option<String>,
}

/// What a pool's status should say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolReport {
    pub accepted: Addresses,
    pub condition: Condition,
    pub usage: PerFamily<Usage>,
}

impl PoolReport {
    pub fn is_status_of(&self, pool: &Pool) -> bool {
        pool.accepted.as_ref() == Some(&self.accepted)
            && pool.condition.as_ref() == Some(&self.condition)
            && pool.usage == self.usage
    }
}

/// Oldest first. A pool keeps the addresses that it has, so that no change of another pool can harm it.
pub(super) fn judge(cluster: &Cluster) -> Vec<JudgedPool<'_>> {
    let forbidden = forbidden(cluster);
    let unjudged = cluster.pools.iter().map(|(name, pool)| JudgedPool {
        name,
        pool,
        addresses: pool.accepted.clone().unwrap_or_default(),
        fault: None,
    });
    let mut all = Vec::from_iter(unjudged);
    all.sort_by_key(|judged| (judged.pool.created, judged.name));
    // Twice, since an older pool may want what a newer one has just given up.
    for place in (0..all.len()).chain(0..all.len()) {
        let pool = all[place].pool;
        let others = all.iter().filter(|other| other.name != all[place].name);
        let in_other = others.filter_map(|other| Some((pool.addresses.overlap(&other.addresses)?, other.name))).next();
        let in_forbidden = forbidden.iter().find_map(|(what, range)| Some((pool.addresses.overlap(range)?, what)));
        let fault = (pool.flaw.clone())
            .or(in_forbidden.map(|(address, what)| format!("{address} is {what}")))
            .or(in_other.map(|(address, other)| format!("{address} belongs to AddressPool {other}")));
        if fault.is_none() {
            all[place].addresses = pool.addresses.clone();
        }
        all[place].fault = fault;
    }
    all
}

fn forbidden(cluster: &Cluster) -> [(&'static str, Addresses); 3] {
    let all_of = |nets: Vec<IpNet>| {
        let mut addresses = Addresses::default();
        nets.into_iter().for_each(|net| addresses.add_net(net));
        addresses
    };
    let pod_ranges = cluster.nodes.values().flat_map(|node| &node.pod_ranges);
    [
        ("not an ordinary unicast address", all_of(SPECIAL.iter().filter_map(|net| net.parse().ok()).collect())),
        ("in a Node's pod range", all_of(pod_ranges.copied().collect())),
        ("in the range of ClusterIPs", all_of(cluster.service_ranges.values().flatten().copied().collect())),
    ]
}

/// The single addresses that no Service may have, each with the reason.
pub(super) fn reserved(cluster: &Cluster) -> BTreeMap<IpAddr, &'static str> {
    let subnets = cluster.nodes.values().flat_map(|node| &node.subnets);
    let with_broadcast = subnets.filter(|net| matches!(net, IpNet::V4(net) if net.prefix_len() < 31));
    let ends = with_broadcast.flat_map(|net| [net.network(), net.broadcast()]);
    let own = cluster.nodes.values().flat_map(|node| &node.own);
    let ends = ends.map(|address| (address, "is the first or the last address of the nodes' subnet"));
    let egress = cluster.egress_addresses.values().flatten().map(|&address| (address, "is an egress address"));
    ends.chain(egress).chain(own.map(|&address| (address, "is a Node's address"))).collect()
}

impl JudgedPool<'_> {
    pub fn report(&self, used: &BTreeSet<IpAddr>, reserved: &BTreeMap<IpAddr, &str>) -> PoolReport {
        let usage = |family: Family| {
            let ranges = || self.addresses.ranges().filter(|range| family.has(*range.start()));
            let used = BTreeSet::from_iter(ranges().flat_map(|range| used.range(range)));
            let reserved = BTreeSet::from_iter(ranges().flat_map(|range| reserved.range(range).map(|it| it.0)));
            let taken = used.union(&reserved).filter(|address| is_ordinary(***address)).count();
            let free = self.addresses.count_ordinary(family) - taken as u128;
            Usage { used: used.len() as i64, free: free.try_into().unwrap_or(i64::MAX) }
        };
        let message = self.fault.clone().unwrap_or_else(|| "the pool is in use".into());
        let condition = Condition { is_met: self.fault.is_none(), message };
        PoolReport { accepted: self.addresses.clone(), condition, usage: PerFamily::from_fn(usage) }
    }
}
