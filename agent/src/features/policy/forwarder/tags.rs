//! Gives each steered address a tag of its own.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use nodeweir_kernel::dns_forwarder::Tag;

/// Conntrack remembers whose a tag was. So an address keeps its `old` tag, and a new one gets the tag that its last
/// bits name if that is free, as it did under the previous agent.
pub fn assign(old: &BTreeMap<IpAddr, Tag>, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, Tag> {
    let mut tags = old.clone();
    tags.retain(|address, _| addresses.contains(address));
    let mut taken: HashSet<(bool, Tag)> = old.iter().map(|(address, &tag)| (address.is_ipv4(), tag)).collect();
    for &address in addresses.iter().filter(|address| !old.contains_key(address)) {
        let first = last_bits(address);
        let mut candidates = (0..Tag::COUNT).map(|step| Tag::new(first.wrapping_add(step)));
        if let Some(tag) = candidates.find(|&tag| taken.insert((address.is_ipv4(), tag))) {
            tags.insert(address, tag);
        }
    }
    tags
}

fn last_bits(address: IpAddr) -> u16 {
    match address {
        IpAddr::V4(address) => address.to_bits() as u16,
        IpAddr::V6(address) => address.to_bits() as u16,
    }
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::seeded;
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn each_address_has_a_tag_of_its_own_and_keeps_it(steps in vec(btree_set((0..4_u8, 252..=255_u8), 0..12), 1..8)) {
            let mut old = BTreeMap::new();
            for step in steps {
                let addresses = BTreeSet::from_iter(step.into_iter().map(|(net, host)| IpAddr::from([10, net, 255, host])));
                let new = assign(&old, &addresses);
                prop_assert!(new.keys().eq(&addresses));
                prop_assert_eq!(HashSet::<&Tag>::from_iter(new.values()).len(), addresses.len());
                prop_assert!(new.iter().all(|(address, tag)| old.get(address).is_none_or(|old| old == tag)));
                old = new;
            }
        }
    }
}
