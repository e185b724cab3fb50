//! The addresses of one range, and the order in which they are handed out.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;

/// A range's first address is unused, its second is the gateway, and IPv4's last is unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pool(IpNet);

impl TryFrom<String> for Pool {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().parse::<IpNet>() {
            Ok(range) => Self::try_from(range),
            Err(_) => Err(format!("{text:?} is not a range such as 10.244.1.0/24")),
        }
    }
}

impl TryFrom<IpNet> for Pool {
    type Error = String;

    fn try_from(range: IpNet) -> Result<Self, String> {
        let first = range.network();
        if range.prefix_len() + 2 > range.max_prefix_len() {
            Err(format!("range {range} is too small for a gateway and a pod"))
        } else if first.is_unspecified() || first.is_loopback() || first.is_multicast() {
            Err(format!("range {range} does not hold addresses that a pod can have"))
        } else {
            Ok(Self(range.trunc()))
        }
    }
}

impl Pool {
    pub fn range(self) -> IpNet {
        self.0
    }

    pub fn gateway(self) -> IpAddr {
        self.address(bits(self.0.network()) + 1)
    }

    pub fn pod_addresses(self) -> RangeInclusive<IpAddr> {
        let last = bits(self.0.broadcast()) - u128::from(self.0.addr().is_ipv4());
        self.address(bits(self.gateway()) + 1)..=self.address(last)
    }

    /// The number of its pod addresses.
    pub fn size(self) -> u128 {
        bits(*self.pod_addresses().end()) - bits(self.gateway())
    }

    /// Yields every pod address once, starting after `cursor` and wrapping around. The `freed` addresses come last, in
    /// the given order.
    pub fn candidates(self, cursor: Option<IpAddr>, freed: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
        let first = bits(*self.pod_addresses().start());
        let last = bits(*self.pod_addresses().end());
        let holds = move |ip: &IpAddr| self.0.contains(ip) && (first..=last).contains(&bits(*ip));
        let cursor = cursor.filter(holds).map_or(last, bits);
        let round = (cursor..=last).skip(1).chain(first..=cursor).map(move |bits| self.address(bits));
        round.filter(|ip| !freed.contains(ip)).chain(freed.iter().copied().filter(holds))
    }

    fn address(self, bits: u128) -> IpAddr {
        match self.0 {
            IpNet::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
        }
    }
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::Family;
    use crate::arbitrary::{ip, seeded};

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn each_pod_address_comes_once_and_the_freed_come_last(
            family in prop::sample::select(&Family::ALL[..]),
            bits in 2..6_u8,
            cursor in prop::option::of(0..40_u8),
            freed in prop::collection::btree_set(0..40_u8, 0..6),
        ) {
            let address = |host| ip(family, 244, host);
            let pool = Pool::try_from(IpNet::new_assert(address(0), IpNet::from(address(0)).prefix_len() - bits)).unwrap();
            let freed: Vec<_> = freed.into_iter().rev().map(address).collect();
            let order: Vec<_> = pool.candidates(cursor.map(address), &freed).collect();

            let all: BTreeSet<_> = (2..(1 << bits) - u8::from(family == Family::V4)).map(address).collect();
            prop_assert_eq!([order.len(), pool.size() as usize], [all.len(); 2]);
            prop_assert_eq!(&order.iter().copied().collect::<BTreeSet<_>>(), &all);
            prop_assert!(order.ends_with(&freed.iter().copied().filter(|ip| all.contains(ip)).collect::<Vec<_>>()));
        }
    }
}
