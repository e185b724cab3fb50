//! The sets that rules match. Each is named after its definition, so equal ones are shared, and an edit of a policy
//! never changes a set under a packet.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

use super::aliases::{Aliases, Needs};
use super::{DomainPatterns, PodPeer};
use crate::directory::Selector;
use crate::{Digest, Family, PerFamily, Protocol};

/// A pod's address, with a port in [`Content::NamedPorts`] and zero otherwise.
pub type Member = (IpAddr, u16);

/// Ranges are sorted, and neither overlap nor touch. Other lists are sorted, with no repeats.
#[derive(Clone, Debug)]
pub enum Content {
    /// As the policy has them. [`Set::address_ranges`] gives what the kernel must hold.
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
    /// Each local pod's address, paired with the addresses that it has learnt for these names.
    Names(DomainPatterns),
}

#[derive(Debug)]
pub struct Set {
    pub id: Digest,
    pub content: Content,
    /// Only in a set of addresses that they may change.
    aliases: Option<(Needs, Arc<Aliases>)>,
    /// It holds no address that several pods list.
    pub(super) excludes_contested: bool,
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
        Arc::new(Self { id: Digest::of(&content), content, aliases: None, excludes_contested: false })
    }

    /// No rule shares this set, since a pod leaves it for a moment when its labels change.
    pub(super) fn known_pods() -> Arc<Self> {
        let content =
            Content::Pods(vec![PodPeer::Anywhere { namespaces: Selector::default(), pods: Selector::default() }]);
        Arc::new(Self { id: Digest::of(&"known pods"), content, aliases: None, excludes_contested: true })
    }

    /// The ranges may overlap, and come in any order.
    pub(super) fn of_addresses(family: Family, ranges: impl Iterator<Item = RangeInclusive<IpAddr>>) -> Arc<Self> {
        let numbers = ranges.map(|it| Family::number_of(*it.start())..=Family::number_of(*it.end())).collect();
        Self::new(Content::Addresses(family, addresses(family, numbers)))
    }

    pub fn patterns(&self) -> Option<&DomainPatterns> {
        if let Content::Names(patterns) = &self.content { Some(patterns) } else { None }
    }

    /// This set with each gateway treated as its Node, or `None` if that makes no difference.
    pub(super) fn with_aliases(&self, needs: Needs, aliases: &PerFamily<Arc<Aliases>>) -> Option<Arc<Self>> {
        let Content::Addresses(family, ranges) = &self.content else { return None };
        let aliases = Some(&aliases[*family]).filter(|it| it.most_exceptions(needs, ranges) > 0)?;
        let id = Digest::of(&(self.id, needs, aliases.id));
        Some(Arc::new(Self { id, content: self.content.clone(), aliases: Some((needs, aliases.clone())), ..*self }))
    }

    /// Empty unless this is a set of addresses.
    pub fn address_ranges(&self) -> Vec<RangeInclusive<IpAddr>> {
        let Content::Addresses(family, ranges) = &self.content else { return Vec::new() };
        let Some((_, aliases)) = &self.aliases else { return ranges.clone() };
        let mut numbers: RangeInclusiveSet<_> =
            ranges.iter().map(|it| Family::number_of(*it.start())..=Family::number_of(*it.end())).collect();
        for &gateway in aliases.gateways() {
            let alone = Family::number_of(gateway)..=Family::number_of(gateway);
            if self.has_address(ranges, gateway) { numbers.insert(alone) } else { numbers.remove(alone) }
        }
        addresses(*family, numbers)
    }

    /// At least the length of [`address_ranges`](Self::address_ranges), which is costly to build.
    pub(super) fn most_address_ranges(&self) -> usize {
        let Content::Addresses(_, ranges) = &self.content else { return 0 };
        ranges.len() + self.aliases.as_ref().map_or(0, |(needs, it)| it.most_exceptions(*needs, ranges))
    }

    /// `ranges` are this set's own.
    pub(super) fn has_address(&self, ranges: &[RangeInclusive<IpAddr>], ip: IpAddr) -> bool {
        match &self.aliases {
            Some((needs, aliases)) => aliases.matches(*needs, ip, |ip| within(ranges, ip)),
            None => within(ranges, ip),
        }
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
}

pub(super) fn within<T: Ord>(ranges: &[RangeInclusive<T>], value: T) -> bool {
    ranges.get(ranges.partition_point(|range| *range.end() < value)).is_some_and(|range| range.contains(&value))
}

/// The addresses of a family that are in one of the blocks, and not among that block's exceptions.
pub(super) fn merge_blocks(family: Family, blocks: &[(IpNet, &[IpNet])]) -> Vec<RangeInclusive<IpAddr>> {
    let numbers = |range: IpNet| Family::number_of(range.network())..=Family::number_of(range.broadcast());
    let mut merged = RangeInclusiveSet::<u128>::new();
    for &(range, except) in blocks.iter().filter(|(range, _)| family.has(range.addr())) {
        let holes: RangeInclusiveSet<u128> = family.ranges(except).into_iter().map(numbers).collect();
        merged.extend(holes.gaps(&numbers(range)));
    }
    addresses(family, merged)
}

pub(super) fn following(ip: IpAddr) -> Option<IpAddr> {
    match ip {
        IpAddr::V4(ip) => Some(Ipv4Addr::from_bits(ip.to_bits().checked_add(1)?).into()),
        IpAddr::V6(ip) => Some(Ipv6Addr::from_bits(ip.to_bits().checked_add(1)?).into()),
    }
}

fn addresses(family: Family, numbers: RangeInclusiveSet<u128>) -> Vec<RangeInclusive<IpAddr>> {
    numbers.into_iter().map(|range| family.address(*range.start())..=family.address(*range.end())).collect()
}
