//! Takes one query from a pod to the cluster's DNS, and holds the reply back until its addresses are allowed.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nodeweir_model::{Family, PerFamily, Protocol};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tracing::debug;

use super::answer;
use super::clients::ServedClient;
use super::pending_answers::{AnswerQueue, PendingDnsAnswer, Turn};
use super::server_connection::Way;
use super::upstream::Upstream;
use crate::runtime::metrics::{By, Metrics};
use crate::runtime::threads::lock;

/// Resolvers have asked again by then.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many of one pod's queries are at a server or hold a reply. More could overflow the server's receive buffer,
/// which other pods need too.
const SLOTS: usize = 64;

/// What all clients of one pod have in common.
struct Share {
    slots: Arc<Semaphore>,
    upstream: Upstream,
    turn: Turn,
}

impl Default for Share {
    fn default() -> Self {
        Self { slots: Arc::new(Semaphore::new(SLOTS)), upstream: Upstream::default(), turn: Turn::default() }
    }
}

pub struct Reply {
    pub message: Vec<u8>,
    /// A pod that does not read its replies cannot pile them up.
    _slot: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct State {
    served: HashMap<(IpAddr, Protocol), Arc<ServedClient>>,
    /// By [`ServedClient::pod`].
    shares: HashMap<IpAddr, Arc<Share>>,
    /// Those that listen now.
    caches: PerFamily<Option<IpAddr>>,
}

pub struct Relay {
    state: Mutex<State>,
    answers: AnswerQueue,
    answered: Counter,
    failed: Counter,
    pub evicted: Counter,
}

impl Relay {
    /// `learn` must not block.
    pub fn new(metrics: &Metrics, learn: impl Fn(PendingDnsAnswer) + Send + Sync + 'static) -> Self {
        let queries: By<1, Counter> =
            metrics.add("nodeweir_dns_forwarder_queries", "Queries of the pods that have domain names in their rules");
        let [answered, failed, evicted] =
            ["answered", "failed", "evicted"].map(|outcome| queries.get_or_create_owned(&[("outcome", outcome)]));
        Self { state: Mutex::default(), answers: AnswerQueue::new(learn), answered, failed, evicted }
    }

    pub fn set_clients(&self, served: &[ServedClient]) {
        let state = &mut *lock(&self.state);
        let share = |served_client: &ServedClient| {
            (served_client.pod, state.shares.get(&served_client.pod).cloned().unwrap_or_default())
        };
        state.shares = served.iter().map(share).collect();
        state.served = served.iter().map(|it| ((it.rights.address, it.rights.protocol), it.clone().into())).collect();
    }

    pub fn set_cache(&self, family: Family, cache: Option<IpAddr>) {
        lock(&self.state).caches[family] = cache;
    }

    pub fn close_old_connections(&self) {
        lock(&self.state).shares.values().for_each(|share| share.upstream.close_old_connections());
    }

    /// Whether the address is a local pod's that may ask the cluster DNS.
    pub fn serves(&self, asker: IpAddr, protocol: Protocol) -> bool {
        lock(&self.state).served.contains_key(&(asker, protocol))
    }

    /// Whether the pod's new queries come to the forwarder.
    pub fn steers(&self, asker: IpAddr, protocol: Protocol) -> bool {
        lock(&self.state).served.get(&(asker, protocol)).is_some_and(|served_client| served_client.rights.is_steered)
    }

    /// `None` if the asker gets no reply.
    pub async fn reply(&self, asker: IpAddr, protocol: Protocol, query: &[u8]) -> Option<Reply> {
        let served_client = lock(&self.state).served.get(&(asker, protocol))?.clone();
        let share = lock(&self.state).shares.get(&served_client.pod)?.clone();
        match timeout(PATIENCE, self.resolve(&served_client, &share, query))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(reply) => {
                self.answered.inc();
                Some(reply)
            }
            Err(error) => {
                debug!(%asker, "cannot answer a DNS query: {error:#}");
                self.failed.inc();
                Some(Reply { message: answer::failure(query)?, _slot: None })
            }
        }
    }

    async fn resolve(&self, served_client: &ServedClient, share: &Share, query: &[u8]) -> Result<Reply> {
        let slot = share.slots.clone().acquire_owned().await?;
        let cache = lock(&self.state).caches[Family::of(served_client.rights.address)];
        let ways = cache.map(Way::Cache).into_iter().chain(served_client.ways.iter().copied()).collect();
        let message = share.upstream.ask(ways, served_client.rights.protocol, query).await?;
        self.answers.submit(&served_client.rights, share.turn.clone(), query, &message).await?;
        Ok(Reply { message, _slot: Some(slot) })
    }
}
