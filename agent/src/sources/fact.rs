//! A value that one feature publishes, and others read without knowing who that is.

use std::sync::{Arc, Mutex};

use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, Reconciler, Scope, Subscribers, Worker};

/// Whether the node is as the value says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// The publisher has not tried yet.
    Pending,
    Ready,
    /// The publisher has failed, and goes on trying.
    Failed,
}

/// It has no value unless a feature that is on publishes one.
#[derive(Clone)]
pub struct Fact<T> {
    state: Arc<Mutex<Option<(T, Readiness)>>>,
    followers: Subscribers<(T, Readiness)>,
}

impl<T> Default for Fact<T> {
    fn default() -> Self {
        Self { state: Arc::default(), followers: Subscribers::default() }
    }
}

impl<T: Clone + PartialEq + Send + 'static> Fact<T> {
    /// Followers hear of it only if it is news.
    pub fn publish(&self, value: T, readiness: Readiness) {
        let mut state = lock(&self.state);
        let new = (value, readiness);
        if state.as_ref() != Some(&new) {
            *state = Some(new.clone());
            self.followers.notify(new);
        }
    }

    pub fn set_readiness(&self, readiness: Readiness) {
        if let Some(value) = self.get() {
            self.publish(value, readiness);
        }
    }

    /// The value, whether it is ready or not. A worker that needs it ready must follow it.
    pub fn get(&self) -> Option<T> {
        lock(&self.state).as_ref().map(|(value, _)| value.clone())
    }

    pub fn is_published(&self) -> bool {
        lock(&self.state).is_some()
    }

    pub(super) fn follow<R: Reconciler>(
        &self,
        scope: &Scope,
        worker: &Worker<R>,
        set: fn(&mut R, T, Readiness) -> Due,
    ) {
        let worker = worker.clone();
        let deliver = move |(value, readiness): (T, Readiness)| {
            worker.tell(move |reconciler| set(reconciler, value, readiness));
            let inputs = if readiness == Readiness::Pending { Inputs::Incomplete } else { Inputs::Current };
            worker.set_input(std::any::type_name::<T>(), inputs);
        };
        // Held to the end, so that no change falls between the first delivery and the subscription.
        let state = lock(&self.state);
        if let Some(current) = state.clone() {
            deliver(current);
        }
        self.followers.add(scope, deliver);
    }
}

#[tokio::test]
async fn a_follower_syncs_only_once_the_publisher_has_tried() {
    use crate::runtime::{Progress, Runtime};

    #[derive(Default)]
    struct Follower {
        latest: Option<(u8, Readiness)>,
        synced_with: Vec<Option<(u8, Readiness)>>,
    }
    impl Reconciler for Follower {
        fn sync(&mut self, _: Inputs) -> anyhow::Result<Progress> {
            self.synced_with.push(self.latest);
            Ok(Progress::DONE)
        }
    }
    let (_lab, runtime) = Runtime::in_lab();
    let fact = Fact::default();
    fact.publish(1, Readiness::Pending);
    let (worker, pending) = runtime.worker("test");
    fact.follow(&runtime.scope, &worker, |this: &mut Follower, value, readiness| {
        this.latest = Some((value, readiness));
        Due::NOW
    });
    pending.start(Follower::default()).unwrap();
    worker.ask(|_| ()).await;
    for readiness in [Readiness::Failed, Readiness::Ready] {
        fact.publish(2, readiness);
        worker.synced().await.unwrap();
    }
    let mut synced_with = worker.ask(|this| this.synced_with.clone()).await;
    synced_with.dedup();
    assert_eq!(synced_with, [Some((2, Readiness::Failed)), Some((2, Readiness::Ready))]);
}
