//! Asks the cluster's DNS for one pod.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nodeweir_model::Protocol;
use tokio::time::timeout;

use super::answer;
use super::server_connection::{ServerConnection, Way};
use crate::runtime::threads::lock;

/// How long a way has before the next one is tried too.
const HEAD_START: Duration = Duration::from_millis(400);
/// How long the node's address goes first, once it has got an answer where the pod's had none.
const DETOUR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Upstream {
    idle: Mutex<Vec<ServerConnection>>,
    detour_since: Mutex<Option<Instant>>,
}

impl Upstream {
    /// Returns the first reply by any of the `ways`. A cache's failure counts only if no other way is left.
    pub async fn ask(&self, mut ways: Vec<Way>, protocol: Protocol, query: &[u8]) -> io::Result<Vec<u8>> {
        let (asked_id, rest) = query.split_first_chunk::<2>().ok_or(io::ErrorKind::InvalidInput)?;
        // The pod knows its own id, which would help it to forge the reply.
        let query = [&rand::random::<[u8; 2]>(), rest].concat();
        let has_detour = lock(&self.detour_since).is_some_and(|since| since.elapsed() < DETOUR);
        if has_detour {
            ways.sort_by_key(|way| matches!(way, Way::AsPod(..)));
        }
        let (way, mut reply) = self.race(&ways, protocol, &query).await?;
        if matches!(way, Way::AsNode(_)) && !has_detour {
            *lock(&self.detour_since) = Some(Instant::now());
        }
        reply.splice(..2, *asked_id);
        Ok(reply)
    }

    pub fn close_old_connections(&self) {
        lock(&self.idle).retain(ServerConnection::is_fresh);
    }

    async fn race(&self, ways: &[Way], protocol: Protocol, query: &[u8]) -> io::Result<(Way, Vec<u8>)> {
        let mut waiting = ways.iter();
        let mut pending = FuturesUnordered::new();
        let mut last_resort = Err(io::ErrorKind::NotFound.into());
        loop {
            if let Some(&way) = waiting.next() {
                pending.push(self.exchange(way, protocol, query));
            }
            match timeout(HEAD_START, pending.next()).await {
                // The cache's own queries come from the node, which the cluster DNS may not admit.
                Ok(Some(Ok((way @ Way::Cache(_), reply)))) if answer::is_failure(&reply) => {
                    last_resort = Ok((way, reply));
                }
                Ok(Some(Ok(answered))) => return Ok(answered),
                Ok(Some(Err(error))) => last_resort = last_resort.or(Err(error)),
                Ok(None) => return last_resort,
                Err(_) => {}
            }
        }
    }

    async fn exchange(&self, way: Way, protocol: Protocol, query: &[u8]) -> io::Result<(Way, Vec<u8>)> {
        // The server may have closed an idle connection, so its failure says nothing.
        if let Some(idle) = self.take_idle(way, protocol)
            && let Ok(reply) = self.exchange_on(idle, query).await
        {
            return Ok((way, reply));
        }
        let connection = ServerConnection::open(way, protocol).await?;
        Ok((way, self.exchange_on(connection, query).await?))
    }

    async fn exchange_on(&self, mut connection: ServerConnection, query: &[u8]) -> io::Result<Vec<u8>> {
        let reply = connection.exchange(query).await?;
        lock(&self.idle).push(connection);
        Ok(reply)
    }

    fn take_idle(&self, way: Way, protocol: Protocol) -> Option<ServerConnection> {
        let mut idle = lock(&self.idle);
        let index = idle.iter().rposition(|it| it.way == way && it.protocol == protocol && it.is_fresh())?;
        Some(idle.swap_remove(index))
    }
}
