//! A quick hash that every version must compute the same.

use std::net::IpAddr;

use crate::Family;

/// One step of SplitMix64.
pub fn mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub fn mix_address(salt: u64, ip: IpAddr) -> u64 {
    let bits = Family::number_of(ip);
    mix(mix(mix(salt) ^ (bits >> 64) as u64) ^ bits as u64)
}
