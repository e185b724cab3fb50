//! One round of the controller: the writes that bring the cluster closer to what its Services ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::choice::{Candidate, Ledger};
use super::cluster::{Applicant, Cluster, Condition, Request};
use super::leases::{Holder, Lease, LeaseWrite, Release};
use super::pools::{self, PoolReport};
use crate::services::Name;

/// It writes each lease at most once. Carry it out and plan again, until nothing is left.
#[derive(Debug, Default)]
pub struct Plan {
    pub pools: BTreeMap<Name, PoolReport>,
    pub assignments: Vec<Assignment>,
    pub releases: Vec<Release>,
}

/// Write the leases first, and the Service's status only if all of those have succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub service: Name,
    /// The version that the Service must still have.
    pub version: u64,
    pub leases: Vec<LeaseWrite>,
    /// `None` leaves them as they are.
    pub addresses: Option<Vec<IpAddr>>,
    pub condition: Option<Condition>,
    /// The Service loses an address, so the plan should rest on pools and namespaces that are known to be current.
    pub takes_away: bool,
}

pub fn plan(cluster: &Cluster) -> Plan {
    let pools = pools::judge(cluster);
    let reserved = pools::reserved(cluster);
    let mut round = Round {
        ledger: Ledger {
            cluster,
            pools: &pools,
            reserved: &reserved,
            shown: BTreeMap::new(),
            leases: cluster.leases.clone(),
            leased: BTreeMap::new(),
            offered: BTreeMap::new(),
            cursors: BTreeMap::new(),
        },
        written: BTreeSet::new(),
        assignments: BTreeMap::new(),
    };
    for (name, service) in &cluster.services {
        for &address in &service.addresses {
            round.ledger.shown.entry(address).or_default().push(name);
        }
    }
    for (&address, lease) in &cluster.leases {
        for holder in &lease.holders {
            round.ledger.leased.entry(&holder.uid).or_default().push(address);
        }
    }
    // With no pool, no Service is ours to change.
    let mut services = Vec::from_iter(cluster.services.iter().filter(|_| !pools.is_empty()));
    // Those that have an address go first, and then those that name one.
    services.sort_by_key(|&(name, service)| {
        let asked = service.request.as_ref().and_then(|request| request.asked.as_ref().ok());
        (service.addresses.is_empty(), asked.is_none_or(|asked| asked.addresses.is_empty()), service.created, name)
    });
    for (name, service) in services {
        round.serve(name, service);
    }
    let releases = cluster.leases.keys().filter_map(|&address| round.release(address)).collect();
    let used = round.ledger.shown.keys().copied().collect();
    Plan {
        pools: pools.iter().map(|pool| (pool.name.clone(), pool.report(&used, &reserved))).collect(),
        assignments: round.assignments.into_values().collect(),
        releases,
    }
}

struct Round<'a> {
    ledger: Ledger<'a>,
    /// The addresses whose leases this round writes.
    written: BTreeSet<IpAddr>,
    assignments: BTreeMap<&'a Name, Assignment>,
}

impl<'a> Round<'a> {
    fn serve(&mut self, name: &'a Name, service: &'a Applicant) {
        let is_foreign =
            |&address: &IpAddr| self.ledger.pool_of(address).is_none() && self.holder(address, service).is_none();
        let Some(request) = service.request.as_ref().filter(|_| !service.addresses.iter().any(is_foreign)) else {
            if service.condition.is_some() {
                self.assignments.insert(name, Assignment::of_condition(name, service, None));
            }
            return;
        };
        let Some(namespace) = self.ledger.cluster.namespaces.get(&Name::new("", name.namespace())) else { return };
        let Some((addresses, condition)) = self.ledger.choose(&Candidate { name, service, request, namespace }) else {
            return;
        };
        let mut leases = Vec::new();
        for &address in &addresses {
            let write = self.listing(address, name, service, request);
            let is_needed =
                self.ledger.leases.get(&address).is_none_or(|it| it.holders != write.holders || it.pool != write.pool);
            let is_stale = self.holder(address, service).is_some_and(|holder| holder.service_version > service.version);
            if is_stale || is_needed && self.written.contains(&address) {
                return;
            }
            leases.extend(is_needed.then_some(write));
        }
        for LeaseWrite { address, replaces, pool, holders } in leases.iter().cloned() {
            self.written.insert(address);
            self.ledger.leases.insert(address, Lease { version: replaces.unwrap_or_default(), pool, holders });
        }
        if let Some(key) = &request.sharing_key {
            let offered = self.ledger.offered.entry((name.namespace(), key)).or_default();
            offered.extend(Vec::from_iter(addresses.iter().filter(|address| !offered.contains(address))));
        }
        let has_changed = BTreeSet::from_iter(&addresses) != BTreeSet::from_iter(&service.addresses);
        if has_changed || !leases.is_empty() || service.condition.as_ref() != Some(&condition) {
            let assignment = Assignment {
                leases,
                takes_away: service.addresses.iter().any(|address| !addresses.contains(address)),
                addresses: has_changed.then_some(addresses),
                ..Assignment::of_condition(name, service, Some(condition))
            };
            self.assignments.insert(name, assignment);
        }
    }

    fn holder(&self, address: IpAddr, service: &Applicant) -> Option<&Holder> {
        self.ledger.leases.get(&address)?.holders.iter().find(|holder| holder.uid == service.uid)
    }

    /// The lease as it must be for the Service to have the address.
    fn listing(&self, address: IpAddr, name: &Name, service: &Applicant, request: &Request) -> LeaseWrite {
        let lease = self.ledger.leases.get(&address);
        let Lease { pool, mut holders, .. } = lease.cloned().unwrap_or_default();
        let terms = request.terms();
        let is_current = |holder: &Holder| {
            holder.terms == terms && (service.addresses.contains(&address) || holder.service_version == service.version)
        };
        if !self.holder(address, service).is_some_and(is_current) {
            holders.retain(|holder| holder.uid != service.uid);
            holders.push(Holder {
                service: name.clone(),
                uid: service.uid.clone(),
                service_version: service.version,
                terms,
            });
        }
        let pool = self.ledger.pool_of(address).map_or(pool, |pool| pool.name.to_string());
        LeaseWrite { address, replaces: lease.map(|lease| lease.version), pool, holders }
    }

    /// Takes the first holder that no longer has the address off its lease.
    fn release(&mut self, address: IpAddr) -> Option<Release> {
        let cluster = self.ledger.cluster;
        let lease = cluster.leases.get(&address).filter(|_| !self.written.contains(&address))?;
        let without = |uid: &str| {
            let holders = lease.holders.iter().filter(|holder| holder.uid != uid).cloned().collect();
            LeaseWrite { address, replaces: Some(lease.version), pool: lease.pool.clone(), holders }
        };
        for holder in &lease.holders {
            let known = cluster.services.get_key_value(&holder.service).filter(|(_, it)| it.uid == holder.uid);
            let Some((name, service)) = known else {
                return Some(Release { write: without(&holder.uid), unless_present: Some(holder.clone()) });
            };
            if holder.has_let_go(address, service.version, &service.addresses) {
                return Some(Release { write: without(&holder.uid), unless_present: None });
            }
            // A controller may still be about to write the address. Any write of ours makes that one fail.
            if service.version == holder.service_version && !service.addresses.contains(&address) {
                let message = format!("an assignment of {address} was interrupted");
                let condition = Some(Condition { is_met: false, message });
                self.assignments.entry(name).or_insert_with(|| Assignment::of_condition(name, service, condition));
            }
        }
        lease.holders.is_empty().then(|| Release { write: without(""), unless_present: None })
    }
}

impl Assignment {
    fn of_condition(name: &Name, service: &Applicant, condition: Option<Condition>) -> Self {
        Self {
            service: name.clone(),
            version: service.version,
            leases: Vec::new(),
            addresses: None,
            condition,
            takes_away: false,
        }
    }
}
