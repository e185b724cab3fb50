//! All that one start of a feature builds: its workers, tasks, subscriptions and metrics.
//!
//! Nothing in a scope runs before its launch. So a start that fails halfway leaves nothing behind, and can be repeated.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::threads::{self, lock};

#[derive(Clone, Default)]
pub struct Scope {
    /// The threads wait for this.
    fate: Arc<OnceLock<Fate>>,
    content: Arc<Mutex<Content>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Launched,
    Abandoned,
}

type Action = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Content {
    on_launch: Vec<Action>,
    on_stop: Vec<Action>,
    kept: Vec<Box<dyn Any + Send>>,
}

impl Scope {
    /// For the agent's own parts, which start at once.
    pub fn launched() -> Self {
        let this = Self::default();
        this.launch();
        this
    }

    /// Runs `action` at the launch, or now if that has been.
    pub fn on_launch(&self, action: impl FnOnce() + Send + 'static) {
        match self.fate.get() {
            None => lock(&self.content).on_launch.push(Box::new(action)),
            Some(Fate::Launched) => action(),
            Some(Fate::Abandoned) => {}
        }
    }

    pub fn on_stop(&self, action: impl FnOnce() + Send + 'static) {
        lock(&self.content).on_stop.push(Box::new(action));
    }

    /// Keeps `value` alive until the scope stops.
    pub fn keep(&self, value: impl Any + Send) {
        lock(&self.content).kept.push(Box::new(value));
    }

    /// Makes the thread now, so that the launch cannot fail, but holds `work` back until then.
    ///
    /// A stop does not interrupt `work`. For a loop that must end, use a worker.
    pub fn thread(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let fate = self.fate.clone();
        threads::spawn(name, move || {
            if *fate.wait() == Fate::Launched {
                work();
            }
        })
    }

    /// Runs `work` on the async thread, from the launch until the stop.
    pub fn task(&self, work: impl Future<Output = ()> + Send + 'static) {
        let tasks = Handle::current();
        let this = self.clone();
        self.on_launch(move || {
            let task: AbortHandle = tasks.spawn(work).abort_handle();
            this.on_stop(move || task.abort());
        });
    }

    pub fn launch(&self) {
        let actions = std::mem::take(&mut lock(&self.content).on_launch);
        for action in actions {
            action();
        }
        let _ = self.fate.set(Fate::Launched);
    }

    /// Ends the tasks and the subscriptions now, and each worker after the sync that it is in.
    pub fn stop(&self) {
        let _ = self.fate.set(Fate::Abandoned);
        let content = std::mem::take(&mut *lock(&self.content));
        for action in content.on_stop {
            action();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    /// Returns the messages of a thread and of a task that never ends by itself, once both are gone.
    async fn messages(fate: Fate) -> Vec<&'static str> {
        let scope = Scope::default();
        let (from_thread, mut inbox) = unbounded_channel();
        let from_task = from_thread.clone();
        scope.thread("test", move || from_thread.send("thread").unwrap()).unwrap();
        scope.task(async move {
            from_task.send("task").unwrap();
            std::future::pending().await
        });
        let mut messages = Vec::new();
        if fate == Fate::Launched {
            scope.launch();
            messages.push(inbox.recv().await.unwrap());
            messages.push(inbox.recv().await.unwrap());
        }
        scope.stop();
        while let Some(message) = inbox.recv().await {
            messages.push(message);
        }
        messages.sort();
        messages
    }

    #[tokio::test]
    async fn work_runs_only_between_the_launch_and_the_stop() {
        assert_eq!(messages(Fate::Abandoned).await, [""; 0]);
        assert_eq!(messages(Fate::Launched).await, ["task", "thread"]);
    }
}
