//! Namespaces, links, addresses, routes and sysctls. Every call blocks.

mod address;
mod error;
mod events;
mod link;
mod mac;
mod namespace;
mod neighbour;
mod netlink;
mod route;
mod shaping;
pub mod sysctl;

pub use address::{Address, LOOPBACK};
pub use error::Error;
pub use events::{Change, Events};
pub use link::{Child, Edit, Link, Vxlan};
pub use mac::Mac;
pub use namespace::Namespace;
pub use neighbour::Neighbour;
pub use netlink::Netlink;
pub use route::{Route, Target};
pub use shaping::Limit;
