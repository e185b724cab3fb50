//! What the workers of a running agent know, and the commands cannot read from the node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use ipnet::IpNet;
use nodeweir_model::pod_network::{ClusterRange, Plan};

use crate::runtime::threads;
use crate::sources::nodes::{NamedNode, Nodes};

#[derive(Clone, Default)]
pub struct Observations(Arc<Mutex<Observed>>);

#[derive(Clone, Default)]
pub struct Observed {
    /// `None` before the first plan, and so in a `doctor` that runs without an agent. Keep no clone, or the next
    /// change of a Node must copy it.
    pub plan: Option<Arc<Plan>>,
    /// `None` in a `doctor` that runs without an agent.
    pub nodes: Option<Nodes>,
    pub protected: Protected,
    /// The Nodes that choose their paths without us.
    pub silent_nodes: BTreeSet<String>,
    /// Why a node that must encrypt has no WireGuard link.
    pub link_problem: Option<String>,
    /// Empty unless the node encrypts.
    pub cluster_ranges: Vec<ClusterRange>,
    pub cluster_range_problem: Option<String>,
    pub publishing_problem: Option<String>,
    /// As in [`Uplinks`](nodeweir_model::pod_network::Uplinks).
    pub behind_nat: Vec<(IpAddr, Option<IpAddr>)>,
}

impl Observed {
    /// Oldest first.
    pub fn all_nodes(&self) -> Vec<NamedNode> {
        self.nodes.as_ref().map(Nodes::all).unwrap_or_default()
    }
}

/// The addresses that a new pod may have, since the table checks their sources.
#[derive(Clone, Default)]
pub enum Protected {
    /// This agent has not seen its Node yet.
    #[default]
    Unknown,
    /// For this cause.
    Nothing(String),
    Ranges(Vec<IpNet>),
}

impl Protected {
    pub fn covers(&self, addresses: &[IpAddr]) -> bool {
        matches!(self, Self::Ranges(ranges) if addresses.iter().all(|ip| ranges.iter().any(|range| range.contains(ip))))
    }
}

impl Observations {
    pub fn lock(&self) -> MutexGuard<'_, Observed> {
        threads::lock(&self.0)
    }
}
