//! Finds the prefixes that overlap another. None may have host bits.

use std::collections::BTreeMap;

use ipnet::IpNet;

/// The range, and every wider one that holds it.
pub(super) fn prefixes(range: IpNet) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(range), IpNet::supernet)
}

/// The keys that are narrower than `range`, and in it.
pub(super) fn inside<T>(map: &BTreeMap<IpNet, T>, range: IpNet) -> impl Iterator<Item = IpNet> {
    let held = map.range(range..).map(|(&key, _)| key).take_while(move |key| range.contains(key));
    held.filter(move |&key| key != range)
}
