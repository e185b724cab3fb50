//! The parameters as users write them.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::range::Range;
use super::routing::{NeighborEntry, RouteEntry, RuleEntry};
use super::text::{self, Sysctl};
use crate::Mac;
use crate::nic::VfSettings;
use crate::nic::{OffloadSizes, Offloads};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The whole NIC, or its VLAN link, moves into the pod.
    #[default]
    Move,
    Macvlan,
    Ipvlan,
}

impl Mode {
    /// Whether the NIC itself moves. If not, the pod gets a link that is made on top of it.
    pub fn moves_nic(self, vlan: Option<u16>) -> bool {
        self == Self::Move && vlan.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Interface {
    pub name: Option<String>,
    pub mtu: Option<u32>,
    #[serde(deserialize_with = "text::parsed_if_given")]
    pub hardware_addr: Option<Mac>,
    #[serde(deserialize_with = "text::addresses")]
    pub addresses: Vec<IpNet>,
    pub dhcp: Option<bool>,
    pub(super) gso_max_size: Option<u32>,
    pub(super) gro_max_size: Option<u32>,
    #[serde(rename = "gsoIPv4MaxSize")]
    pub(super) gso_ipv4_max_size: Option<u32>,
    #[serde(rename = "groIPv4MaxSize")]
    pub(super) gro_ipv4_max_size: Option<u32>,
}

impl Interface {
    pub fn offload_sizes(&self) -> OffloadSizes {
        OffloadSizes {
            gso: self.gso_max_size,
            gro: self.gro_max_size,
            gso_ipv4: self.gso_ipv4_max_size,
            gro_ipv4: self.gro_ipv4_max_size,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ethtool {
    pub features: BTreeMap<String, bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct VirtualFunction {
    pub vlan: Option<u16>,
    pub spoof_check: Option<bool>,
    pub trust: Option<bool>,
    pub max_tx_rate: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Parameters {
    /// Accepted because Kubernetes suggests `apiVersion` and `kind` in opaque parameters.
    pub(super) api_version: Option<String>,
    pub(super) kind: Option<String>,
    pub interface: Interface,
    pub routes: Vec<RouteEntry>,
    pub rules: Vec<RuleEntry>,
    pub neighbors: Vec<NeighborEntry>,
    #[serde(deserialize_with = "text::sysctls")]
    pub sysctls: BTreeMap<Sysctl, i64>,
    pub ethtool: Ethtool,
    pub(super) mode: Option<Mode>,
    pub vlan: Option<u16>,
    pub(super) ranges: Vec<Range>,
    pub guard: Option<bool>,
    pub limit_bandwidth: Option<bool>,
    pub probe: Option<bool>,
    pub rdma: Option<bool>,
    pub(super) virtual_function: Option<VirtualFunction>,
    pub(super) limits: Option<Limits>,
}

/// If a class has these, a claim may set only the interface name and what they allow.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    #[serde(deserialize_with = "text::addresses")]
    pub addresses: Vec<IpNet>,
    pub dhcp: bool,
    pub hardware_addr: bool,
    pub max_mtu: u32,
    pub routes: bool,
    pub tables: bool,
    pub rules: bool,
    pub neighbors: bool,
    pub sysctls: Vec<Sysctl>,
    pub ethtool: Vec<String>,
    pub offload_sizes: bool,
}

impl Parameters {
    /// A VLAN has one link on a NIC, so by default its pods share that.
    pub fn mode(&self) -> Mode {
        self.mode.unwrap_or(if self.vlan.is_some() { Mode::Macvlan } else { Mode::Move })
    }

    pub fn offloads(&self) -> Offloads {
        Offloads { features: self.ethtool.features.clone(), sizes: self.interface.offload_sizes() }
    }

    pub fn virtual_function(&self) -> Option<VfSettings> {
        let VirtualFunction { vlan, spoof_check, trust, max_tx_rate } = self.virtual_function?;
        let mac = self.interface.hardware_addr;
        Some(VfSettings { mac, vlan, vlan_priority: None, spoof_check, trust, max_tx_rate })
    }

    pub fn uses_dhcp(&self) -> bool {
        self.interface.dhcp == Some(true)
    }

    /// The ranges in which the device has no pinned address. It is leased a free address from each.
    pub fn open_ranges(&self) -> impl Iterator<Item = &Range> {
        self.ranges.iter().filter(|range| self.interface.addresses.iter().all(|it| !range.cidr.contains(&it.addr())))
    }
}
