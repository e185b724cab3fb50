//! The kind BGPPeer. As in `custom.rs`, the comments are the definition's descriptions.

use serde::Deserialize;

use crate::LabelSelector;
#[cfg(test)]
use crate::schemas;

/// A router to which nodes announce load balancers' addresses and their pod ranges.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.peerAddress) != has(self.interface)", "message": "name either a peerAddress or an interface"},
    {
        "rule": "!has(self.interface) || !has(self.sourceAddress) && !self.ebgpMultiHop",
        "message": "an interface takes neither sourceAddress nor ebgpMultiHop",
    },
])))]
#[serde(rename_all = "camelCase")]
pub struct BgpPeerSpec {
    /// The nodes' AS number. If it is the router's too, the session is iBGP.
    #[serde(rename = "myASN")]
    #[cfg_attr(test, schemars(range(min = 1, max = u32::MAX)))]
    pub my_asn: i64,
    /// The router's AS number.
    #[serde(rename = "peerASN")]
    #[cfg_attr(test, schemars(range(min = 1, max = u32::MAX)))]
    pub peer_asn: i64,
    /// The router's address.
    #[cfg_attr(test, schemars(pattern(schemas::ADDRESS)))]
    pub peer_address: Option<String>,
    /// For an unnumbered peer, the node's link on which the router advertises itself.
    #[cfg_attr(test, schemars(pattern("^[^/ ]{1,15}$")))]
    pub interface: Option<String>,
    /// The router's TCP port.
    #[serde(default = "bgp_port")]
    #[cfg_attr(test, schemars(range(min = 1, max = u16::MAX)))]
    pub peer_port: i64,
    /// The node's address for the session. By default, its routes choose one.
    #[cfg_attr(test, schemars(pattern(schemas::ADDRESS)))]
    pub source_address: Option<String>,
    /// The nodes that connect to the router. By default, all.
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "schemas::label_selector"))]
    pub node_selector: LabelSelector,
    /// After this long in silence, either end gives the session up.
    #[serde(default = "usual_hold_time")]
    #[cfg_attr(test, schemars(length(max = 32), extend("x-kubernetes-validations" = [{
        "rule": "duration(self) >= duration('3s') && duration(self) <= duration('65535s')",
        "message": "write a duration from 3s to 65535s",
    }])))]
    pub hold_time: String,
    /// The router of an eBGP session is more than one hop away.
    #[serde(default)]
    pub ebgp_multi_hop: bool,
    /// A Secret in the agent's namespace, whose key `password` signs the session with TCP MD5.
    pub password_secret: Option<SecretName>,
    /// Run BFD, so that the router drops a dead node within a second.
    #[serde(default)]
    pub bfd: bool,
    /// Each node also announces its pod ranges.
    #[serde(default)]
    pub advertise_pod_ranges: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct SecretName {
    #[cfg_attr(test, schemars(pattern("^[-.a-z0-9]{1,253}$")))]
    pub name: String,
}

fn bgp_port() -> i64 {
    179
}

fn usual_hold_time() -> String {
    "30s".into()
}
