//! The agent's side of encryption: the node's key, and what the commands say of the peers.

pub mod check;
pub mod cluster_ranges;
pub mod explain;
pub mod key;
mod protection;
mod recorded_ranges;
pub mod report;
