//! A node has a second address, the gateway of its pod range, and sends from it into the tunnel. An ipBlock treats
//! that alias as it treats the Node's address, so that a policy means the same on every underlay.
//!
//! In an egress rule that allows, the block must hold the alias as well, and in one that denies, either address is
//! enough. So no pod gets round an `except` or a denial by way of the alias, and none gains a way into the node that
//! its firewall may not expect.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Direction;
use crate::{Family, PerFamily};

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
    nodes: BTreeMap<Arc<str>, NodeAliases>,
    /// The Node's address, by the gateway and the Node's age and name. So a gateway's last claim is its owner's.
    claims: BTreeMap<(IpAddr, i64, Arc<str>), IpAddr>,
    /// The gateways whose claims have changed since the last [`settle`](Self::settle).
    unsettled: BTreeSet<IpAddr>,
    /// As of the last `settle`.
    pub aliases: PerFamily<Arc<Aliases>>,
}

impl AliasTracker {
    /// Returns whether the Node has changed.
    pub fn set_node(&mut self, name: &str, node: Option<NodeAliases>) -> bool {
        if self.nodes.get(name) == node.as_ref() {
            return false;
        }
        let name: Arc<str> = name.into();
        let old: NodeAliases = self.nodes.remove(&name).unwrap_or_default();
        for (gateway, _) in old.gateways {
            self.claims.remove(&(gateway, old.created, name.clone()));
            self.unsettled.insert(gateway);
        }
        if let Some(node) = node {
            for &(gateway, address) in &node.gateways {
                self.claims.insert((gateway, node.created, name.clone()), address);
                self.unsettled.insert(gateway);
            }
            self.nodes.insert(name, node);
        }
        true
    }

    /// Returns whether the aliases have changed. `touched` has the addresses whose pod may have changed.
    ///
    /// A pod of another plugin can have a gateway's address, and must not pass for the Node.
    pub fn settle(&mut self, touched: impl Iterator<Item = IpAddr>, has_pod: impl Fn(IpAddr) -> bool) -> bool {
        let least_name: Arc<str> = Arc::default();
        let mut changed = false;
        for gateway in std::mem::take(&mut self.unsettled).into_iter().chain(touched) {
            let claims = self.claims.range((gateway, i64::MIN, least_name.clone())..);
            let owner = claims.take_while(|(claim, _)| claim.0 == gateway).last();
            let node: Option<IpAddr> = owner.map(|(_, &node)| node).filter(|_| !has_pod(gateway));
            let aliases = &mut self.aliases[Family::of(gateway)];
            if aliases.node_of(gateway) != node {
                Arc::make_mut(aliases).set(gateway, node);
                changed = true;
            }
        }
        changed
    }
}

/// The aliases of one family.
#[derive(Clone, Debug, Default)]
pub(super) struct Aliases {
    /// The sum of a hash of each alias, so that a change need not hash the others.
    pub id: u128,
    /// Sorted.
    gateways: Vec<IpAddr>,
    /// In the order of `gateways`.
    nodes: Vec<IpAddr>,
    sorted_nodes: Vec<IpAddr>,
}

fn hash(gateway: IpAddr, node: IpAddr) -> u128 {
    let hash = Sha256::digest(format!("{gateway} {node}"));
    u128::from_be_bytes(std::array::from_fn(|at| hash[at]))
}

impl Aliases {
    fn node_of(&self, gateway: IpAddr) -> Option<IpAddr> {
        self.gateways.binary_search(&gateway).ok().map(|position| self.nodes[position])
    }

    fn set(&mut self, gateway: IpAddr, node: Option<IpAddr>) {
        let position: usize = self.gateways.partition_point(|&it| it < gateway);
        if let Some(old) = self.node_of(gateway) {
            self.gateways.remove(position);
            self.nodes.remove(position);
            self.sorted_nodes.remove(self.sorted_nodes.partition_point(|&it| it < old));
            self.id = self.id.wrapping_sub(hash(gateway, old));
        }
        if let Some(new) = node {
            self.gateways.insert(position, gateway);
            self.nodes.insert(position, new);
            self.sorted_nodes.insert(self.sorted_nodes.partition_point(|&it| it < new), new);
            self.id = self.id.wrapping_add(hash(gateway, new));
        }
    }

    pub fn gateways(&self) -> &[IpAddr] {
        &self.gateways
    }

    /// Whether blocks match `ip`. `holds` says whether they have an address in them.
    pub fn matches(&self, needs: Needs, ip: IpAddr, holds: impl Fn(IpAddr) -> bool) -> bool {
        let node = self.node_of(ip).unwrap_or(ip);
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
