//! What a feature declares about itself, and the reports to which it contributes.

pub mod checks;
mod cleanup;
pub mod examination;
pub mod explanation;
mod feature;
mod firewall;
mod flow;
mod seat;
mod section;
mod witnesses;

pub use cleanup::{Cleanup, CleanupReport};
pub use examination::Examination;
pub use feature::{Declaration, Feature, Running, WhenOff};
pub use flow::Flow;
pub use seat::Seat;
pub use section::{Row, Section, TextTable};
pub use witnesses::Witnesses;
