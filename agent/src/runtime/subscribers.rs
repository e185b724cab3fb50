//! A list of callbacks, each of which lasts as long as the scope that added it.

use std::sync::{Arc, Mutex, Weak};

use super::scope::Scope;
use super::threads::lock;

type Callback<T> = dyn Fn(T) + Send + Sync;

pub struct Subscribers<T>(Arc<Mutex<Vec<Weak<Callback<T>>>>>);

impl<T> Clone for Subscribers<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Subscribers<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + 'static> Subscribers<T> {
    /// `callback` runs on the thread that notifies, and must not use this list.
    pub fn add(&self, scope: &Scope, callback: impl Fn(T) + Send + Sync + 'static) {
        let callback: Arc<Callback<T>> = Arc::new(callback);
        let mut all = lock(&self.0);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&callback));
        scope.keep(callback);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).iter().all(|callback| callback.strong_count() == 0)
    }

    /// The last subscriber gets the original, so a single one causes no copy.
    pub fn notify(&self, event: T) {
        let all = lock(&self.0);
        for (callback, event) in all.iter().zip(std::iter::repeat_n(event, all.len())) {
            if let Some(callback) = callback.upgrade() {
                callback(event);
            }
        }
    }
}
