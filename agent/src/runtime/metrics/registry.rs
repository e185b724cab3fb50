use std::sync::{Arc, Mutex};

use nodeweir_model::Family;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::process::ProcessMetrics;
use super::sample::{Sample, Sampler};
use crate::runtime::threads::lock;

/// A metric with `N` labels.
pub type By<const N: usize, M> = Labelled<[(&'static str, &'static str); N], M>;

pub fn by_family(family: Family) -> [(&'static str, &'static str); 1] {
    [("ip_family", family.name())]
}

/// With kube-proxy's buckets for the time of a sync.
pub fn sync_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Registry>>);

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(ProcessMetrics));
        Self(Arc::new(Mutex::new(registry)))
    }

    /// A counter's name gets the suffix `_total`.
    pub fn add<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        self.register(name, help, M::default())
    }

    pub fn add_histograms(&self, name: &str, help: &str, new: fn() -> Histogram) -> By<1, Histogram> {
        self.register(name, help, By::new_with_constructor(new))
    }

    fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        lock(&self.0).register(name, help, metric.clone());
        metric
    }

    /// `read` may block. Its samples' names get the prefix `nodeweir_`.
    pub fn on_scrape(&self, read: impl Fn() -> Vec<Sample> + Send + Sync + 'static) {
        lock(&self.0).sub_registry_with_prefix("nodeweir").register_collector(Box::new(Sampler(Box::new(read))));
    }

    /// This blocks, since it reads from the kernel.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &lock(&self.0)).map(|()| text).unwrap_or_default()
    }
}
