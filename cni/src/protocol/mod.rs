//! What the runtime sends and expects, as the CNI specification defines it.

mod config;
mod environment;
mod output;
mod result;
mod version;

pub use config::{Config, read_input};
pub use environment::{Command, Environment};
pub use output::{Failure, line};
pub use result::{CniResult, Interface, Ip, RouteEntry};
pub use version::Version;
