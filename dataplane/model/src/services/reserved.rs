//! The ranges in which an external IP would capture the traffic of a pod or of a ClusterIP.

use std::borrow::Cow;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{LocalNode, Service};

/// Sorted. No two overlap.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Reserved(Vec<IpNet>);

impl Reserved {
    pub fn new(ranges: impl Iterator<Item = IpNet>) -> Self {
        let mut ranges: Vec<IpNet> = IpNet::aggregate(&ranges.collect());
        ranges.sort_unstable();
        Self(ranges)
    }

    pub fn holds(&self, ip: IpAddr) -> bool {
        let place: usize = self.0.partition_point(|range| range.broadcast() < ip);
        self.0.get(place).is_some_and(|range| range.contains(&ip))
    }

    /// The Service without the external IPs that it may not have, and the first of those.
    pub fn screen<'a>(&self, service: &'a Service, node: &LocalNode) -> (Cow<'a, Service>, Option<IpAddr>) {
        // Some clusters take nodes and pods from one range, and a node's address is no pod's.
        let is_refused = |ip: &IpAddr| self.holds(*ip) && !node.addresses.contains(ip);
        let Some(first) = service.external_ips.iter().copied().find(is_refused) else {
            return (Cow::Borrowed(service), None);
        };
        let mut screened: Service = service.clone();
        screened.external_ips.retain(|ip| !is_refused(ip));
        (Cow::Owned(screened), Some(first))
    }
}
