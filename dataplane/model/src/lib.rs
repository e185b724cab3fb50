//! What a node should do with packets, as plain types and pure functions.

#[cfg(feature = "arbitrary")]
pub mod arbitrary;
pub mod bfd;
pub mod bgp;
mod concern;
mod counted;
mod digest;
pub mod directory;
#[cfg(feature = "dra")]
pub mod dra;
pub mod drops;
pub mod egress;
mod excerpt;
pub mod firewall;
pub mod floating;
pub mod flows;
mod history;
pub mod links;
pub mod load_balancer;
mod mac;
mod mix;
mod net;
pub mod nic;
pub mod pod_network;
pub mod policy;
mod pool;
mod reach;
pub mod services;
pub mod watchdog;

pub use concern::Concern;
pub use digest::Digest;
pub use excerpt::excerpt;
pub use history::History;
pub use mac::Mac;
pub use net::{Family, Frontend, IPV6_LINK_LOCAL, PerFamily, Protocol};
pub use pool::Pool;
pub use reach::Reach;

/// An object whose rules are not installed, because it exceeds a limit or the kernel rejects them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub object: services::Name,
    pub cause: String,
}

/// The start of the name of each pod's link on the node.
pub const POD_LINK_PREFIX: &str = "nwp";
