//! Which pods may ask the cluster DNS, and what those with names in their rules learn from it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::Planner;
use crate::policy::learnt::{Asker, any_matches};
use crate::policy::owners::Touched;
use crate::policy::{Clause, Connection, DomainName, Gate, Mode, Path, Peers, PolicyVerdict, Record, RuleRef, Set};
use crate::services::Name;
use crate::{Family, Protocol};

const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];

/// An address of a local pod that may ask the cluster DNS, or at least the cache, over `protocol`.
#[derive(Clone, Debug)]
pub struct DnsClient {
    pub address: IpAddr,
    pub protocol: Protocol,
    /// Its queries must go through the forwarder.
    pub is_steered: bool,
    /// Its rules allow the cache's own address, but not the cluster DNS.
    pub is_kept_to_cache: bool,
    names: Vec<Arc<Set>>,
}

impl DnsClient {
    /// Whether one of its rules has the name.
    pub fn wants(&self, name: &DomainName) -> bool {
        any_matches(&self.names, name)
    }
}

impl Planner {
    /// Forgets and returns the records of pods that are gone, and those that a pod's rules no longer name.
    pub(super) fn follow_names(&mut self, subjects: &BTreeSet<IpAddr>, touched: &Touched) -> Vec<Record> {
        let mut learnt = self.learnt.lock();
        let mut forgotten = Vec::new();
        for (ip, old) in touched.iter().filter(|(ip, _)| subjects.contains(ip)) {
            if old.as_ref().zip(self.owners.owner(*ip)).is_some_and(|(old, new)| old.pod.uid != new.pod.uid) {
                forgotten.extend(learnt.retain(*ip, |_| false));
            }
        }
        // The previous agent may have left records of pods that we do not have.
        let strays: Vec<_> = learnt.clients().filter(|ip| !self.names.contains_key(ip)).collect();
        for &ip in subjects.iter().chain(&strays) {
            let names = self.cluster.tiers(ip).map_or(&[][..], |tiers| &tiers.names);
            if self.names.remove(&ip).is_none_or(|old| old != names) {
                forgotten.extend(learnt.retain(ip, |name| any_matches(names, name)));
            }
            if !names.is_empty() {
                self.names.insert(ip, names.into());
            }
        }
        let asker = |(&ip, names): (&IpAddr, &Vec<Arc<Set>>)| {
            Some((ip, Asker { pod: self.owners.owner(ip)?.name.clone(), names: names.clone() }))
        };
        learnt.askers = self.names.iter().filter_map(asker).collect();
        forgotten
    }

    /// Notes the pods whose egress rules allow no endpoint of the cluster DNS. While that has no endpoints, notes only
    /// those whose rules deny every address before they allow any.
    pub(super) fn bar_from_dns(&mut self, subjects: &BTreeSet<IpAddr>) {
        self.barred_from_dns.retain(|(ip, ..)| !subjects.contains(ip));
        self.denied_cache.retain(|(ip, _)| !subjects.contains(ip));
        for (family, protocol) in Family::ALL.into_iter().flat_map(|family| PROTOCOLS.map(|it| (family, it))) {
            let servers = self.cluster_dns.servers(family, protocol);
            let clients = subjects.iter().filter(|&&ip| family.has(ip) && !servers.iter().any(|it| it.ip() == ip));
            let gates = clients.flat_map(|&ip| Mode::ALL.map(|mode| (Gate { path: Path::Egress, mode }, ip)));
            let mut barred: Vec<_> = gates.filter_map(|subject| Some((subject, self.gates.get(&subject)?))).collect();
            for server in servers.iter().copied().map(Some).chain(servers.is_empty().then_some(None)) {
                let matches = self.dns_matcher(family, protocol, server);
                let mut known = HashMap::new();
                barred.retain(|(_, it)| !it.chain.walk(family, &matches, &mut known).allows());
            }
            let mut denied = Vec::new();
            if let Some(cache) = self.cluster_dns.caches[family] {
                let matches = self.dns_matcher(family, protocol, Some((cache, 53).into()));
                let mut known = HashMap::new();
                let enforced = barred.iter().filter(|((gate, _), _)| gate.mode == Mode::Enforce);
                let closed = enforced.filter(|(_, it)| !it.chain.walk(family, &matches, &mut known).allows());
                denied.extend(closed.map(|&((_, ip), _)| (ip, protocol)));
            }
            self.denied_cache.extend(denied);
            self.barred_from_dns.extend(barred.into_iter().map(|((gate, ip), _)| (ip, protocol, gate.mode)));
        }
    }

    fn dns_matcher(&self, family: Family, protocol: Protocol, server: Option<SocketAddr>) -> impl Fn(&Clause) -> bool {
        let anywhere = SocketAddr::new(family.unspecified(), 53);
        let connection = Connection { client: family.unspecified(), server: server.unwrap_or(anywhere), protocol };
        move |clause| match (&clause.peers, &clause.verdict) {
            (Peers::Itself | Peers::Learnt { .. }, _) => false,
            (_, PolicyVerdict::Allow) if server.is_none() => true,
            _ => clause.matches(Path::Egress.direction(), connection, &self.owners),
        }
    }

    /// The pods that may not use the DNS cache. They may not reach the cluster DNS, and a failover must not change
    /// that. If only an audited policy denies it, their queries bypass the cache so that the audit counts them.
    pub(in crate::policy) fn barred_from_cache(&self) -> impl Iterator<Item = (IpAddr, Protocol)> {
        self.barred_from_dns.iter().map(|&(ip, protocol, _)| (ip, protocol))
    }

    /// The pods that may not ask the cache at its own address either. It would carry their data to any name server.
    pub(in crate::policy) fn denied_cache(&self) -> impl Iterator<Item = (IpAddr, Protocol)> {
        self.denied_cache.iter().copied()
    }

    pub(super) fn is_denied_cache(&self, Connection { client, server, protocol }: Connection) -> bool {
        self.cluster_dns.caches[Family::of(client)].is_some_and(|cache| server == (cache, 53).into())
            && self.denied_cache.contains(&(client, protocol))
    }

    pub fn may_use_dns_cache(&self, client: IpAddr, protocol: Protocol) -> bool {
        self.barred_from_cache().all(|barred| barred != (client, protocol))
    }

    /// False only if no [`DnsClient`] is steered.
    pub fn may_steer_dns(&self) -> bool {
        !self.names.is_empty()
            || self.cluster.selecting().next().is_some() && self.dns_clients().any(|it| it.is_steered)
    }

    pub fn dns_clients(&self) -> impl Iterator<Item = DnsClient> {
        self.local.iter().flat_map(|&ip| PROTOCOLS.map(|it| (ip, it))).filter_map(|(address, protocol)| {
            let is_barred = |mode| self.barred_from_dns.contains(&(address, protocol, mode));
            let names = self.names.get(&address).cloned().unwrap_or_default();
            let enforces_names = self.cluster.tiers(address).is_some_and(|tiers| tiers.enforces_names);
            let is_steered = enforces_names || !names.is_empty() && !is_barred(Mode::Audit);
            let has_cache = self.cluster_dns.caches[Family::of(address)].is_some()
                && !self.denied_cache.contains(&(address, protocol));
            let is_kept_to_cache = is_barred(Mode::Enforce);
            (!is_kept_to_cache || has_cache).then_some(DnsClient {
                address,
                protocol,
                is_steered,
                is_kept_to_cache,
                names,
            })
        })
    }

    /// The local addresses whose pods have names in their rules or an audit of their egress, each with its pod's UID.
    pub fn watched_for_names(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        let audit = Gate { path: Path::Egress, mode: Mode::Audit };
        let is_watched = move |ip: &&IpAddr| self.has_names(**ip) || self.gates.contains_key(&(audit, **ip));
        self.local.iter().filter(is_watched).filter_map(|&ip| Some((ip, &*self.owners.owner(ip)?.pod.uid)))
    }

    pub fn has_names(&self, ip: IpAddr) -> bool {
        self.names.contains_key(&ip)
    }

    /// The sets of each pod's rules with names.
    pub(in crate::policy) fn names(&self) -> &HashMap<IpAddr, Vec<Arc<Set>>> {
        &self.names
    }

    /// The local addresses that have the name in a rule, each with the first such rule.
    pub fn clients_of(&self, name: &DomainName) -> BTreeMap<IpAddr, &RuleRef> {
        let has_name = |clause: &&Clause| clause.sets().filter_map(|set| set.patterns()).any(|it| it.matches(name));
        let first_rule = |ip| {
            let tiers = self.cluster.tiers(ip)?;
            let gates = Mode::ALL.into_iter().map(|mode| &tiers.gates[&Gate { path: Path::Egress, mode }]);
            let chains = gates.flat_map(|it| it.admin.iter().chain(&it.baseline));
            chains.flat_map(|chain| chain.all_clauses()).find(has_name)?.rule.as_ref()
        };
        self.names.keys().filter_map(|&ip| Some((ip, first_rule(ip)?))).collect()
    }

    /// Makes a record for an open connection whose own record is lost. Its name comes from a matching rule of a policy
    /// for which `of_policy` holds.
    pub fn adopt(&mut self, connection: Connection, of_policy: impl Fn(&Name) -> bool, now: Instant) {
        let Connection { client, server, .. } = connection;
        let Some(tiers) = self.cluster.tiers(client) else { return };
        let tiers = &tiers.gates[&Gate { path: Path::Egress, mode: Mode::Enforce }];
        let clauses = tiers.admin.iter().chain(&tiers.baseline).flat_map(|chain| chain.all_clauses());
        let mut clauses = clauses
            .filter(|clause| clause.rule.as_ref().is_some_and(|rule| of_policy(&rule.policy)))
            .filter(|clause| clause.matches(Path::Egress.direction(), connection, &self.owners));
        let name = clauses.find_map(|clause| clause.sets().find_map(|set| set.patterns()?.example()));
        let mut learnt = self.learnt.lock();
        if let Some(name) = name.filter(|_| !learnt.has((client, server.ip()))) {
            learnt.insert(Record { client, server: server.ip(), name }, now);
        }
    }
}
