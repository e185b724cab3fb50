//! The directory of the cluster's Nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use nodeweir_model::directory::Labels;
use nodeweir_model::pod_network::Peer;
use nodeweir_model::services::Name;

use super::api::{Node, queries};
use super::directory::{Directory, ObjectChange};
use super::facts::Facts;
use super::watches::Watches;
use crate::runtime::Scope;

pub type NodeChange = ObjectChange<Arc<Node>>;

impl NodeChange {
    /// Whether this part of the Node has changed.
    pub fn affects<P: PartialEq>(&self, part: impl Fn(&Node) -> &P) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }
}

#[derive(Clone)]
pub struct NamedNode {
    pub name: String,
    pub object: Arc<Node>,
}

/// It is empty unless a feature follows it.
#[derive(Clone)]
pub struct Nodes(pub(super) Directory<Arc<Node>>);

impl Nodes {
    pub(super) fn new(facts: &Facts, watches: &Watches, scope: &Scope) -> Self {
        // Labels are most of a Node's size here, and only selectors read them.
        let keeps_labels = facts.pod_isolation.is_published();
        let share = move |node| Arc::new(if keeps_labels { node } else { Node { labels: Labels::default(), ..node } });
        Self(Directory::new(queries::nodes().map(share), watches, scope))
    }

    pub fn get(&self, name: &str) -> Option<Arc<Node>> {
        self.0.read(|nodes| nodes.get(&Name::new("", name)).cloned())
    }

    /// Oldest first. Of two Nodes with one address or range, the newer has replaced the other.
    pub fn all(&self) -> Vec<NamedNode> {
        let named = |(name, node): (&Name, &Arc<Node>)| NamedNode { name: name.name().into(), object: node.clone() };
        let mut all: Vec<NamedNode> = self.0.read(|nodes| nodes.iter().map(named).collect());
        all.sort_by(|one, other| (one.object.peer.created, &one.name).cmp(&(other.object.peer.created, &other.name)));
        all
    }

    /// By the Nodes' names.
    pub fn peers(&self) -> BTreeMap<String, Peer> {
        self.all().into_iter().map(|NamedNode { name, object }| (name, object.peer.clone())).collect()
    }

    /// The `podCIDRs` of all Nodes.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.0.read(|nodes| nodes.values().flat_map(|node| node.peer.pod_ranges.iter().copied()).collect())
    }
}
