//! Collects the watches that subscribers ask for, so that those of one query share one.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::api::{Api, Object, Query, Update, Watch};
use crate::runtime::health::Health;
use crate::runtime::threads::lock;
use crate::runtime::{Scope, Subscribers};

/// Those that have not started, by their query's name.
#[derive(Clone, Default)]
pub struct Watches(Arc<Mutex<HashMap<&'static str, Box<dyn Unstarted>>>>);

struct Subscription<K, T> {
    query: Query<K, T>,
    subscribers: Subscribers<Update<T>>,
}

/// A [`Subscription`] of any kind.
trait Unstarted: Any + Send {
    fn start(self: Box<Self>, api: &Api, health: &Health);
}

impl<K: Object, T: Clone + Send + 'static> Unstarted for Subscription<K, T> {
    fn start(self: Box<Self>, api: &Api, health: &Health) {
        let Self { query, subscribers } = *self;
        // A feature whose start has failed leaves no subscriber.
        if !subscribers.is_empty() {
            let source = query.name;
            let health = health.clone();
            let reporter = Box::new(move |state, cause| health.set_source(source, state, cause));
            tokio::spawn(Watch::new(query, api.clone(), move |update| subscribers.notify(update), reporter).run());
        }
    }
}

impl Watches {
    /// A subscriber that comes after [`start`](Self::start) gets a new watch, since it needs a whole list.
    pub fn subscribe<K: Object, T: Clone + Send + 'static>(
        &self,
        scope: &Scope,
        query: Query<K, T>,
        subscriber: impl Fn(Update<T>) + Send + Sync + 'static,
    ) {
        let mut all = lock(&self.0);
        let entry = all.entry(query.name);
        let new = || Box::new(Subscription { query, subscribers: Subscribers::default() }) as Box<dyn Unstarted>;
        let subscription: &mut dyn Any = &mut **entry.or_insert_with(new);
        let subscription = subscription.downcast_mut::<Subscription<K, T>>().expect("two queries have one name");
        subscription.subscribers.add(scope, subscriber);
    }

    pub fn start(&self, api: &Api, health: &Health) {
        for (_, watch) in lock(&self.0).drain() {
            watch.start(api, health);
        }
    }
}
