//! nftables, conntrack and eBPF. Every call blocks.

pub mod bpf;
pub mod conntrack;
pub mod dns;
mod error;
pub mod host_ports;
mod message;
mod nft;
pub mod pod_network;
pub mod policy;
pub mod rivals;
pub mod services;
mod socket;
mod xtables;

pub use error::Error;
pub use nft::{Monitor, Nftables};

/// Every table that we write, in each family.
pub const TABLES: [&str; 5] = [services::TABLE, pod_network::TABLE, host_ports::TABLE, dns::TABLE, policy::TABLE];

/// The copies that exist while a table is loaded, and stay if the agent dies then.
pub const STANDBY_TABLES: [&str; 2] = [pod_network::STANDBY, policy::STANDBY];
