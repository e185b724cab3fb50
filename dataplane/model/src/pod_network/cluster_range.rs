//! Chooses the cluster's pod ranges, which an encrypting node guards before it knows the Nodes in them.

use std::net::IpAddr;

use ipnet::IpNet;

use super::peers::Peer;
use crate::Family;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterRange {
    pub range: IpNet,
    /// Who states it, for people.
    pub source: String,
}

/// The range of the family of `own_range`, which is one of the pod ranges of `own`.
///
/// A `given` range is trusted. What was `found` in the cluster may be out of date or too wide, and a guard
/// for it would then drop other traffic. So it must hold this Node's pods, but not its addresses nor any Service's.
pub fn cluster_range<'a>(
    own: &Peer,
    own_range: IpNet,
    given: &'a [ClusterRange],
    found: &'a [ClusterRange],
    service_ranges: &[IpNet],
) -> Option<&'a ClusterRange> {
    let family: Family = Family::of(own_range.addr());
    let is_plausible = |ClusterRange { range, .. }: &&ClusterRange| {
        let overlaps = |other: &IpNet| range.contains(other) || other.contains(range);
        range.contains(&own_range)
            && !own.addresses.iter().any(|ip: &IpAddr| range.contains(ip))
            && !service_ranges.iter().any(overlaps)
    };
    given.iter().find(|it| family.has(it.range.addr())).or_else(|| found.iter().find(is_plausible))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    fn range() -> impl Strategy<Value = IpNet> {
        (0..4_u8, 13..18_u8).prop_map(|(second, bits)| IpNet::new([10, second, 0, 0].into(), bits).unwrap().trunc())
    }

    fn stated() -> impl Strategy<Value = ClusterRange> {
        range().prop_map(|range| ClusterRange { range, source: String::new() })
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_range_that_was_found_guards_this_nodes_pods_and_nothing_that_is_known_to_be_no_pod(
            given in vec(stated(), 0..2),
            found in vec(stated(), 0..4),
            services in vec(range(), 0..2),
            second in 0..6_u8,
        ) {
            let address = IpAddr::from([10, second, 0, 1]);
            let own = Peer { addresses: vec![address], ..Peer::default() };
            let pods: IpNet = "10.1.0.0/24".parse().unwrap();
            let harms = |range: IpNet| {
                let is_apart = |it: &IpNet| it.broadcast() < range.network() || range.broadcast() < it.network();
                range.contains(&address) || !services.iter().all(is_apart)
            };
            let good = found.iter().find(|it| it.range.contains(&pods) && !harms(it.range));
            prop_assert_eq!(cluster_range(&own, pods, &given, &found, &services), given.first().or(good));
            prop_assert_eq!(cluster_range(&own, "fd00::/64".parse().unwrap(), &given, &found, &services), None);
        }
    }
}
