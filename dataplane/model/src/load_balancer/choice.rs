//! Chooses one Service's addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::cluster::{Applicant, Asked, Cluster, Condition, Request};
use super::leases::{Holder, Lease, MOST_HOLDERS};
use super::pools::JudgedPool;
use crate::Family;
use crate::directory::Labels;
use crate::services::Name;

/// What one round of planning knows of all addresses.
pub(super) struct Ledger<'a> {
    pub cluster: &'a Cluster,
    pub pools: &'a [JudgedPool<'a>],
    pub reserved: &'a BTreeMap<IpAddr, &'static str>,
    /// The Services that have each address in their status, whoever has put it there.
    pub shown: BTreeMap<IpAddr, Vec<&'a Name>>,
    /// With the writes of this round.
    pub leases: BTreeMap<IpAddr, Lease>,
    /// The addresses whose leases list each Service, by its UID.
    pub leased: BTreeMap<&'a str, Vec<IpAddr>>,
    /// The addresses of the Services that offer to share, by namespace and key.
    pub offered: BTreeMap<(&'a str, &'a str), Vec<IpAddr>>,
    /// For each pool and family, the address below which none is free.
    pub cursors: BTreeMap<(&'a Name, Family), IpAddr>,
}

pub(super) struct Candidate<'a> {
    pub name: &'a Name,
    pub service: &'a Applicant,
    pub request: &'a Request,
    pub namespace: &'a Labels,
}

enum Obstacle {
    /// A lease is about to change, and the next round will know more.
    Unsettled,
    Refused(String),
}

impl<'a> Ledger<'a> {
    /// `None` if the Service must wait for the next round.
    pub fn choose(&mut self, candidate: &Candidate<'a>) -> Option<(Vec<IpAddr>, Condition)> {
        let mut kept = Vec::new();
        for &address in &candidate.service.addresses {
            let verdict = if self.awaits_pool(address) { Ok(()) } else { self.admit(candidate, address) };
            match verdict {
                Ok(()) if candidate.request.families.contains(&Family::of(address)) => kept.push(address),
                Ok(()) | Err(Obstacle::Refused(_)) => {}
                Err(Obstacle::Unsettled) => return None,
            }
        }
        match self.meet_request(candidate, &kept) {
            Ok(addresses) if let Some(&orphan) = addresses.iter().find(|&&address| self.awaits_pool(address)) => {
                let message = format!("no AddressPool has {orphan} any more; restore its pool, or ask for another");
                Some((addresses, Condition { is_met: false, message }))
            }
            Ok(addresses) => {
                let from =
                    |&address: &IpAddr| Some(format!("{address} is from AddressPool {}", self.pool_of(address)?.name));
                let message = Vec::from_iter(addresses.iter().filter_map(from)).join(", and ");
                Some((addresses, Condition { is_met: true, message }))
            }
            // A mistake in an annotation must not cost a Service the address that it has.
            Err(Obstacle::Refused(message)) => Some((kept, Condition { is_met: false, message })),
            Err(Obstacle::Unsettled) => None,
        }
    }

    fn meet_request(&mut self, candidate: &Candidate<'a>, kept: &[IpAddr]) -> Result<Vec<IpAddr>, Obstacle> {
        let Request { families, needs_all_families, asked, .. } = candidate.request;
        let asked = asked.as_ref().map_err(|cause| Obstacle::Refused(cause.clone()))?;
        if let Some(&odd) = asked.addresses.iter().find(|&&address| !families.contains(&Family::of(address))) {
            return Err(Obstacle::Refused(format!("it asks for {odd}, but has no {} ClusterIP", Family::of(odd))));
        }
        let mut addresses = Vec::new();
        let mut first_refusal = None;
        for &family in families {
            if let Some(&address) = asked.addresses.iter().find(|&&address| family.has(address)) {
                self.admit(candidate, address)?;
                if let Some(pool) = asked.pool.as_ref().filter(|_| !self.is_in_asked_pool(asked, address)) {
                    return Err(Obstacle::Refused(format!("{address} is not in AddressPool {pool}")));
                }
                addresses.push(address);
                continue;
            }
            match self.find(candidate, asked, family, kept) {
                Ok(address) => addresses.push(address),
                Err(Obstacle::Refused(cause)) if !needs_all_families => _ = first_refusal.get_or_insert(cause),
                Err(obstacle) => return Err(obstacle),
            }
        }
        match first_refusal {
            Some(cause) if addresses.is_empty() => Err(Obstacle::Refused(cause)),
            _ => Ok(addresses),
        }
    }

    /// The address that the Service has, or else one that is leased to it or that it can share, or else a free one.
    fn find(
        &mut self,
        candidate: &Candidate<'a>,
        asked: &Asked,
        family: Family,
        kept: &[IpAddr],
    ) -> Result<IpAddr, Obstacle> {
        let fits = |&&address: &&IpAddr| family.has(address) && self.is_in_asked_pool(asked, address);
        if let Some(&address) = kept.iter().find(fits) {
            return Ok(address);
        }
        let key = candidate.request.sharing_key.as_deref().map(|key| (candidate.name.namespace(), key));
        let offered = key.and_then(|key| self.offered.get(&key)).into_iter().flatten().take(MOST_HOLDERS);
        for &address in self.leased.get(&*candidate.service.uid).into_iter().flatten().chain(offered).filter(fits) {
            match self.admit(candidate, address) {
                Err(Obstacle::Refused(_)) => {}
                outcome => return outcome.map(|()| address),
            }
        }
        let pools = self.open_pools(candidate, asked, family)?;
        for pool in &pools {
            let from = self.cursors.get(&(pool.name, family)).copied().unwrap_or(family.unspecified());
            let is_free = |address: &IpAddr| {
                !self.leases.contains_key(address)
                    && !self.shown.contains_key(address)
                    && !self.reserved.contains_key(address)
            };
            let free = pool.addresses.ordinary(from).find(is_free);
            self.cursors.insert((pool.name, family), free.unwrap_or(family.everything().broadcast()));
            if let Some(address) = free {
                return Ok(address);
            }
        }
        let names = Vec::from_iter(pools.iter().take(5).map(|pool| pool.name.to_string())).join(", ");
        Err(Obstacle::Refused(format!("no {family} address is free in AddressPool {names}")))
    }

    /// Those with selectors first, since their addresses are meant for this Service.
    fn open_pools(
        &self,
        candidate: &Candidate,
        asked: &Asked,
        family: Family,
    ) -> Result<Vec<&'a JudgedPool<'a>>, Obstacle> {
        if let Some(name) = &asked.pool {
            let found = self.pools.iter().find(|pool| pool.name == name);
            let pool = found.ok_or_else(|| Obstacle::Refused(format!("there is no AddressPool {name}")))?;
            is_open(pool, candidate)?;
            return match pool.addresses.has_family(family) {
                true => Ok(vec![pool]),
                false => Err(Obstacle::Refused(format!("AddressPool {name} has no {family} addresses"))),
            };
        }
        let offers =
            |it: &&JudgedPool| it.pool.auto_assign && it.addresses.has_family(family) && is_open(it, candidate).is_ok();
        let mut pools = Vec::from_iter(self.pools.iter().filter(offers));
        pools.sort_by_key(|it| it.pool.namespaces.0.is_empty() && it.pool.services.0.is_empty());
        if pools.is_empty() {
            let cause = format!("no AddressPool that is ready, has {family} addresses and has autoAssign selects it");
            return Err(Obstacle::Refused(cause));
        }
        Ok(pools)
    }

    /// Whether the Service may have this address.
    fn admit(&self, candidate: &Candidate, address: IpAddr) -> Result<(), Obstacle> {
        let pool = self.pool_of(address).ok_or_else(|| Obstacle::Refused(format!("no AddressPool has {address}")))?;
        let has_it = candidate.service.addresses.contains(&address);
        if !(has_it && pool.fault.is_some()) {
            is_open(pool, candidate)?;
        }
        if let Some(cause) = self.reserved.get(&address) {
            return Err(Obstacle::Refused(format!("{address} {cause}")));
        }
        let mut others = self.holders_ahead_of(candidate, address)?;
        if others.len() >= MOST_HOLDERS {
            return Err(Obstacle::Refused(format!("{MOST_HOLDERS} Services share {address}, which is the limit")));
        }
        // Of several that have the address already, the lease decides.
        let showing = self.shown.get(&address).filter(|_| !has_it).into_iter().flatten();
        others.extend(showing.map(|&name| (name, &self.cluster.services[name])));
        for (name, other) in others {
            let obstacle = match &other.request {
                Some(request) => candidate.request.obstacle_to_sharing(request, [candidate.name, name]),
                None => Some("has it from another load balancer".into()),
            };
            if let Some(obstacle) = obstacle {
                // A tenant learns nothing of another's Services.
                let who = match name.namespace() == candidate.name.namespace() {
                    true => format!("Service {name}"),
                    false => "a Service in another namespace".into(),
                };
                return Err(Obstacle::Refused(format!("{address} belongs to {who}, which {obstacle}")));
            }
        }
        Ok(())
    }

    /// Those that keep the address if they cannot share it with the candidate.
    fn holders_ahead_of(
        &self,
        candidate: &Candidate,
        address: IpAddr,
    ) -> Result<Vec<(&'a Name, &'a Applicant)>, Obstacle> {
        let known =
            |holder: &Holder| self.cluster.services.get_key_value(&holder.service).filter(|it| it.1.uid == holder.uid);
        let has_changed = |holder: &&Holder| {
            known(holder).and_then(|it| it.1.request.as_ref()).is_some_and(|it| it.terms() != holder.terms)
        };
        let mut holders = Vec::from_iter(self.leases.get(&address).iter().flat_map(|lease| &lease.holders));
        holders.sort_by_cached_key(has_changed);
        let ahead = holders.into_iter().take_while(|holder| holder.uid != candidate.service.uid);
        ahead
            .map(|holder| known(holder).filter(|it| it.1.addresses.contains(&address)).ok_or(Obstacle::Unsettled))
            .collect()
    }

    /// Its pool is gone or bad, and may be about to come back. Only a good pool that gives an address up takes it away.
    fn awaits_pool(&self, address: IpAddr) -> bool {
        let is_good = |name: &str| self.pools.iter().any(|pool| pool.name.name() == name && pool.fault.is_none());
        self.pool_of(address).is_none() && self.leases.get(&address).is_some_and(|lease| !is_good(&lease.pool))
    }

    pub fn pool_of(&self, address: IpAddr) -> Option<&'a JudgedPool<'a>> {
        self.pools.iter().find(|pool| pool.addresses.contains(address))
    }

    fn is_in_asked_pool(&self, asked: &Asked, address: IpAddr) -> bool {
        asked.pool.as_ref().is_none_or(|name| self.pool_of(address).is_some_and(|pool| pool.name == name))
    }
}

fn is_open(JudgedPool { name, pool, fault, .. }: &JudgedPool, candidate: &Candidate) -> Result<(), Obstacle> {
    let cause = match fault {
        Some(_) => "is not ready; its status says why",
        None if !pool.namespaces.matches(candidate.namespace) => "does not select its namespace",
        None if !pool.services.matches(&candidate.service.labels) => "does not select it",
        None => return Ok(()),
    };
    Err(Obstacle::Refused(format!("AddressPool {name} {cause}")))
}
