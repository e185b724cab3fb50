//! Metrics that are read at each scrape, such as the kernel's counters.

use std::collections::BTreeMap;
use std::fmt;

use nodeweir_model::Family;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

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

    pub fn by(mut self, label: &'static str, value: &str) -> Self {
        // The encoder escapes nothing.
        self.labels.push((label, value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")));
        self
    }

    /// Samples for each family and each value of one more label. Those that cannot be `read` are left out.
    pub fn per_family<T: Copy>(values: &[T], read: impl Fn(Family, T) -> Option<Self>) -> Vec<Self> {
        let pairs = Family::ALL.into_iter().flat_map(|family| values.iter().map(move |&value| (family, value)));
        pairs.filter_map(|(family, value)| read(family, value)).collect()
    }
}

pub struct Sampler(pub Box<dyn Fn() -> Vec<Sample> + Send + Sync>);

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sampler")
    }
}

impl Collector for Sampler {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for sample in self.0() {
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
