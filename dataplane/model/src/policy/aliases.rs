//! A node has a second address, the gateway of its pod range, and sends from it into the tunnel. An ipBlock treats
//! that alias as it treats the Node's address, so that a policy means the same on every underlay.
//!
//! In an egress rule that allows, the block must hold the alias as well, and in one that denies, either address is
//! enough. So no pod gets round an `except` or a denial by way of the alias, and none gains a way into the node that
//! its firewall may not expect.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Direction;
use crate::{Digest, Family, PerFamily};

/// What a set of blocks must hold to match a gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Needs {
    Node,
    Both,
    Either,
}

impl Needs {
    pub fn to_allow(direction: Direction) -> Self {
        if direction == Direction::Ingress { Self::Node } else { Self::Both }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAliases {
    /// Seconds since the epoch. If two Nodes have the same gateway, the newer one owns it.
    pub created: i64,
    /// Each gateway, with the Node's address of that family.
    pub gateways: Vec<(IpAddr, IpAddr)>,
}

#[derive(Debug, Default)]
pub(super) struct AliasTracker {
    nodes: BTreeMap<Box<str>, NodeAliases>,
    nodes_changed: bool,
    /// Each gateway with its Node's address. This and `aliases` are as of the last [`settle`](Self::settle).
    gateways: BTreeMap<IpAddr, IpAddr>,
    pub aliases: PerFamily<Arc<Aliases>>,
}

impl AliasTracker {
    /// Returns whether the Node has changed.
    pub fn set_node(&mut self, name: &str, node: Option<NodeAliases>) -> bool {
        let changed = self.nodes.remove(name) != node;
        if let Some(node) = node {
            self.nodes.insert(name.into(), node);
        }
        self.nodes_changed |= changed;
        changed
    }

    /// Returns whether the aliases may have changed. `touched` has the addresses whose pod may have changed.
    ///
    /// A pod of another plugin can have a gateway's address, and must not pass for the Node.
    pub fn settle(&mut self, mut touched: impl Iterator<Item = IpAddr>, has_pod: impl Fn(IpAddr) -> bool) -> bool {
        if !std::mem::take(&mut self.nodes_changed) && !touched.any(|ip| self.gateways.contains_key(&ip)) {
            return false;
        }
        let mut nodes: Vec<_> = self.nodes.values().collect();
        nodes.sort_by_key(|node| node.created);
        self.gateways.clear();
        self.gateways.extend(nodes.iter().flat_map(|node| node.gateways.iter().copied()));
        self.aliases = PerFamily::from_fn(|family: Family| {
            let pairs = self.gateways.iter().filter(|&(&gateway, _)| family.has(gateway) && !has_pod(gateway));
            Arc::new(Aliases::new(pairs.map(|(&gateway, &node)| (gateway, node))))
        });
        true
    }
}

/// The aliases of one family.
#[derive(Debug)]
pub(super) struct Aliases {
    pub id: Digest,
    /// Sorted.
    gateways: Vec<IpAddr>,
    /// In the order of `gateways`.
    nodes: Vec<IpAddr>,
    sorted_nodes: Vec<IpAddr>,
}

impl Default for Aliases {
    fn default() -> Self {
        Self::new(std::iter::empty())
    }
}

impl Aliases {
    fn new(sorted_pairs: impl Iterator<Item = (IpAddr, IpAddr)>) -> Self {
        let (gateways, nodes): (Vec<_>, Vec<_>) = sorted_pairs.unzip();
        let mut sorted_nodes = nodes.clone();
        sorted_nodes.sort();
        Self { id: Digest::of(&(&gateways, &nodes)), gateways, nodes, sorted_nodes }
    }

    pub fn gateways(&self) -> &[IpAddr] {
        &self.gateways
    }

    /// Whether blocks match `ip`. `holds` says whether they have an address in them.
    pub fn matches(&self, needs: Needs, ip: IpAddr, holds: impl Fn(IpAddr) -> bool) -> bool {
        let node = self.gateways.binary_search(&ip).map_or(ip, |position| self.nodes[position]);
        match needs {
            Needs::Node => holds(node),
            Needs::Both => holds(node) && holds(ip),
            Needs::Either => holds(node) || holds(ip),
        }
    }

    /// At most how many gateways the aliases add to `ranges` or take from them. It does not visit each Node, since a
    /// policy's cost must be known cheaply. The number is exact if `ranges` holds all gateways or none.
    pub fn most_exceptions(&self, needs: Needs, ranges: &[RangeInclusive<IpAddr>]) -> usize {
        let held = |sorted: &[IpAddr]| -> usize {
            let count = |range: &RangeInclusive<_>| {
                sorted.partition_point(|ip| ip <= range.end()) - sorted.partition_point(|ip| ip < range.start())
            };
            ranges.iter().map(count).sum()
        };
        let all = self.gateways.len();
        let gateways = held(&self.gateways);
        let nodes = held(&self.sorted_nodes);
        let added = if needs == Needs::Both { 0 } else { nodes.min(all - gateways) };
        added + if needs == Needs::Either { 0 } else { gateways.min(all - nodes) }
    }
}
