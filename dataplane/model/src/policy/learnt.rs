//! The addresses that the cluster's DNS has given to each local pod, for the names in its rules.
//!
//! A record lets the pod open connections until it expires, and then stays for as long as any of them is open.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{DomainName, DomainPatterns, Set};
use crate::Family;
use crate::services::Name;

/// The most records of one address of a pod.
pub const RECORD_LIMIT: usize = 2000;
/// A client at its limit loses this many more records than it must, since finding them takes a sort.
const HEADROOM: usize = 100;
const LONGEST_TTL: Duration = Duration::from_hours(24);
/// Added to each new expiry, so that a repeated answer causes at most one commit in this time.
const SLACK: Duration = Duration::from_secs(1);

/// One address from a DNS answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    pub name: DomainName,
    pub address: IpAddr,
    pub ttl: Duration,
}

/// `client` has been told that `name` is at `server`. Both addresses are of one family.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    pub client: IpAddr,
    pub server: IpAddr,
    pub name: DomainName,
}

/// By server and then by name, when each record of one client expires.
type Records = BTreeMap<IpAddr, BTreeMap<DomainName, Instant>>;

/// An address of a local pod that has names in its rules.
#[derive(Debug)]
pub(super) struct Asker {
    pub pod: Name,
    /// The sets of those rules.
    pub names: Vec<Arc<Set>>,
}

pub(super) fn any_matches(sets: &[Arc<Set>], name: &DomainName) -> bool {
    sets.iter().filter_map(|set| set.patterns()).any(|patterns| patterns.matches(name))
}

#[derive(Debug, Default)]
pub struct Learnt {
    /// As of the last plan.
    pub(super) askers: HashMap<IpAddr, Asker>,
    clients: HashMap<IpAddr, Records>,
    /// Some may have expired.
    count: usize,
    /// The records that the limit has pushed out before they expired.
    pub evictions: u64,
    /// The clients and servers that had a connection, when conntrack was last asked.
    pub in_use: HashSet<(IpAddr, IpAddr)>,
}

impl Learnt {
    pub fn insert(&mut self, Record { client, server, name }: Record, expires: Instant) {
        let names = self.clients.entry(client).or_default().entry(server).or_default();
        self.count += usize::from(names.insert(name, expires).is_none());
    }

    /// Takes the cluster DNS's answer to the pod at `asker`, which may be for the pod's other family. Returns the
    /// records that have changed.
    pub fn learn(&mut self, asker: IpAddr, answer: &[Resolution], now: Instant, grace: Duration) -> Vec<Record> {
        let Some(Asker { pod, .. }) = self.askers.get(&asker) else { return Vec::new() };
        let mut wanted_by_client = Vec::new();
        for (&client, Asker { names, .. }) in self.askers.iter().filter(|(_, other)| other.pod == *pod) {
            let is_wanted = |it: &&Resolution| Family::of(client).has(it.address) && any_matches(names, &it.name);
            wanted_by_client.push((client, Vec::from_iter(answer.iter().filter(is_wanted))));
        }
        wanted_by_client.into_iter().flat_map(|(client, wanted)| self.hold(client, &wanted, now, grace)).collect()
    }

    /// Holds one answer's addresses for their TTL and `grace`, and returns the records that have changed.
    ///
    /// At the limit, the client loses those of its earlier records that would expire first. Those that are in
    /// use go last.
    fn hold(&mut self, client: IpAddr, answer: &[&Resolution], now: Instant, grace: Duration) -> Vec<Record> {
        let mut changed = Vec::new();
        let mut fresh = HashSet::new();
        for Resolution { name, address, ttl } in answer.iter().take(RECORD_LIMIT) {
            let record = Record { client, server: *address, name: name.clone() };
            let wanted = now + LONGEST_TTL.min(*ttl) + grace;
            if self.expiry(&record).is_none_or(|held| held < wanted) {
                self.insert(record.clone(), wanted + SLACK);
                changed.push(record.clone());
            }
            fresh.insert(record);
        }
        let held = self.held_by(client);
        if held > RECORD_LIMIT {
            let mut earlier: Vec<_> = self.of(client).filter(|(record, _)| !fresh.contains(record)).collect();
            earlier.sort_by_key(|(record, expires)| (self.is_in_use(record), *expires));
            for (record, expires) in earlier.into_iter().take(held - RECORD_LIMIT + HEADROOM) {
                self.remove(&record);
                self.evictions += u64::from(expires > now);
                changed.push(record);
            }
        }
        changed
    }

    /// Removes and returns the client's records whose names are not `wanted`.
    pub(super) fn retain(&mut self, client: IpAddr, wanted: impl Fn(&DomainName) -> bool) -> Vec<Record> {
        let unwanted: Vec<_> = self.of(client).map(|it| it.0).filter(|record| !wanted(&record.name)).collect();
        for record in &unwanted {
            self.remove(record);
        }
        unwanted
    }

    fn held_by(&self, client: IpAddr) -> usize {
        self.clients.get(&client).into_iter().flat_map(Records::values).map(BTreeMap::len).sum()
    }

    /// Whether so many more records could push some client's earlier ones out.
    pub fn is_short_of_room(&self, more: usize) -> bool {
        self.count + more > RECORD_LIMIT && self.clients().any(|client| self.held_by(client) + more > RECORD_LIMIT)
    }

    /// Whether there is a record for this client and server.
    pub fn has(&self, (client, server): (IpAddr, IpAddr)) -> bool {
        self.clients.get(&client).is_some_and(|servers| servers.contains_key(&server))
    }

    fn is_in_use(&self, record: &Record) -> bool {
        self.in_use.contains(&(record.client, record.server))
    }

    pub fn expired(&self, now: Instant) -> impl Iterator<Item = Record> {
        self.clients().flat_map(|client| self.of(client)).filter(move |it| it.1 <= now).map(|(record, _)| record)
    }

    /// Removes and returns the records that had expired by then, and are not in use.
    pub fn forget_expired(&mut self, then: Instant) -> Vec<Record> {
        let unused: Vec<_> = self.expired(then).filter(|record| !self.is_in_use(record)).collect();
        for record in &unused {
            self.remove(record);
        }
        unused
    }

    fn remove(&mut self, Record { client, server, name }: &Record) {
        let Some(servers) = self.clients.get_mut(client) else { return };
        let Some(names) = servers.get_mut(server) else { return };
        self.count -= usize::from(names.remove(name).is_some());
        if names.is_empty() {
            servers.remove(server);
        }
        if servers.is_empty() {
            self.clients.remove(client);
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub(super) fn clients(&self) -> impl Iterator<Item = IpAddr> {
        self.clients.keys().copied()
    }

    /// Each with its expiry, which may have passed.
    pub fn of(&self, client: IpAddr) -> impl Iterator<Item = (Record, Instant)> {
        self.clients.get(&client).into_iter().flatten().flat_map(move |(&server, names)| {
            names.iter().map(move |(name, &expires)| (Record { client, server, name: name.clone() }, expires))
        })
    }

    pub(super) fn expiry(&self, Record { client, server, name }: &Record) -> Option<Instant> {
        self.clients.get(client)?.get(server)?.get(name).copied()
    }

    /// Of the matching names that led `client` to `server`, the one that lasts the longest, and its expiry.
    pub(super) fn latest(
        &self,
        client: IpAddr,
        server: IpAddr,
        patterns: &DomainPatterns,
    ) -> Option<(&DomainName, Instant)> {
        let names = self.clients.get(&client)?.get(&server)?.iter().filter(|(name, _)| patterns.matches(name));
        names.map(|(name, &expires)| (name, expires)).max_by_key(|it| it.1)
    }
}
