//! What was decided for a claim.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::device::Device;
use super::dhcp::Lease;
use super::parameters::{Mode, NeighborEntry, RouteEntry, RuleEntry, Sysctl};
use super::state::ClaimState;
use crate::nic::Offloads;
use crate::nic::{RdmaGrant, VfSettings};
use crate::{Family, Mac};

pub const DRIVER: &str = "dra.nodeweir.io";

// These are stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prepared {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub pod_uid: String,
    pub pod_name: String,
    /// The UIDs of other pods that the claim is reserved for. The kubelet starts them without asking us.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting_pods: Vec<String>,
    pub attachments: Vec<Attachment>,
    /// It has IPAddress objects.
    pub has_leases: bool,
    /// It was made for one pod, and ends with that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_generated: bool,
    /// For a claim from a template, the name by which its pod knows it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name_in_pod: Option<String>,
    #[serde(flatten)]
    pub state: ClaimState,
    /// The runtime's path to the namespace of the state's sandbox.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    /// Unique in the cluster, and the same on any node that prepares the claim.
    pub id: String,
    pub request: String,
    /// The DeviceClass. A record of version 1 or 2 gets it from the API server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Option<String>,
    pub share_id: Option<String>,
    pub device: Device,
    pub original: Original,
    pub mode: Mode,
    pub name: String,
    pub mtu: u32,
    pub mac: Mac,
    /// Without the one from DHCP.
    pub addresses: Vec<IpNet>,
    /// Without those from DHCP.
    pub routes: Vec<RouteEntry>,
    pub guard: bool,
    pub bits_per_second: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vlan: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dhcp: Option<Dhcp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rules: Vec<RuleEntry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub neighbors: Vec<NeighborEntry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sysctls: BTreeMap<Sysctl, i64>,
    /// Nobody asks the network whether the addresses are free.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skips_probes: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offloads: Offloads,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rdma: Option<RdmaGrant>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub virtual_function: Option<VfSettings>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Dhcp {
    /// The most that the server may ask for. `None` if the parameters set the MTU.
    pub max_mtu: Option<u32>,
    pub lease: Option<Lease>,
}

/// The NIC as the node had it, beyond what [`Device`] says.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    pub mac: Mac,
    pub alias: String,
    pub up: bool,
    pub addresses: Vec<IpNet>,
    /// Its setting `accept_ra`, if it was down.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accept_ra: Option<i64>,
    /// If it moves: its static routes, as `Netlink::save_routes` gives them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub routes: Vec<Vec<u8>>,
    /// If it moves, and the parameters change them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offloads: Offloads,
    /// Its RDMA device is soft RoCE, which ends when the NIC changes its namespace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_soft_roce: bool,
    /// The settings that the parameters replace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub virtual_function: Option<VfSettings>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Prepared {
    pub fn is_in(&self, sandbox_id: &str) -> bool {
        self.state.is_attached() && self.state.sandbox() == Some(sandbox_id)
    }

    /// Containers name a request without its subrequest.
    pub fn by_request(&self) -> BTreeMap<&str, Vec<&Attachment>> {
        let mut requests = BTreeMap::<_, Vec<_>>::new();
        for attachment in &self.attachments {
            requests.entry(attachment.main_request()).or_default().push(attachment);
        }
        requests
    }

    /// Whether the pod waits for devices that another pod has.
    pub fn is_awaited_by(&self, pod_uid: &str) -> bool {
        self.waiting_pods.iter().any(|uid| uid == pod_uid) && !self.attachments.is_empty()
    }

    /// Whether the claim has devices that belong in the pod's sandbox, and are not there.
    pub fn is_missing_from(&self, pod_uid: &str, sandbox_id: &str) -> bool {
        self.pod_uid == pod_uid && !self.attachments.is_empty() && !self.is_in(sandbox_id)
    }
}

impl Attachment {
    pub fn moves_nic(&self) -> bool {
        self.mode.moves_nic(self.vlan)
    }

    pub fn main_request(&self) -> &str {
        self.request.split_once('/').map_or(&self.request, |(main, _)| main)
    }

    /// Without what only the real NIC can do.
    pub fn for_stand_in(&self) -> Self {
        let original = Original { has_soft_roce: false, ..self.original.clone() };
        Self { original, offloads: Offloads::default(), rdma: None, virtual_function: None, ..self.clone() }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.dhcp.as_ref()?.lease.as_ref()
    }

    pub fn lacks_lease(&self, now: Timestamp) -> bool {
        self.dhcp.is_some() && self.lease().is_none_or(|lease| lease.expires <= now)
    }

    pub fn set_lease(&mut self, lease: Option<Lease>) {
        let Some(dhcp) = &mut self.dhcp else { return };
        let family = if Family::V6.ranges(&self.addresses).is_empty() { Family::V4 } else { Family::V6 };
        if let Some(lease) = &lease
            && let Some(mtu) = lease.mtu
            && let Some(max_mtu) = dhcp.max_mtu
        {
            self.mtu = mtu.max(family.least_mtu()).min(max_mtu);
        }
        dhcp.lease = lease;
    }

    pub fn all_addresses(&self) -> Vec<IpNet> {
        let mut addresses = self.addresses.clone();
        if let Some(lease) = self.lease() {
            addresses.push(lease.address.into());
        }
        addresses
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        self.all_addresses().iter().map(IpNet::addr).collect()
    }

    /// A destination that the parameters route, in any table, gets no route from the DHCP server.
    pub fn all_routes(&self) -> Vec<RouteEntry> {
        let mut routes = self.lease().map(|lease| lease.routes.clone()).unwrap_or_default();
        routes.retain(|leased| self.routes.iter().all(|own| own.destination != leased.destination));
        routes.extend(&self.routes);
        routes
    }
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
