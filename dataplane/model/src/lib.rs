//! What a node should do with packets, as plain types and pure functions.

#[cfg(feature = "arbitrary")]
pub mod arbitrary;
pub mod flows;
mod net;
pub mod peers;
pub mod policy;
pub mod services;
pub mod watchdog;

pub use net::{Family, Frontend, PerFamily, Protocol};

/// The start of the name of each pod's link on the node.
pub const POD_LINK_PREFIX: &str = "nwp";
