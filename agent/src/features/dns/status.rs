//! Where queries go, for `status` and the metrics.

use std::net::IpAddr;

use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_model::Family;
use serde::Serialize;

use crate::declaration::Row;
use crate::runtime::metrics::Sample;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheStatus {
    cache: IpAddr,
    uses_cache: bool,
    queries_to_cache: u64,
    queries_to_cluster: u64,
}

impl CacheStatus {
    pub fn read(cache: IpAddr, program: &DnsProgram) -> Self {
        let [queries_to_cache, queries_to_cluster] = program.queries(Family::of(cache));
        Self { cache, uses_cache: program.cache_answers(Family::of(cache)), queries_to_cache, queries_to_cluster }
    }

    pub fn samples(&self) -> [Sample; 3] {
        let family = Family::of(self.cache).name();
        let queries = |path, count| {
            Sample::counter("dns_queries", "UDP queries and TCP connections", count)
                .by("ip_family", family)
                .by("path", path)
        };
        let state = Sample::gauge("dns_cache_in_use", "Whether queries go to the cache", self.uses_cache.into());
        [
            queries("cache", self.queries_to_cache),
            queries("cluster", self.queries_to_cluster),
            state.by("ip_family", family),
        ]
    }
}

impl Row for CacheStatus {
    const HEADINGS: &[&str] = &["DNS CACHE", "QUERIES GO TO", "TO CACHE", "TO CLUSTER"];

    fn cells(&self) -> Vec<String> {
        let now = if self.uses_cache { "the cache" } else { "the cluster DNS" };
        vec![self.cache.to_string(), now.into(), self.queries_to_cache.to_string(), self.queries_to_cluster.to_string()]
    }
}
