//! The settings of links and routes that planners decide on.

use std::net::IpAddr;
use std::sync::Arc;

use crate::Mac;

/// Where a route leads. Links are given by their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// One of the node's own addresses.
    Local,
    Link(u32),
    /// The gateway is taken to be on the link, whatever the other routes say.
    Gateway {
        address: IpAddr,
        link: u32,
    },
    Unreachable,
}

impl Target {
    pub fn link(self) -> Option<u32> {
        match self {
            Self::Link(link) | Self::Gateway { link, .. } => Some(link),
            Self::Local | Self::Unreachable => None,
        }
    }
}

/// One of the ways over which a route spreads its flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NextHop {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// One less than its weight.
    pub extra_weight: u8,
}

/// Sorted, and at least two.
pub type NextHops = Arc<[NextHop]>;

impl NextHop {
    pub fn target(self) -> Target {
        self.gateway.map_or(Target::Link(self.link), |address| Target::Gateway { address, link: self.link })
    }
}

/// A permanent entry of a VXLAN link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Neighbour {
    /// The gateway `ip` has this MAC.
    Gateway { ip: IpAddr, mac: Mac },
    /// Frames for this MAC go to the node at `ip`.
    Remote { ip: IpAddr, mac: Mac },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vxlan {
    pub id: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
}
