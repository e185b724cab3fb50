use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::{Value, json};

use crate::{Api, Family, Lab, Node, Subnet, project};

/// Who serves Services on a node. The pod network is always ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Nodeweir,
    /// In nftables mode.
    KubeProxy,
}

pub struct Cluster {
    pub api: Api,
    pub lab: Lab,
    nodes: AtomicU8,
}

impl Cluster {
    /// Agents get the rights that the manifest gives them, and no others.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(api_flags: &'static [&'static str]) -> Self {
        let lab = Lab::enter();
        let api = Api::start(&lab, api_flags);
        let cluster = Self { api, lab, nodes: AtomicU8::new(1) };
        cluster.apply_file("deploy/nodeweir.yaml");
        cluster
    }

    /// `path` starts at the project's root.
    pub fn apply_file(&self, path: &str) {
        let manifest = std::fs::read_to_string(project().join(path)).unwrap();
        for object in serde_saphyr::from_multiple::<Value>(&manifest).unwrap() {
            self.api.apply(&object);
        }
    }

    /// A node that is ready for pods.
    pub fn node(&self, name: &str, proxy: Proxy) -> Node {
        self.node_with(name, proxy, &[])
    }

    pub fn node_with(&self, name: &str, proxy: Proxy, flags: &[&str]) -> Node {
        let mut node = self.idle_node(name, Subnet::Near);
        node.start(proxy, flags);
        node
    }

    /// A registered Node on which nothing runs.
    pub fn idle_node(&self, name: &str, subnet: Subnet) -> Node {
        let node = Node::new(self.lab.host(name, subnet), self.nodes.fetch_add(1, Ordering::Relaxed));
        self.api.apply(&node.object());
        node
    }

    /// Leaves the Node with this one address.
    pub fn set_address(&self, node: &Node, kind: &str, address: IpAddr) {
        let status = json!({"status": {"addresses": [{"type": kind, "address": address}]}});
        self.api.patch(&format!("/api/v1/nodes/{}/status", node.name), status);
    }

    /// The router translates between the node's IPv4 address and `public`, which is all that the Node shows.
    pub fn put_behind_nat(&self, node: &Node, public: IpAddr) {
        let private = node.address(Family::V4);
        // A wire carries finished checksums. NAT spoils a tunnel packet's if a veth has left that work undone.
        node.sh("ethtool --offload eth0 tx off");
        self.router.sh(&format!(
            "nft 'add table ip cloud
             add chain ip cloud inbound {{ type nat hook prerouting priority dstnat; }}
             add chain ip cloud outbound {{ type nat hook postrouting priority srcnat; }}
             add rule ip cloud inbound ip daddr {public} dnat to {private}
             add rule ip cloud outbound ip saddr {private} snat to {public}'"
        ));
        self.set_address(node, "ExternalIP", public);
    }
}

impl Deref for Cluster {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}
