//! The cluster's Nodes, for the commands that speak of other nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use nodeweir_model::pod_network::SharedSettings;

use super::api::{Node, Update};
use crate::runtime::threads::lock;

#[derive(Clone)]
pub struct KnownNode {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// Empty without our own pod network, since another may not use the Nodes' ranges.
    pub pod_ranges: Vec<IpNet>,
    pub settings: SharedSettings,
    pub encrypts: bool,
    pub is_down: bool,
    created: i64,
}

#[derive(Clone, Default)]
pub struct Nodes(Arc<Mutex<BTreeMap<String, KnownNode>>>);

impl Nodes {
    pub(super) fn update(&self, update: Update<Node>, has_pod_network: bool) {
        let Update::Set(name, node) = update else { return };
        let name = name.name().to_owned();
        let mut all = lock(&self.0);
        let Some(Node { peer, addresses, settings, is_down, .. }) = node else { return drop(all.remove(&name)) };
        let pod_ranges = if has_pod_network { peer.pod_ranges } else { Vec::new() };
        let encrypts = peer.stance.encrypts();
        let created = peer.created;
        all.insert(name.clone(), KnownNode { name, addresses, pod_ranges, settings, encrypts, is_down, created });
    }

    pub fn get(&self, name: &str) -> Option<KnownNode> {
        lock(&self.0).get(name).cloned()
    }

    /// Oldest first. Of two Nodes with one address or range, the newer has replaced the other.
    pub fn all(&self) -> Vec<KnownNode> {
        let mut all: Vec<_> = lock(&self.0).values().cloned().collect();
        all.sort_by_key(|node| node.created);
        all
    }
}
