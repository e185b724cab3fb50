//! The addresses of a pool.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

use crate::{Family, PerFamily};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses(PerFamily<RangeInclusiveSet<u128>>);

impl Addresses {
    pub fn add_range(&mut self, first: IpAddr, last: IpAddr) -> Result<(), &'static str> {
        if Family::of(first) != Family::of(last) {
            return Err("has ends of two families");
        }
        if first > last {
            return Err("ends before it begins");
        }
        self.0[Family::of(first)].insert(Family::number_of(first)..=Family::number_of(last));
        Ok(())
    }

    pub fn add_net(&mut self, net: IpNet) {
        self.0[Family::of(net.addr())].insert(Family::number_of(net.network())..=Family::number_of(net.broadcast()));
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0[Family::of(address)].contains(&Family::number_of(address))
    }

    pub fn has_family(&self, family: Family) -> bool {
        !self.0[family].is_empty()
    }

    /// The lowest address that both have.
    pub fn overlap(&self, other: &Self) -> Option<IpAddr> {
        let first = |family| self.0[family].intersection(&other.0[family]).next().map(|both| *both.start());
        Family::ALL.into_iter().find_map(|family| Some(family.address(first(family)?)))
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> {
        let of_family = |family: Family| {
            self.0[family].iter().map(move |range| family.address(*range.start())..=family.address(*range.end()))
        };
        Family::ALL.into_iter().flat_map(of_family)
    }

    /// In order, from `from` on, those that a Service may get without asking for them.
    pub(super) fn ordinary(&self, from: IpAddr) -> impl Iterator<Item = IpAddr> {
        let family = Family::of(from);
        let numbers = self.0[family].iter().flat_map(move |it| Family::number_of(from).max(*it.start())..=*it.end());
        numbers.map(move |number| family.address(number)).filter(|&address| is_ordinary(address))
    }

    pub(super) fn count_ordinary(&self, family: Family) -> u128 {
        let count = |range: &RangeInclusive<u128>| {
            let (block, odd_ends) = odd_ends(family);
            let up_to = |number: u128, end: u128| number.checked_sub(end).map_or(0, |past| past / block + 1);
            let before = |end| range.start().checked_sub(1).map_or(0, |number| up_to(number, end));
            let odd: u128 = odd_ends.iter().map(|&end| up_to(*range.end(), end) - before(end)).sum();
            (range.end() - range.start()).saturating_add(1) - odd
        };
        self.0[family].iter().map(count).sum()
    }
}

/// The size of a usual subnet, and the places in it that some clients refuse, or that its routers answer for.
fn odd_ends(family: Family) -> (u128, &'static [u128]) {
    match family {
        Family::V4 => (1 << 8, &[0, 255]),
        Family::V6 => (1 << 64, &[0]),
    }
}

pub(super) fn is_ordinary(address: IpAddr) -> bool {
    let (block, odd_ends) = odd_ends(Family::of(address));
    !odd_ends.contains(&(Family::number_of(address) % block))
}

#[test]
fn the_count_is_that_of_the_addresses_that_are_given_out() {
    let ends = ["10.0.0.0", "10.0.0.1", "10.0.0.254", "10.0.0.255", "10.0.1.0", "10.0.3.7"];
    let pairs = ends.iter().flat_map(|first| ends.iter().map(move |last| (*first, *last)));
    for (first, last) in pairs.chain([("fd00::", "fd00::ff"), ("fd00::ffff:ffff:ffff:fffe", "fd00:0:0:1::3")]) {
        let first: IpAddr = first.parse().unwrap();
        let mut addresses = Addresses::default();
        if addresses.add_range(first, last.parse().unwrap()).is_ok() {
            let given = addresses.ordinary(first).count() as u128;
            assert_eq!(addresses.count_ordinary(Family::of(first)), given, "{first}-{last}");
        }
    }
}
