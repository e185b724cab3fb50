//! Collects the watches that subscribers ask for, so that those of one query share one.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::api::{Api, Object, Query, Update, Watch};
use crate::runtime::Scope;
use crate::runtime::health::Health;
use crate::runtime::threads::lock;

/// Those that have not started, by their query's name.
#[derive(Clone, Default)]
pub struct Watches(Arc<Mutex<HashMap<&'static str, Box<dyn Unstarted>>>>);

/// A [`Watch`] of any kind.
trait Unstarted: Any + Send {
    fn start(self: Box<Self>, api: &Api, health: &Health);
}

impl<K: Object, T: Clone + Send + 'static> Unstarted for Watch<K, T> {
    fn start(self: Box<Self>, api: &Api, health: &Health) {
        // A feature whose start has failed leaves no subscriber.
        if !self.subscribers.is_empty() {
            tokio::spawn(self.run(api.clone(), health.clone()));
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
        let watch: &mut dyn Any = &mut **all.entry(query.name).or_insert_with(|| Box::new(Watch::new(query)));
        watch.downcast_mut::<Watch<K, T>>().expect("two queries have one name").subscribers.add(scope, subscriber);
    }

    pub fn start(&self, api: &Api, health: &Health) {
        for (_, watch) in lock(&self.0).drain() {
            watch.start(api, health);
        }
    }
}
