//! Asks the API server for pods that no watch brings, so that `flows` and `explain` can name them.
//!
//! It asks for all the pods of a Node where it can. The server has an index for that, and scans every pod to find an
//! address. It also finds only a pod's first address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeweir_model::directory::Identity;
use nodeweir_model::services::Name;
use tokio::time::timeout;
use tracing::debug;

use super::known::Pods;
use crate::runtime::threads::lock;
use crate::sources::allowance::Allowance;
use crate::sources::api::Api;
use crate::sources::api::queries::{self, PodQuery};

/// The most requests for one batch of flows, or for one explanation.
const AT_ONCE: usize = 8;
/// The flows' requests: so many at once, and then so many a second from all of a cluster's nodes together.
const BURST: u32 = 32;
const CLUSTER_RATE: u32 = 50;
/// The same for searches by address.
const SEARCH_BURST: u32 = 2;
const CLUSTER_SEARCH_RATE: u32 = 2;
/// An address may change hands, so an answer counts for only this long.
const LIFETIME: Duration = Duration::from_secs(30);
/// The same for an address that an answer lacks, since its pod may be new.
const MISS_LIFETIME: Duration = Duration::from_secs(3);
/// Flows wait for their names, and the kernel holds only so many meanwhile.
const FLOW_DEADLINE: Duration = Duration::from_millis(500);
const QUESTION_DEADLINE: Duration = Duration::from_secs(3);

/// Where to look for an address.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Node(String),
    Address(IpAddr),
}

struct Finding {
    pods: BTreeMap<IpAddr, Name>,
    time: Instant,
}

#[derive(Clone)]
pub struct PodLookup {
    pods: Pods,
    api: Api,
    findings: Arc<Mutex<BTreeMap<Place, Finding>>>,
    allowance: Arc<Mutex<Allowance>>,
    search_allowance: Arc<Mutex<Allowance>>,
}

impl PodLookup {
    pub fn new(pods: Pods, api: Api) -> Self {
        let allowance = Arc::new(Mutex::new(Allowance::new(BURST, CLUSTER_RATE)));
        let search_allowance = Arc::new(Mutex::new(Allowance::new(SEARCH_BURST, CLUSTER_SEARCH_RATE)));
        Self { pods, api, findings: Arc::default(), allowance, search_allowance }
    }

    /// Only a feature that follows the pods comes with the right to list them.
    pub fn can_find_more(&self) -> bool {
        self.pods.directory.is_followed() && !self.has_all() && !self.api.is_unreachable()
    }

    /// Whether the watches bring every pod.
    pub fn has_all(&self) -> bool {
        lock(&self.pods.has_all).values().any(|&has_all| has_all)
    }

    /// At most one pod, or `None` without an answer.
    pub async fn by_name(&self, name: &Name) -> Option<Vec<Identity>> {
        let is_plain = |text: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it));
        if !is_plain(name.namespace()) || !is_plain(name.name()) {
            return Some(Vec::new());
        }
        let query = self.query(&format!("metadata.name={}", name.name())).namespace(Some(name.namespace()));
        self.list(query, QUESTION_DEADLINE).await
    }

    /// For an operator's question, which gets a fresh answer.
    pub async fn for_question(&self, places: &BTreeMap<IpAddr, Place>) -> BTreeMap<IpAddr, Name> {
        let distinct: BTreeSet<&Place> = places.values().collect();
        let found = join_all(distinct.into_iter().take(AT_ONCE).map(|place| self.pods_in(place, QUESTION_DEADLINE)));
        found.await.into_iter().flatten().filter(|(ip, _)| places.contains_key(ip)).collect()
    }

    /// Traffic can cause these requests on every node at once, so they are rationed by the cluster's size.
    pub async fn for_flows(&self, places: &BTreeMap<IpAddr, Place>, nodes: usize) -> BTreeMap<IpAddr, Name> {
        let now = Instant::now();
        let unknown: BTreeSet<&Place> = {
            let mut findings = lock(&self.findings);
            findings.retain(|_, finding| now < finding.time + LIFETIME);
            let is_answered = |ip, place| {
                findings
                    .get(place)
                    .is_some_and(|it: &Finding| it.pods.contains_key(ip) || now < it.time + MISS_LIFETIME)
            };
            places.iter().filter(|(ip, place)| !is_answered(*ip, *place)).map(|(_, place)| place).collect()
        };
        let allowed = unknown.into_iter().take(AT_ONCE).filter(|place| match place {
            Place::Node(_) => lock(&self.allowance).take(nodes, now),
            Place::Address(_) => lock(&self.search_allowance).take(nodes, now),
        });
        let look = async |place: &Place| {
            let pods = self.pods_in(place, FLOW_DEADLINE).await;
            lock(&self.findings).insert(place.clone(), Finding { pods, time: now });
        };
        join_all(allowed.map(look)).await;
        let findings = lock(&self.findings);
        places.iter().filter_map(|(ip, place)| Some((*ip, findings.get(place)?.pods.get(ip)?.clone()))).collect()
    }

    async fn pods_in(&self, place: &Place, deadline: Duration) -> BTreeMap<IpAddr, Name> {
        let fields = match place {
            Place::Node(node) => format!("spec.nodeName={node}"),
            Place::Address(ip) => format!("status.podIP={ip}"),
        };
        let mut pods = self.list(self.query(&fields), deadline).await.unwrap_or_default();
        pods.sort_by_key(Identity::rank);
        pods.iter().flat_map(|it| it.pod.addresses.iter().map(|&ip| (ip, it.name.clone()))).collect()
    }

    fn query(&self, fields: &str) -> PodQuery {
        queries::pods_with(fields, &self.pods.own_node)
    }

    async fn list(&self, query: PodQuery, deadline: Duration) -> Option<Vec<Identity>> {
        if !self.can_find_more() {
            return None;
        }
        let outcome = timeout(deadline, query.list(&self.api)).await.ok()?;
        let found = outcome.inspect_err(|error| debug!(%error, "cannot look up a pod")).ok()?;
        Some(found.into_iter().map(|(name, pod)| Identity { name, pod: pod.object }).collect())
    }
}
