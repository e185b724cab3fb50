//! Watches that a feature opens and ends while it runs. They are no sources of `status`, so it reports on them itself.

use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::api::{Api, Object, Query, Update, Watch};
use crate::runtime::health::SourceState;

pub struct Watcher {
    api: Api,
    tasks: Handle,
}

/// The watch ends when this is dropped.
pub struct OpenWatch(AbortHandle);

impl Watcher {
    pub(super) fn new(api: Api) -> Self {
        Self { api, tasks: Handle::current() }
    }

    /// Both closures run on the async thread. `reporter` gets the state, and the cause unless that is current.
    pub fn open<K: Object, T: Clone + Send + 'static>(
        &self,
        query: Query<K, T>,
        subscriber: impl Fn(Update<T>) + Send + Sync + 'static,
        reporter: impl Fn(SourceState, Option<String>) + Send + Sync + 'static,
    ) -> OpenWatch {
        let watch = Watch::new(query, self.api.clone(), subscriber, Box::new(reporter));
        OpenWatch(self.tasks.spawn(watch.run()).abort_handle())
    }
}

impl Drop for OpenWatch {
    fn drop(&mut self) {
        self.0.abort();
    }
}
