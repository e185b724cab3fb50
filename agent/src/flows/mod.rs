//! Records what the node drops and refuses, and, while someone follows them, the connections that it allows.
//! It asks the features about each flow, and knows none of them by name.

mod journal;
mod record;
mod recorder;
mod tally;

pub use journal::{Follower, Journal};
pub use record::{Filter, Line};
pub use recorder::start;
