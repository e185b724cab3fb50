//! The sets that rules match. Each is named after its definition, so equal ones are shared, and an edit of a policy
//! never changes a set under a packet.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

use super::directory::Owner;
use super::{PodPeer, Selector};
use crate::{Digest, Family, Protocol};

/// A pod's address, with a port in [`Content::NamedPorts`] and zero otherwise.
pub type Member = (IpAddr, u16);

/// Ranges are sorted, and neither overlap nor touch. Other lists are sorted, with no repeats.
#[derive(Debug)]
pub enum Content {
    Addresses(Family, Vec<RangeInclusive<IpAddr>>),
    Ports(Vec<RangeInclusive<u16>>),
    /// The pods that any of these selects.
    Pods(Vec<PodPeer>),
    /// The ports that have one of these names, on the pods of one namespace or of all.
    NamedPorts {
        protocol: Protocol,
        names: Vec<Box<str>>,
        namespace: Option<Box<str>>,
    },
}

#[derive(Debug)]
pub struct Set {
    pub id: Digest,
    pub content: Content,
}

impl PartialEq for Set {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Set {}

impl Hash for Set {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Set {
    pub(super) fn new(content: Content) -> Arc<Self> {
        Arc::new(Self { id: Digest::of(&content), content })
    }

    /// Its members come and go with pods.
    pub(super) fn follows_pods(&self) -> bool {
        matches!(self.content, Content::Pods(_) | Content::NamedPorts { .. })
    }

    pub(super) fn selectors(&self) -> impl Iterator<Item = &Selector> {
        let peers = if let Content::Pods(peers) = &self.content { &peers[..] } else { &[] };
        peers
            .iter()
            .flat_map(|peer| match peer {
                PodPeer::Neighbours { pods, .. } => [Some(pods), None],
                PodPeer::Anywhere { namespaces, pods } => [Some(pods), Some(namespaces)],
            })
            .flatten()
    }

    /// `owner` is the pod that has `ip`. Each kind of set looks at the address, the port or both.
    pub(super) fn contains(&self, (ip, port): Member, owner: Option<&Owner>) -> bool {
        match (&self.content, owner) {
            (Content::Addresses(_, ranges), _) => within(ranges, ip),
            (Content::Ports(ranges), _) => within(ranges, port),
            (Content::Pods(peers), Some(Owner { name, pod, namespace_labels })) => {
                peers.iter().any(|peer| match peer {
                    PodPeer::Neighbours { namespace, pods } => {
                        **namespace == *name.namespace() && pods.matches(&pod.labels)
                    }
                    PodPeer::Anywhere { namespaces, pods } => {
                        namespace_labels.as_ref().is_some_and(|it| namespaces.matches(it)) && pods.matches(&pod.labels)
                    }
                })
            }
            (Content::NamedPorts { protocol, names, namespace }, Some(Owner { name, pod, .. })) => {
                namespace.as_deref().is_none_or(|namespace| namespace == name.namespace())
                    && pod.named_ports.iter().any(|it| (it.1, it.2) == (*protocol, port) && names.contains(&it.0))
            }
            (_, None) => false,
        }
    }
}

fn within<T: Ord>(ranges: &[RangeInclusive<T>], value: T) -> bool {
    ranges.get(ranges.partition_point(|range| *range.end() < value)).is_some_and(|range| range.contains(&value))
}

/// The addresses of a family that are in one of the blocks, and not among that block's exceptions.
pub(super) fn merge_blocks(family: Family, blocks: &[(IpNet, &[IpNet])]) -> Vec<RangeInclusive<IpAddr>> {
    let number = |ip| match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let address = |number: u128| match family {
        Family::V4 => Ipv4Addr::from_bits(number as u32).into(),
        Family::V6 => Ipv6Addr::from_bits(number).into(),
    };
    let numbers = |range: IpNet| number(range.network())..=number(range.broadcast());
    let mut merged = RangeInclusiveSet::<u128>::new();
    for &(range, except) in blocks.iter().filter(|(range, _)| family.has(range.addr())) {
        let holes: RangeInclusiveSet<u128> = family.ranges(except).into_iter().map(numbers).collect();
        merged.extend(holes.gaps(&numbers(range)));
    }
    merged.into_iter().map(|range| address(*range.start())..=address(*range.end())).collect()
}
