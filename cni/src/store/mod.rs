//! The lease database. One process has it at a time.

mod file;
mod queries;

pub use file::{Error, Store};
pub use queries::{HostPort, Lease, Pod, Record};
