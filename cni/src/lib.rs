//! The nodeweir CNI plugin, and what the agent shares with it.

pub mod agent;
mod attachment;
mod commands;
mod error;
mod pool;
pub mod protocol;
pub mod store;
mod wiring;

pub use commands::run;
pub use pool::Pool;
pub use wiring::unplug_all;

pub const NAME: &str = "nodeweir-cni";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/nodeweir";
