//! The traits by which a feature takes part in the agent and its commands. Nothing here knows any feature.

pub mod checks;
mod cleanup;
pub mod examination;
pub mod explanation;
mod feature;
pub mod firewall;
mod flow;
mod running;
mod section;

pub use cleanup::{Cleanup, CleanupReport, Occasion};
pub use examination::Examination;
pub use feature::{Declaration, Feature, WhenOff, agree_on_facts};
pub use flow::{Departure, Flow, FlowsInPods};
pub use running::{Running, RunningFeatures};
pub use section::{Row, Section, TextTable};
