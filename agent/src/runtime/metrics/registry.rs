use std::sync::{Arc, Mutex, Weak};

use nodeweir_model::Family;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::process::ProcessMetrics;
use super::sample::{Sample, Sampler};
use crate::runtime::scope::Scope;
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
pub struct Metrics {
    /// Where new metrics go.
    registry: Arc<Mutex<Registry>>,
    /// That of the agent, and that of each feature.
    exported: Arc<Mutex<Vec<Weak<Mutex<Registry>>>>>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(ProcessMetrics));
        let registry = Arc::new(Mutex::new(registry));
        let exported = Arc::new(Mutex::new(vec![Arc::downgrade(&registry)]));
        Self { registry, exported }
    }

    /// The metrics that are added to the result are exported from the scope's launch until its stop.
    pub(in crate::runtime) fn within(&self, scope: &Scope) -> Self {
        let this = Self { registry: Arc::default(), exported: self.exported.clone() };
        let Self { registry, exported } = this.clone();
        scope.keep(registry.clone());
        scope.on_launch(move || lock(&exported).push(Arc::downgrade(&registry)));
        this
    }

    /// A counter's name gets the suffix `_total`.
    pub fn add<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        self.register(name, help, M::default())
    }

    pub fn add_histograms(&self, name: &str, help: &str, new: fn() -> Histogram) -> By<1, Histogram> {
        self.register(name, help, By::new_with_constructor(new))
    }

    fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        lock(&self.registry).register(name, help, metric.clone());
        metric
    }

    /// `read` may block. Its samples' names get the prefix `nodeweir_`.
    pub fn on_scrape(&self, read: impl Fn() -> Vec<Sample> + Send + Sync + 'static) {
        lock(&self.registry).sub_registry_with_prefix("nodeweir").register_collector(Box::new(Sampler(Box::new(read))));
    }

    /// This blocks, since it reads from the kernel.
    pub fn encode(&self) -> String {
        let registries: Vec<_> = lock(&self.exported).iter().filter_map(Weak::upgrade).collect();
        let mut text = String::new();
        let outcome = registries.iter().try_for_each(|registry| prometheus_text::encode(&mut text, &lock(registry)));
        outcome.map(|()| text).unwrap_or_default()
    }
}
