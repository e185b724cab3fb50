//! Namespaces, links, addresses, routes and sysctls. Every call blocks.

mod address;
mod bridge;
mod error;
mod events;
mod link;
mod namespace;
mod neighbour;
pub mod netlink;
mod own_ranges;
pub mod packet_path;
mod ping;
pub mod pod_network;
mod qdisc;
mod raw_udp;
mod route;
mod rule;
mod saved_route;
mod shaping;
pub mod sysctl;
pub mod wireguard;

pub use address::{Address, LOOPBACK};
pub use bridge::Bridge;
pub use error::Error;
pub use events::{Backlog, Change, Events, PathChange, PathEvents};
pub use link::{Child, Edit, Link};
pub use namespace::Namespace;
pub use netlink::Netlink;
pub use nodeweir_model::Mac;
pub use nodeweir_model::links::{Neighbour, Target, Vxlan};
pub use ping::Pinger;
pub use qdisc::{FilterQdisc, Qdiscs};
pub use raw_udp::{End, RawUdp};
pub use route::{DefaultRoute, MAIN_TABLE, Route};
pub use rule::Lookup;
pub use shaping::Limit;
