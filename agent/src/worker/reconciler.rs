//! The loop that most features share: take news, sync, retry, and say how it went.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::oneshot;
use tracing::warn;

use super::Backoff;
use crate::agent::Agent;

/// Syncs at its start, when news calls for it, and once every sync period.
pub trait Reconciler: Send + 'static {
    const NAME: &str;

    fn sync(&mut self) -> Result<Progress>;
}

pub enum Progress {
    /// For news, without which nothing may be written.
    Waiting,
    /// More is to be done in a moment.
    Unfinished,
    /// Each problem is about one object, and has not stopped the others.
    Done(Vec<String>),
}

impl Progress {
    pub const DONE: Self = Self::Done(Vec::new());
}

/// How soon news calls for a sync.
#[derive(Clone, Copy)]
pub struct Due(Option<Duration>);

impl Due {
    pub const NEVER: Self = Self(None);
    pub const NOW: Self = Self::after(Duration::ZERO);
    /// Lets a burst end, and keeps two programs that fight over something from spinning.
    pub const SOON: Self = Self::after(Duration::from_millis(50));

    pub const fn after(delay: Duration) -> Self {
        Self(Some(delay))
    }

    pub fn when(needed: bool) -> Self {
        if needed { Self::SOON } else { Self::NEVER }
    }
}

type Waiter = oneshot::Sender<Result<(), String>>;

enum Message<R> {
    News(Box<dyn FnOnce(&mut R) -> Due + Send>),
    Wait(Waiter),
}

/// A reconciler on its own thread.
pub struct Worker<R>(Sender<Message<R>>);

impl<R> Clone for Worker<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Reconciler> Worker<R> {
    pub fn start(agent: &Arc<Agent>, reconciler: R) -> Result<Self> {
        let ((sender, inbox), agent) = (mpsc::channel(), agent.clone());
        agent.health.expect(R::NAME);
        let worker = Self(sender);
        // Keeps the channel open, or the loop would spin once the last user is gone.
        let kept = worker.clone();
        super::spawn(R::NAME, move || run(&agent, reconciler, &inbox, &kept)).map(|()| worker)
    }

    pub fn tell(&self, news: impl FnOnce(&mut R) -> Due + Send + 'static) {
        let _ = self.0.send(Message::News(Box::new(news)));
    }

    pub async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&mut R) -> T + Send + 'static) -> T {
        let (reply, answer) = oneshot::channel();
        self.tell(|reconciler| {
            let _ = reply.send(question(reconciler));
            Due::NEVER
        });
        super::answer(answer).await
    }

    /// Ends with the first sync that begins after the call and is not [`Progress::Waiting`].
    pub async fn synced(&self) -> Result<(), String> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send(Message::Wait(reply));
        super::answer(outcome).await
    }
}

fn run<R: Reconciler>(agent: &Agent, mut reconciler: R, inbox: &Receiver<Message<R>>, _open: &Worker<R>) {
    let period = agent.options.sync_period;
    let (mut backoff, mut due) = (Backoff::up_to(period), Instant::now());
    let (mut waiters, mut reported) = (Vec::<Waiter>::new(), BTreeSet::new());
    loop {
        for message in super::receive(inbox, due) {
            let Due(delay) = match message {
                Message::News(news) => news(&mut reconciler),
                Message::Wait(waiter) => {
                    waiters.push(waiter);
                    Due::NOW
                }
            };
            due = delay.map_or(due, |delay| due.min(Instant::now() + delay));
        }
        if Instant::now() < due {
            continue;
        }
        let (outcome, problems) = match reconciler.sync() {
            Ok(Progress::Waiting) => {
                waiters.retain(|waiter| !waiter.is_closed());
                due = Instant::now() + period;
                continue;
            }
            Ok(Progress::Unfinished) => {
                due = Instant::now() + Duration::from_millis(250);
                continue;
            }
            Ok(Progress::Done(problems)) => (Ok(()), BTreeSet::from_iter(problems)),
            Err(error) => (Err(format!("{error:#}")), [format!("{error:#}")].into()),
        };
        problems.difference(&reported).for_each(|problem| warn!(feature = R::NAME, "{problem}; will retry"));
        agent.health.record(R::NAME, outcome.is_ok(), problems.first().cloned());
        if problems.is_empty() {
            backoff.reset();
        }
        due = Instant::now() + if problems.is_empty() { period } else { backoff.fail() };
        reported = problems;
        waiters.drain(..).for_each(|waiter| _ = waiter.send(outcome.clone()));
    }
}
