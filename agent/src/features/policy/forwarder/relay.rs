//! Takes one query from a pod to the cluster's DNS, and holds the reply back until its addresses are allowed.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nodeweir_model::policy::{DnsClient, Resolution};
use nodeweir_model::{Family, PerFamily, Protocol};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::time::timeout;
use tracing::debug;

use super::{answer, upstream};
use crate::runtime::metrics::{By, Metrics};
use crate::runtime::threads::lock;

/// Resolvers have asked again by then.
const PATIENCE: Duration = Duration::from_secs(5);

/// An answer that waits for its commit.
pub struct Lesson {
    pub asker: IpAddr,
    pub answer: Vec<Resolution>,
    pub learnt: oneshot::Sender<Result<()>>,
    /// A client has one lesson under way at a time, so it cannot delay another's by more than one commit.
    _turn: OwnedMutexGuard<()>,
}

#[derive(Clone)]
struct Client {
    rights: DnsClient,
    turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    clients: HashMap<(IpAddr, Protocol), Client>,
    cluster_dns: PerFamily<Option<IpAddr>>,
    /// Those that listen now.
    caches: PerFamily<Option<IpAddr>>,
}

pub struct Relay {
    state: Mutex<State>,
    learn: Box<dyn Fn(Lesson) + Send + Sync>,
    answered: Counter,
    failed: Counter,
    pub evicted: Counter,
}

impl Relay {
    /// `learn` must not block.
    pub fn new(metrics: &Metrics, learn: impl Fn(Lesson) + Send + Sync + 'static) -> Self {
        let queries: By<1, Counter> =
            metrics.add("nodeweir_dns_forwarder_queries", "Queries of the pods that have domain names in their rules");
        let [answered, failed, evicted] =
            ["answered", "failed", "evicted"].map(|outcome| queries.get_or_create_owned(&[("outcome", outcome)]));
        Self { state: Mutex::default(), learn: Box::new(learn), answered, failed, evicted }
    }

    pub fn set_clients(&self, clients: &[DnsClient], cluster_dns: PerFamily<Option<IpAddr>>) {
        let state = &mut *lock(&self.state);
        let client = |rights: &DnsClient| {
            let key = (rights.address, rights.protocol);
            let turn = state.clients.get(&key).map(|old| old.turn.clone()).unwrap_or_default();
            (key, Client { rights: rights.clone(), turn })
        };
        (state.clients, state.cluster_dns) = (clients.iter().map(client).collect(), cluster_dns);
    }

    pub fn set_cache(&self, family: Family, cache: Option<IpAddr>) {
        lock(&self.state).caches[family] = cache;
    }

    /// Whether the address is a local pod's that may ask the cluster DNS.
    pub fn serves(&self, asker: IpAddr, protocol: Protocol) -> bool {
        lock(&self.state).clients.contains_key(&(asker, protocol))
    }

    /// `None` if the asker gets no reply.
    pub async fn reply(&self, asker: IpAddr, protocol: Protocol, query: &[u8]) -> Option<Vec<u8>> {
        let client = lock(&self.state).clients.get(&(asker, protocol))?.clone();
        match timeout(PATIENCE, self.resolve(client, query)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(reply) => {
                self.answered.inc();
                Some(reply)
            }
            Err(error) => {
                debug!(%asker, "cannot answer a DNS query: {error:#}");
                self.failed.inc();
                answer::failure(query)
            }
        }
    }

    async fn resolve(&self, Client { rights, turn }: Client, query: &[u8]) -> Result<Vec<u8>> {
        let reply = upstream::ask(&self.servers(Family::of(rights.address)), rights.protocol, query).await?;
        let answer = answer::resolutions(query, &reply, |name| rights.wants(name));
        if !answer.is_empty() {
            let (learnt, outcome) = oneshot::channel();
            (self.learn)(Lesson { asker: rights.address, answer, learnt, _turn: turn.lock_owned().await });
            outcome.await??;
        }
        Ok(reply)
    }

    /// The other family comes last, for a node that has no route to this family's ClusterIPs.
    fn servers(&self, family: Family) -> Vec<SocketAddr> {
        let State { caches, cluster_dns, .. } = &*lock(&self.state);
        let other = cluster_dns.iter().flatten().copied().find(|&ip| !family.has(ip));
        [caches[family], cluster_dns[family], other].into_iter().flatten().map(|ip| (ip, 53).into()).collect()
    }
}
