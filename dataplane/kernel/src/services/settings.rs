//! The settings of the Service table.

use ipnet::IpNet;
use nodeweir_model::services::Masquerade;

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pods {
    Range(IpNet),
    /// A name that ends in `*` is a prefix.
    Link(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    pub pods: Option<Pods>,
    /// The pods on our own links keep their address at every frontend. Never set with `masquerade_all`.
    pub spares_own_pods: bool,
    /// NodePorts answer on the node's addresses in these ranges, but never on loopback.
    pub node_port_ranges: Vec<IpNet>,
}

impl Settings {
    pub fn masquerade(&self) -> Masquerade {
        match (self.masquerade_all, &self.pods) {
            (true, _) => Masquerade::Always,
            (false, Some(_)) => Masquerade::OffCluster,
            (false, None) => Masquerade::Never,
        }
    }
}
