//! One round of the controller: the writes that bring the cluster closer to what its Services ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::choice::{Candidate, Ledger};
use super::cluster::{Applicant, Cluster, Condition};
use super::leases::{Holder, LeaseWrite, Release};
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
    // Those with an address first, so that others find it on offer. With no pool, no Service is ours to change.
    let mut services = Vec::from_iter(cluster.services.iter().filter(|_| !pools.is_empty()));
    services.sort_by_key(|&(name, service)| (service.addresses.is_empty(), service.created, name));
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
    /// The addresses whose leases this round writes, or relies on.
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
            let listed = self.holder(address, service).map(|holder| holder.service_version);
            let is_new = !service.addresses.contains(&address);
            if listed.is_some() && !is_new {
                continue;
            }
            if self.written.contains(&address) || listed > Some(service.version) {
                return;
            }
            leases.push(self.listing(address, name, service));
        }
        for write in &leases {
            self.written.insert(write.address);
            self.ledger.leases.entry(write.address).or_default().holders = write.holders.clone();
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

    /// Lists this version of the Service in the lease.
    fn listing(&self, address: IpAddr, name: &Name, service: &Applicant) -> LeaseWrite {
        let lease = self.ledger.leases.get(&address);
        let mut holders = lease.map(|lease| lease.holders.clone()).unwrap_or_default();
        holders.retain(|holder| holder.uid != service.uid);
        holders.push(Holder { service: name.clone(), uid: service.uid.clone(), service_version: service.version });
        LeaseWrite { address, replaces: lease.map(|lease| lease.version), holders }
    }

    /// Takes the first holder that no longer has the address off its lease.
    fn release(&mut self, address: IpAddr) -> Option<Release> {
        let cluster = self.ledger.cluster;
        let lease = cluster.leases.get(&address).filter(|_| !self.written.contains(&address))?;
        let without = |uid: &str| {
            let holders = lease.holders.iter().filter(|holder| holder.uid != uid).cloned().collect();
            LeaseWrite { address, replaces: Some(lease.version), holders }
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
