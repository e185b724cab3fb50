//! What the tables tell of the packets that they stop. They count every one, and log a fair share of them.

mod counts;
mod log;
mod rules;

pub use counts::{Counted, Subject};
pub use log::DropLog;
pub use rules::Drops;
