//! Hands the addresses of replies to the learner, so that no pod's replies take much of its time or of our memory.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_model::policy::{DnsClient, Resolution};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, oneshot};

use super::answer::Answer;

/// A longer reply can take a megabyte and milliseconds to parse.
const LONGEST_SHORT_REPLY: usize = 1232;
/// How many longer replies of all pods are being parsed or learnt at once.
const LONG_ANSWERS: usize = 2;

/// A pod has one answer under way at a time, so it cannot delay another's by more than one commit.
pub type Turn = Arc<Mutex<()>>;

/// An answer that waits for its commit.
pub struct PendingDnsAnswer {
    pub asker: IpAddr,
    pub answer: Vec<Resolution>,
    pub learnt: oneshot::Sender<Result<()>>,
    _turn: OwnedMutexGuard<()>,
    _room: Option<OwnedSemaphorePermit>,
}

pub struct AnswerQueue {
    learn: Box<dyn Fn(PendingDnsAnswer) + Send + Sync>,
    long_answers: Arc<Semaphore>,
}

impl AnswerQueue {
    pub fn new(learn: impl Fn(PendingDnsAnswer) + Send + Sync + 'static) -> Self {
        Self { learn: Box::new(learn), long_answers: Arc::new(Semaphore::new(LONG_ANSWERS)) }
    }

    /// Ends when the client may connect to the reply's addresses.
    pub async fn submit(&self, client: &DnsClient, turn: Turn, query: &[u8], reply: &[u8]) -> Result<()> {
        if reply.len() <= LONGEST_SHORT_REPLY {
            let Some(answer) = Answer::parse(query, reply, |name| client.wants(name)) else { return Ok(()) };
            return self.commit(client.address, answer, turn.lock_owned().await, None).await;
        }
        let turn = turn.lock_owned().await;
        let room = self.long_answers.clone().acquire_owned().await?;
        let rights = client.clone();
        let query = query.to_vec();
        let reply = reply.to_vec();
        // The work goes on if its query is given up, so it takes the turn and the room along.
        let parse = move || (Answer::parse(&query, &reply, |name| rights.wants(name)), turn, room);
        let (Some(answer), turn, room) = tokio::task::spawn_blocking(parse).await? else { return Ok(()) };
        self.commit(client.address, answer, turn, Some(room)).await
    }

    async fn commit(
        &self,
        asker: IpAddr,
        answer: Answer,
        turn: OwnedMutexGuard<()>,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<()> {
        let (learnt, outcome) = oneshot::channel();
        (self.learn)(PendingDnsAnswer { asker, answer: answer.resolutions(), learnt, _turn: turn, _room: room });
        outcome.await?
    }
}
