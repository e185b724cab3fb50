//! What the agent says about itself: logs, health and metrics.

mod health;
pub mod http;
mod logging;
mod metrics;
mod process;
mod routes;
mod sample;

pub use health::{FeatureState, Health};
pub use logging::start_logging;
pub use metrics::{Metrics, SyncKind};
pub use routes::serve;
pub use sample::Sample;
