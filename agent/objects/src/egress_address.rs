//! The kind EgressAddress. As in `custom.rs`, the comments are the definition's descriptions.

use serde::{Deserialize, Serialize};

use crate::LabelSelector;
use crate::custom::{Announcement, StatusCondition, on_the_link};
#[cfg(test)]
use crate::schemas;

/// The source address with which some pods leave the cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct EgressAddressSpec {
    /// One address, or one of each family. The pods cannot leave in a family that has none.
    #[cfg_attr(test, schemars(schema_with = "schemas::address_of_each_family"))]
    pub addresses: Vec<String>,
    /// The namespaces whose pods use the address. An empty selector selects all.
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub namespace_selector: LabelSelector,
    /// The pods in those namespaces that use it. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub pod_selector: LabelSelector,
    /// The CIDRs towards which they use it. By default, all that is outside the cluster.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::cidrs"))]
    pub destinations: Vec<String>,
    /// The nodes that may be the gateway. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub node_selector: LabelSelector,
    /// L2 makes the gateway answer ARP and NDP, and BGP makes it announce the address to its BGPPeers. With an empty
    /// list, only a node that has the address on a link can be the gateway.
    #[serde(default = "on_the_link")]
    pub announce: Vec<Announcement>,
}

/// The agents write it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct EgressAddressStatus {
    pub ipv4: Option<GatewayStatus>,
    pub ipv6: Option<GatewayStatus>,
    pub conditions: Vec<StatusCondition>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct GatewayStatus {
    pub address: String,
    /// The Node through which the pods leave.
    pub gateway: String,
    /// The address is on a link of that Node, so no other takes it.
    pub fixed: bool,
    /// That Node does not answer.
    pub lost: bool,
    /// An EgressAddress that takes some of the traffic which this one selects.
    pub outranked_by: Option<String>,
    /// A pod that both select.
    pub shared_pod: Option<String>,
}
