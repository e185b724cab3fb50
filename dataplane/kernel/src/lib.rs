//! nftables, conntrack and eBPF. Every call blocks.

pub mod bpf;
pub mod conntrack;
pub mod dns;
mod error;
pub mod host_ports;
pub mod masquerade;
mod message;
mod nft;
pub mod policy;
pub mod rivals;
pub mod services;
mod socket;
mod xtables;

pub use error::Error;
pub use nft::{Interference, Monitor, Nftables};

/// Every table that we write, in each family.
pub const TABLES: [&str; 5] = [services::TABLE, masquerade::TABLE, host_ports::TABLE, dns::TABLE, policy::TABLE];
