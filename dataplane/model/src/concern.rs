//! Which open connections a change may affect.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::Mac;

/// The flows whose packets the kernel may treat differently after a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Everything,
    /// Those that have this address at either end, before or after translation, or in a tunnel's outer header.
    Address(IpAddr),
    /// The same for each address of a range.
    Range(IpNet),
    /// Those that arrive or leave on the link with this index.
    Link(u32),
    /// Those that leave on that link for this MAC.
    Neighbour {
        link: u32,
        mac: Mac,
    },
    /// The TCP or UDP flow whose packets arrive with these addresses. A connection has two.
    Flow {
        source: SocketAddr,
        destination: SocketAddr,
    },
}
