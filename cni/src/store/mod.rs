//! The lease database. Only one process has it open at a time.

mod file;
mod queries;

pub use file::{Error, Store};
pub use queries::{HostPort, Lease, Pod, Record};
