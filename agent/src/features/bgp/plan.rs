//! All that the speaker needs to know, whether it comes from the API server or from an earlier agent.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;
use nodeweir_model::Digest;
use nodeweir_model::bgp::{Peer, Routes};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// By the names of their BGPPeers.
    pub peers: BTreeMap<String, PlannedPeer>,
    pub addresses: Arc<Routes>,
    /// Those of them that are no Service's.
    pub egress_addresses: BTreeSet<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub node_addresses: Vec<IpAddr>,
}

/// The agent stores these.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedPeer {
    #[serde(flatten)]
    pub peer: Peer,
    pub advertises_pod_ranges: bool,
}

impl Plan {
    /// Any number serves on a node without IPv4 (RFC 6286). Older routers want one that could be a unicast address.
    pub fn identifier(&self, node_name: &str) -> Ipv4Addr {
        let own = self.node_addresses.iter().find_map(|&it| if let IpAddr::V4(own) = it { Some(own) } else { None });
        own.unwrap_or_else(|| Ipv4Addr::from_bits(Digest::of(&node_name).short() >> 3 | 1 << 29))
    }

    pub fn routes_for(&self, peer: &PlannedPeer) -> Arc<Routes> {
        let mut routes = self.addresses.clone();
        if peer.advertises_pod_ranges {
            Arc::make_mut(&mut routes).extend(self.pod_ranges.iter().map(|&range| (range, Arc::default())));
        }
        routes
    }
}
