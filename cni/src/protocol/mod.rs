//! What the runtime sends and expects, as the CNI specification defines it.

mod config;
mod environment;
mod output;
mod result;
mod version;

pub use config::{Config, Limits, read_input};
pub use environment::{Command, ContainerNetwork, Environment};
pub use output::{Failure, json_line};
pub use result::{CniResult, Interface, Ip, RouteEntry};
pub use version::Version;
