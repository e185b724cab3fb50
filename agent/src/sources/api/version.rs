//! Keeps a list from showing what another watch of its kind has shown to be past.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The newest resource version that any of its users has seen. A server whose cache lags waits for it.
#[derive(Clone, Default)]
pub struct NewestVersion(Arc<AtomicU64>);

impl NewestVersion {
    /// At first it is "0", with which any cache may answer.
    pub fn get(&self) -> String {
        self.0.load(Relaxed).to_string()
    }

    pub fn note(&self, version: &str) {
        self.0.fetch_max(version.parse().unwrap_or_default(), Relaxed);
    }

    /// Call when the server's versions have gone back, as after a restore of etcd.
    pub fn forget(&self) {
        self.0.store(0, Relaxed);
    }
}
