//! How much the cache holds and carries, for `status` and the metrics.

use anyhow::Result;
use nodeweir_kernel::bpf::{Counts, FlowCache, MAX_FLOWS};
use serde::Serialize;

use super::assurance::SharedAssurance;
use crate::declaration::Row;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheStatus {
    entries: u64,
    capacity: u64,
    hits: u64,
    misses: u64,
    connections: u64,
    /// Of TCP flows.
    entry_lifetime_seconds: u64,
}

impl CacheStatus {
    pub fn read(cache: &FlowCache, assurance: &SharedAssurance) -> Result<Self> {
        Self::with_entries(cache, assurance, cache.flows()?.len() as u64)
    }

    /// For scrapes, which come too often to walk the map.
    pub fn estimate(cache: &FlowCache, assurance: &SharedAssurance) -> Result<Self> {
        Self::with_entries(cache, assurance, cache.estimate_flows()?)
    }

    fn with_entries(cache: &FlowCache, assurance: &SharedAssurance, entries: u64) -> Result<Self> {
        let Counts { hits, misses } = cache.counts()?;
        Ok(Self {
            entries,
            capacity: MAX_FLOWS.into(),
            hits,
            misses,
            connections: cache.connections() as u64,
            entry_lifetime_seconds: lock(assurance).tcp_seconds(),
        })
    }

    pub fn samples(&self) -> [Sample; 6] {
        [
            Sample::gauge("fast_path_entries", "Flows in the cache, one for each direction", self.entries),
            Sample::gauge("fast_path_capacity", "Flows that the cache can hold", self.capacity),
            Sample::counter("fast_path_hits", "Packets that the cache has forwarded", self.hits),
            Sample::counter("fast_path_misses", "Packets of established flows that took the stack", self.misses),
            Sample::gauge("fast_path_connections", "TCP connections admitted to the cache", self.connections),
            Sample::gauge(
                "fast_path_entry_lifetime_seconds",
                "How long the cache keeps a TCP flow",
                self.entry_lifetime_seconds,
            ),
        ]
    }
}

impl Row for CacheStatus {
    const HEADINGS: &[&str] = &["FAST PATH ENTRIES", "CAPACITY", "HITS", "MISSES", "CONNECTIONS", "LIFETIME"];

    fn cells(&self) -> Vec<String> {
        let counts = [self.entries, self.capacity, self.hits, self.misses, self.connections];
        counts.iter().map(u64::to_string).chain([format!("{}s", self.entry_lifetime_seconds)]).collect()
    }
}
