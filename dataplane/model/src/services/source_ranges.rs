//! The clients that may use a Service's load balancer addresses.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{LocalNode, Service};
use crate::{Digest, Family};

/// A list of one family. An empty one admits nobody.
///
/// It is compared, hashed and printed by its digest, so each frontend pays the same for a list of any length.
#[derive(Clone)]
pub struct SourceRanges {
    id: Digest,
    ranges: Arc<[IpNet]>,
}

impl SourceRanges {
    pub fn new(ranges: Vec<IpNet>) -> Self {
        let ranges: Arc<[IpNet]> = IpNet::aggregate(&ranges).into();
        Self { id: Digest::of(&ranges), ranges }
    }

    /// `None` if the Service admits every client of the family, or has no load balancer address in it.
    pub(super) fn of(service: &Service, family: Family, node: &LocalNode) -> Option<Self> {
        let mut ranges: Vec<IpNet> = family.ranges(&service.source_ranges);
        let balancers: Vec<IpAddr> = service.load_balancer_ips.iter().copied().filter(|&ip| family.has(ip)).collect();
        if balancers.is_empty() || ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
            return None;
        }
        // A node that holds the balancer's address uses it as the source of its own connections.
        if ranges.iter().any(|range| node.addresses.iter().any(|ip| range.contains(ip))) {
            ranges.extend(balancers.into_iter().map(IpNet::from));
        }
        Some(Self::new(ranges))
    }

    pub fn id(&self) -> Digest {
        self.id
    }

    /// Sorted. No two overlap.
    pub fn ranges(&self) -> &[IpNet] {
        &self.ranges
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&client))
    }
}

impl PartialEq for SourceRanges {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for SourceRanges {}

impl PartialOrd for SourceRanges {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for SourceRanges {
    fn cmp(&self, other: &Self) -> Ordering {
        self.id.cmp(&other.id)
    }
}

impl Hash for SourceRanges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for SourceRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SourceRanges({})", self.id)
    }
}
