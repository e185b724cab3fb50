//! The table's sets of ranges and addresses.

use std::collections::BTreeSet;

use ipnet::IpNet;
use nodeweir_model::pod_network::TableInputs;

use crate::nft::Field::Source;
use crate::nft::{Element, Holds, Ranges, Set};

pub const NODES: Set = Set::new("nodes", &[Source], Holds::Keys);
pub const SEALED_NODES: Set = Set::new("sealed-nodes", &[Source], Holds::Keys);

/// Each set of addresses with its content. These change in place.
pub fn address_sets(inputs: &TableInputs) -> Vec<(Set<'static>, &BTreeSet<IpNet>)> {
    let sealed = inputs.encrypted.as_ref().map(|encrypted| (SEALED_NODES, &encrypted.nodes));
    [(NODES, &inputs.nodes)].into_iter().chain(sealed).collect()
}

pub fn keys<'a>(addresses: impl IntoIterator<Item = &'a IpNet>) -> impl Iterator<Item = Element> {
    addresses.into_iter().map(|address| Element::key(address.addr().into()))
}

#[derive(PartialEq, Eq)]
pub struct RangeSets {
    pub own_and_tunnelled: Ranges,
    pub exempt: Ranges,
    /// `None` unless the node encrypts.
    pub sealed: Option<Ranges>,
    /// `None` unless a route has several next hops.
    pub pods: Option<Ranges>,
}

impl RangeSets {
    pub fn of(inputs: &TableInputs) -> Self {
        let TableInputs { own_range, tunnelled, pods, excluded, encrypted, multipath_source, .. } = inputs;
        Self {
            own_and_tunnelled: Ranges::new("own-and-tunnelled", own_range.iter().chain(tunnelled)),
            exempt: Ranges::new("exempt", own_range.iter().chain(pods).chain(excluded)),
            sealed: encrypted.as_ref().map(|encrypted| Ranges::new("sealed-ranges", &encrypted.ranges)),
            pods: multipath_source.map(|_| Ranges::new("pod-ranges", pods)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Ranges> {
        [&self.own_and_tunnelled, &self.exempt].into_iter().chain(&self.sealed).chain(&self.pods)
    }

    /// Those that `other` lacks.
    pub fn beyond(&self, other: &Self) -> impl Iterator<Item = &Ranges> {
        self.iter().filter(|own| other.iter().all(|it| it.name != own.name))
    }
}
