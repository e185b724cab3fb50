//! Prometheus metrics. Each feature registers its own.

mod process;
mod registry;
mod sample;

pub use registry::{By, Metrics, by_family, sync_histogram};
pub use sample::Sample;
