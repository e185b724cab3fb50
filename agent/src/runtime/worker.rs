//! The one worker loop: take events, sync, retry, and report how it went.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;
use tracing::warn;

use super::backoff::Backoff;
use super::health::{Health, SourceState};
use super::scope::Scope;

/// During a first list, a worker lets objects gather for this long. To wake it for each would cost more than its work.
const LIST_PAUSE: Duration = Duration::from_millis(2);

/// Its worker calls `sync` at the start, when an event asks for it, and at least once in every sync period.
pub trait Reconciler: Send + 'static {
    /// By default nothing is written until the first lists are complete, so that an earlier run's rules stay.
    const WAITS_FOR_LISTS: bool = true;
    /// Set this if a sync after a failure is costly. Events then wait for the retry, instead of bringing it forward.
    const RETRIES_SLOWLY: bool = false;
    /// Set this if a sync sends requests to the API server, which must not get every node's quick retries.
    const CALLS_API_SERVER: bool = false;

    fn sync(&mut self, inputs: Inputs) -> Result<Progress>;

    /// Asked after each sync that did not fail.
    fn pace(&self) -> Pace {
        Pace::Usual
    }
}

/// The worst state among a worker's sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Inputs {
    /// A first list is not complete.
    Incomplete,
    Stale,
    Current,
}

impl From<SourceState> for Inputs {
    /// For a source whose first list is complete.
    fn from(state: SourceState) -> Self {
        if state.is_stale() { Self::Stale } else { Self::Current }
    }
}

pub enum Progress {
    /// The worker is not ready yet, and nothing has failed.
    Waiting,
    /// Each problem is about one object, and has not stopped the others.
    Done(Vec<String>),
}

impl Progress {
    pub const DONE: Self = Self::Done(Vec::new());

    /// Done, with a problem for each step that has failed.
    pub fn of(outcomes: impl IntoIterator<Item = Result<()>>) -> Self {
        Self::Done(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect())
    }
}

pub enum Pace {
    Usual,
    /// Work is left, so sync again even without an event.
    AgainIn(Duration),
    /// As usual, but something is due at this time.
    NoLaterThan(Instant),
    /// Do not sync before this time, even if events arrive.
    RestUntil(Instant),
}

/// How soon an event needs a sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Never,
    Within(Duration),
    /// No other event brings the sync forward, and no rest or backoff puts it off.
    Exactly(Duration),
}

impl Due {
    pub const NOW: Self = Self::Within(Duration::ZERO);
    /// A short delay, which batches a burst of events and avoids a busy loop if another program undoes our writes.
    pub const SOON: Self = Self::Within(Duration::from_millis(50));

    pub fn soon_if(needed: bool) -> Self {
        if needed { Self::SOON } else { Self::Never }
    }
}

type Waiter = oneshot::Sender<Result<(), String>>;

enum Message<R> {
    Event(Box<dyn FnOnce(&mut R) -> Due + Send>),
    Input(&'static str, Inputs),
    Wait(Waiter),
    Stop,
}

/// The handle of a reconciler that has a thread of its own. Messages arrive in the order in which they were sent.
pub struct Worker<R> {
    pub name: &'static str,
    sender: Sender<Message<R>>,
    on_event: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl<R> Clone for Worker<R> {
    fn clone(&self) -> Self {
        Self { name: self.name, sender: self.sender.clone(), on_event: self.on_event.clone() }
    }
}

impl<R: Reconciler> Worker<R> {
    pub(super) fn new(name: &'static str, scope: Scope, health: Health, period: Duration) -> (Self, PendingWorker<R>) {
        let (sender, inbox) = mpsc::channel();
        let worker = Self { name, sender, on_event: None };
        (worker.clone(), PendingWorker { scope, main_loop: MainLoop { worker, inbox, health, period } })
    }

    /// A handle that calls `on_event` on the sender's thread, and so even when the worker is stuck.
    pub fn observed(&self, on_event: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_event: Some(Arc::new(on_event)), ..self.clone() }
    }

    pub fn tell(&self, event: impl FnOnce(&mut R) -> Due + Send + 'static) {
        if let Some(on_event) = &self.on_event {
            on_event();
        }
        let _ = self.sender.send(Message::Event(Box::new(event)));
    }

    pub fn set_input(&self, source: &'static str, state: Inputs) {
        let _ = self.sender.send(Message::Input(source, state));
    }

    pub async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&mut R) -> T + Send + 'static) -> T {
        unless_stopped(self.send_question(question)).await
    }

    /// As [`ask`](Self::ask), from any thread but the async one.
    pub fn ask_blocking<T: Send + 'static>(&self, question: impl FnOnce(&mut R) -> T + Send + 'static) -> Result<T> {
        self.send_question(question).blocking_recv().map_err(|_| anyhow!("the worker {} has stopped", self.name))
    }

    fn send_question<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut R) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(|reconciler| {
            let _ = reply.send(question(reconciler));
            Due::Never
        });
        answer
    }

    /// Ends with the first sync that begins after this call and is not [`Progress::Waiting`].
    pub async fn synced(&self) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.sender.send(Message::Wait(reply));
        unless_stopped(outcome).await.map_err(|problem| anyhow!(problem))
    }
}

/// Waits for ever if the worker has stopped, since the caller's task is then about to end too.
async fn unless_stopped<T>(answer: oneshot::Receiver<T>) -> T {
    match answer.await {
        Ok(answer) => answer,
        Err(_) => std::future::pending().await,
    }
}

/// A worker that lacks its reconciler. Subscribe it to its sources first, so that it knows what to wait for.
#[must_use]
pub struct PendingWorker<R> {
    scope: Scope,
    main_loop: MainLoop<R>,
}

impl<R: Reconciler> PendingWorker<R> {
    /// The worker runs from the launch of its scope until the stop.
    pub fn start(self, reconciler: R) -> Result<()> {
        let Self { scope, main_loop } = self;
        let worker = main_loop.worker.clone();
        let health = main_loop.health.clone();
        scope.thread(worker.name, move || main_loop.run(reconciler))?;
        scope.on_launch(move || health.expect(worker.name));
        scope.on_stop(move || _ = worker.sender.send(Message::Stop));
        Ok(())
    }
}

struct MainLoop<R> {
    /// This handle also keeps the channel open. Otherwise the loop would spin once all other handles are dropped.
    worker: Worker<R>,
    inbox: Receiver<Message<R>>,
    health: Health,
    period: Duration,
}

impl<R: Reconciler> MainLoop<R> {
    fn run(self, mut reconciler: R) {
        let name = self.worker.name;
        let mut backoff = if R::CALLS_API_SERVER { Backoff::of_api_server() } else { Backoff::up_to(self.period) };
        let mut due = Instant::now();
        let mut earliest = Instant::now();
        let mut inputs = HashMap::new();
        let mut waiters = Vec::<Waiter>::new();
        let mut reported = BTreeSet::new();
        loop {
            // Take all that is queued, so that a burst of events causes one sync. What comes while we handle those
            // waits for the next round, so that no stream of events can put the sync off.
            let first = self.inbox.recv_timeout(due.max(earliest).saturating_duration_since(Instant::now()));
            for message in Vec::from_iter(first.into_iter().chain(self.inbox.try_iter())) {
                let asked = match message {
                    Message::Event(event) => event(&mut reconciler),
                    Message::Input(source, state) if inputs.insert(source, state) == Some(state) => Due::Never,
                    Message::Input(..) => Due::NOW,
                    Message::Wait(waiter) => {
                        waiters.retain(|waiter| !waiter.is_closed());
                        waiters.push(waiter);
                        Due::NOW
                    }
                    Message::Stop => return,
                };
                match asked {
                    Due::Never => {}
                    Due::Within(delay) => due = due.min(Instant::now() + delay),
                    Due::Exactly(delay) => {
                        due = Instant::now() + delay;
                        earliest = due;
                    }
                }
            }
            let worst = inputs.values().copied().min().unwrap_or(Inputs::Current);
            let awaits_lists = worst == Inputs::Incomplete && R::WAITS_FOR_LISTS;
            if awaits_lists {
                thread::sleep(LIST_PAUSE);
            }
            if Instant::now() < due.max(earliest) {
                continue;
            }

            let outcome = if awaits_lists { Ok(Progress::Waiting) } else { reconciler.sync(worst) };
            due = Instant::now() + self.period;
            match reconciler.pace() {
                Pace::AgainIn(delay) if outcome.is_ok() => due = Instant::now() + delay,
                Pace::NoLaterThan(time) => due = due.min(time),
                Pace::RestUntil(time) if outcome.is_ok() => earliest = time,
                _ => {}
            }
            let (outcome, problems) = match outcome {
                Ok(Progress::Waiting) => continue,
                Ok(Progress::Done(problems)) => (Ok(()), BTreeSet::from_iter(problems)),
                Err(error) => (Err(format!("{error:#}")), [format!("{error:#}")].into()),
            };
            if problems.is_empty() {
                backoff.reset();
            } else {
                due = due.min(Instant::now() + backoff.next_delay());
                if R::RETRIES_SLOWLY {
                    earliest = due;
                }
            }
            problems.difference(&reported).for_each(|problem| warn!(feature = name, "{problem}; will retry"));
            match &outcome {
                Ok(()) => self.health.record_sync(name, problems.first().cloned()),
                Err(problem) => self.health.record_failure(name, problem.clone()),
            }
            reported = problems;
            waiters.drain(..).for_each(|waiter| _ = waiter.send(outcome.clone()));
        }
    }
}

#[tokio::test]
async fn a_worker_waits_for_its_lists_and_retries_by_itself() {
    /// Its first sync fails.
    struct Recorder(Vec<Inputs>);
    impl Reconciler for Recorder {
        fn sync(&mut self, inputs: Inputs) -> Result<Progress> {
            self.0.push(inputs);
            if self.0.len() == 1 { Err(anyhow!("broken")) } else { Ok(Progress::DONE) }
        }
    }
    let health = Health::default();
    let scope = Scope::launched();
    let (worker, pending) = Worker::new("test", scope.clone(), health.clone(), Duration::from_hours(1));
    ["one", "two"].into_iter().for_each(|source| worker.set_input(source, Inputs::Incomplete));
    pending.start(Recorder(Vec::new())).unwrap();
    worker.set_input("one", Inputs::Stale);
    worker.ask(|_| ()).await;
    assert_eq!(health.starting(), ["test"]);

    worker.set_input("two", Inputs::Current);
    nodeweir_lab::eventually("it is ready", || health.starting().is_empty());
    assert_eq!(worker.ask(|recorder| recorder.0.clone()).await, [Inputs::Stale; 2]);
    assert_eq!(health.features()["test"].last_error.as_deref(), Some("broken"));

    scope.stop();
    let asked = thread::spawn(move || worker.ask_blocking(|_| ())).join().unwrap();
    assert_eq!(asked.unwrap_err().to_string(), "the worker test has stopped");
}
