//! The parameters for routes, rules and neighbours.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::text;
use crate::{Family, Mac};

/// The kernel's number for the table that routes are in by default.
pub const MAIN_TABLE: u32 = 254;
/// The table in a pod in which we keep the default route of its primary interface. It is "nw" in ASCII.
pub const PRIMARY_TABLE: u32 = 0x6e77;
const DEFAULT_PRIORITY: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RouteEntry {
    #[serde(deserialize_with = "text::parsed")]
    pub destination: IpNet,
    #[serde(default, deserialize_with = "text::parsed_if_given")]
    pub gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    /// The address that a socket gets on this route, unless it is bound to one.
    #[serde(default, deserialize_with = "text::parsed_if_given", skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    /// The kernel's number. Only the one that follows from the gateway is valid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) scope: Option<u8>,
}

impl RouteEntry {
    pub fn new(destination: IpNet, gateway: Option<IpAddr>) -> Self {
        Self { destination, gateway, table: None, source: None, scope: None }
    }

    pub fn table(&self) -> u32 {
        self.table.filter(|&table| table != 0).unwrap_or(MAIN_TABLE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RuleEntry {
    #[serde(default)]
    priority: u32,
    #[serde(default, deserialize_with = "text::range_if_given")]
    pub source: Option<IpNet>,
    #[serde(default, deserialize_with = "text::range_if_given")]
    pub destination: Option<IpNet>,
    pub table: u32,
}

impl RuleEntry {
    pub fn priority(&self) -> u32 {
        if self.priority == 0 { DEFAULT_PRIORITY } else { self.priority }
    }

    /// `None` for a rule that matches all packets.
    pub fn family(&self) -> Option<Family> {
        self.source.or(self.destination).map(|range| Family::of(range.addr()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NeighborEntry {
    #[serde(deserialize_with = "text::parsed")]
    pub destination: IpAddr,
    #[serde(deserialize_with = "text::parsed")]
    pub hardware_addr: Mac,
}

pub fn is_usable(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_loopback() && !ip.is_multicast() && ip != IpAddr::from([255; 4])
}
