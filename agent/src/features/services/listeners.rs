//! Runs one task for each key until the key is removed. Each task can watch its key's value.

use std::collections::HashMap;
use std::hash::Hash;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;

pub struct Listeners<K, V> {
    runtime: Handle,
    running: HashMap<K, (watch::Sender<V>, AbortHandle)>,
}

impl<K: Copy + Eq + Hash, V> Listeners<K, V> {
    /// Call on the async thread. The other methods work from any.
    pub fn new() -> Self {
        Self { runtime: Handle::current(), running: HashMap::new() }
    }

    pub fn keys(&self) -> Vec<K> {
        self.running.keys().copied().collect()
    }

    pub fn set<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        key: K,
        value: V,
        start: impl FnOnce(watch::Receiver<V>) -> F,
    ) {
        if let Some((current, _)) = self.running.get(&key) {
            current.send_replace(value);
        } else {
            let (current, receiver) = watch::channel(value);
            self.running.insert(key, (current, self.runtime.spawn(start(receiver)).abort_handle()));
        }
    }

    pub fn stop(&mut self, key: K) {
        if let Some((_, task)) = self.running.remove(&key) {
            task.abort();
        }
    }
}
