//! Our own kinds. `deploy/crds.yaml` is made from these types, and their comments are its descriptions.

use serde::{Deserialize, Serialize};

use crate::LabelSelector;
#[cfg(test)]
use crate::schemas::{self, ADDRESS_RANGE};

/// The addresses that LoadBalancer Services can get.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct AddressPoolSpec {
    /// Each is a CIDR such as 192.0.2.64/28, a range such as 192.0.2.10-192.0.2.19, or one address.
    #[cfg_attr(test, schemars(length(min = 1, max = 256), inner(length(max = 96))))]
    #[cfg_attr(test, schemars(extend("x-kubernetes-validations" = [{
        "rule": format!("self.all(it, it.matches('{ADDRESS_RANGE}'))"),
        "message": "write each as a CIDR such as 192.0.2.64/28, or a range such as 192.0.2.10-192.0.2.19",
    }])))]
    pub addresses: Vec<String>,
    /// If it is false, only a Service that asks for this pool, or for one of its addresses, gets one.
    #[serde(default = "yes")]
    pub auto_assign: bool,
    /// The namespaces whose Services may use the pool. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub namespace_selector: LabelSelector,
    /// The Services that may use the pool. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub service_selector: LabelSelector,
    /// The nodes that may answer for the pool's addresses, or announce them. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub node_selector: LabelSelector,
    /// L2 makes one node answer ARP and NDP, and BGP makes all announce the addresses to their BGPPeers. With an empty
    /// list, your own routes must bring the traffic.
    #[serde(default = "on_the_link")]
    pub announce: Vec<Announcement>,
    /// The BGP routes' communities, such as 64512:100, 4200000000:1:2 or no-export.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::communities"))]
    pub communities: Vec<String>,
    /// The routes' local preference in iBGP. By default, 100.
    #[cfg_attr(test, schemars(range(min = 0, max = u32::MAX)))]
    pub local_pref: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Announcement {
    L2,
    #[serde(rename = "BGP")]
    Bgp,
    // A later version's definition may have more, and one object that failed to parse would fail its whole list.
    #[serde(other)]
    #[cfg_attr(test, schemars(skip))]
    Unknown,
}

fn yes() -> bool {
    true
}

pub(crate) fn on_the_link() -> Vec<Announcement> {
    vec![Announcement::L2]
}

/// The controller writes it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct AddressPoolStatus {
    /// The addresses of the last good spec. They stay in force while a later spec is bad.
    pub addresses: Vec<String>,
    pub ipv4: AddressCounts,
    pub ipv6: AddressCounts,
    pub conditions: Vec<StatusCondition>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AddressCounts {
    pub used: i64,
    /// Those that a Service can get without asking for them.
    pub free: i64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct StatusCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub last_transition_time: String,
}

/// The controller's record of who has the address after which it is named. It keeps two Services from getting one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct AddressLeaseSpec {
    /// The pool that has last had the address.
    pub pool: String,
    pub services: Vec<LeaseHolder>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct LeaseHolder {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The version of the Service to which a controller may add the address.
    #[cfg_attr(test, schemars(pattern("^[0-9]{1,19}$")))]
    pub resource_version: String,
    /// A digest of what decides with whom the Service can share.
    pub terms: i64,
}
