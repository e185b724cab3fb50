//! Metrics that are read at each scrape, such as the kernel's counters.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::worker::lock;

pub struct Sample {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
    labels: Vec<(&'static str, String)>,
    value: u64,
}

impl Sample {
    pub fn counter(name: &'static str, help: &'static str, value: u64) -> Self {
        Self { name, help, is_counter: true, labels: Vec::new(), value }
    }

    pub fn gauge(name: &'static str, help: &'static str, value: u64) -> Self {
        Self { is_counter: false, ..Self::counter(name, help, value) }
    }

    /// The value must be ours or an API object's name, neither of which needs escaping.
    pub fn by(mut self, label: &'static str, value: &str) -> Self {
        self.labels.push((label, value.into()));
        self
    }
}

type Source = Box<dyn Fn() -> Vec<Sample> + Send>;

#[derive(Clone, Default)]
pub struct Sources(Arc<Mutex<Vec<Source>>>);

impl Sources {
    pub fn add(&self, source: impl Fn() -> Vec<Sample> + Send + 'static) {
        lock(&self.0).push(Box::new(source));
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sources")
    }
}

impl Collector for Sources {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for sample in lock(&self.0).iter().flat_map(|source| source()) {
            families.entry((sample.name, sample.help, sample.is_counter)).or_default().push(sample);
        }
        for ((name, help, is_counter), samples) in families {
            let kind = if is_counter { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for Sample { labels, value, .. } in samples {
                let mut series = family.encode_family(&labels)?;
                match is_counter {
                    true => series.encode_counter::<prometheus_client::encoding::NoLabelSet, _, u64>(&value, None)?,
                    false => series.encode_gauge(&(value as i64))?,
                }
            }
        }
        Ok(())
    }
}
