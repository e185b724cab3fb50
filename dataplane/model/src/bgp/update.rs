//! Writes UPDATE messages. Each has as many prefixes as fit.

use std::net::IpAddr;

use ipnet::IpNet;

use super::framing::{self, HEADER, Kind, LONGEST, UNICAST, afi};
use super::open::in_two_bytes;
use super::routes::{Attributes, Community, Preference};
use crate::Family;

const OPTIONAL: u8 = 0x80;
const TRANSITIVE: u8 = 0x40;
const EXTENDED_LENGTH: u8 = 0x10;

/// Each attribute's flags and type.
const ORIGIN: [u8; 2] = [TRANSITIVE, 1];
const AS_PATH: [u8; 2] = [TRANSITIVE, 2];
const NEXT_HOP: [u8; 2] = [TRANSITIVE, 3];
const LOCAL_PREF: [u8; 2] = [TRANSITIVE, 5];
const COMMUNITIES: [u8; 2] = [OPTIONAL | TRANSITIVE, 8];
const MP_REACH_NLRI: [u8; 2] = [OPTIONAL, 14];
const MP_UNREACH_NLRI: [u8; 2] = [OPTIONAL, 15];
const AS4_PATH: [u8; 2] = [OPTIONAL | TRANSITIVE, 17];
const LARGE_COMMUNITIES: [u8; 2] = [OPTIONAL | TRANSITIVE, 32];

const IGP: u8 = 0;
const AS_SEQUENCE: u8 = 2;
const DEFAULT_LOCAL_PREF: u32 = 100;
/// The header, the two lengths, and MP_REACH_NLRI with its longest next hop.
const OVERHEAD: usize = HEADER + 4 + 41;

/// How this session's routes say where they come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// In iBGP the path is empty.
    Internal,
    External(u32),
    /// The router knows only AS numbers of two bytes.
    ExternalInTwoBytes(u32),
}

/// The prefixes are of one family.
pub fn announce(prefixes: &[IpNet], attributes: &Attributes, next_hop: IpAddr, origin: Origin, out: &mut Vec<u8>) {
    let Some(family) = prefixes.first().map(|prefix| Family::of(prefix.addr())) else { return };
    let common = common_attributes(attributes, next_hop, origin);
    for reachable in pack(prefixes, LONGEST - OVERHEAD - common.len()) {
        let IpAddr::V6(next_hop) = next_hop else {
            write(&[], &common, &reachable, out);
            continue;
        };
        // Routers look for a link-local address after the global one, which an unnumbered link lacks (RFC 2545).
        let next_hop = next_hop.octets().repeat(if next_hop.is_unicast_link_local() { 2 } else { 1 });
        let value = [&afi(family)[..], &[UNICAST, next_hop.len() as u8], &next_hop, &[0], &reachable].concat();
        // It must come first (RFC 7606).
        write(&[], &[attribute(MP_REACH_NLRI, &value), common.clone()].concat(), &[], out);
    }
}

pub fn withdraw(family: Family, prefixes: &[IpNet], out: &mut Vec<u8>) {
    for withdrawn in pack(prefixes, LONGEST - OVERHEAD) {
        write_withdrawal(family, &withdrawn, out);
    }
}

/// Tells the router that it has all routes of the family, so it drops what is left of an earlier session's.
pub fn end_of_rib(family: Family, out: &mut Vec<u8>) {
    write_withdrawal(family, &[], out);
}

fn write_withdrawal(family: Family, withdrawn: &[u8], out: &mut Vec<u8>) {
    match family {
        Family::V4 => write(withdrawn, &[], &[], out),
        Family::V6 => {
            let value = [&afi(family)[..], &[UNICAST], withdrawn].concat();
            write(&[], &attribute(MP_UNREACH_NLRI, &value), &[], out);
        }
    }
}

fn write(withdrawn: &[u8], attributes: &[u8], reachable: &[u8], out: &mut Vec<u8>) {
    let length = |part: &[u8]| (part.len() as u16).to_be_bytes();
    let body = [&length(withdrawn), withdrawn, &length(attributes), attributes, reachable].concat();
    framing::write(Kind::Update, &body, out);
}

/// All but MP_REACH_NLRI, in the order of their types.
fn common_attributes(attributes: &Attributes, next_hop: IpAddr, origin: Origin) -> Vec<u8> {
    let usual = attributes.local_pref.unwrap_or(DEFAULT_LOCAL_PREF);
    // The path's length is all that a router of another AS compares by default.
    let (path_length, local_pref) = match attributes.preference {
        Preference::Usual => (1, usual),
        Preference::Fallback => (3, usual / 2),
        Preference::LastResort => (5, 0),
    };
    let path = |asn: &[u8]| [&[AS_SEQUENCE, path_length], &asn.repeat(path_length.into())[..]].concat();
    let mut communities = attributes.communities.clone();
    communities.extend((attributes.preference == Preference::LastResort).then_some(Community::GRACEFUL_SHUTDOWN));
    let mut standard = Vec::new();
    let mut large = Vec::new();
    for community in communities {
        match community {
            Community::Standard(parts) => standard.extend(parts.into_iter().flat_map(u16::to_be_bytes)),
            Community::Large(parts) => large.extend(parts.into_iter().flat_map(u32::to_be_bytes)),
        }
    }

    let mut all = attribute(ORIGIN, &[IGP]);
    all.extend(match origin {
        Origin::Internal => attribute(AS_PATH, &[]),
        Origin::External(asn) => attribute(AS_PATH, &path(&asn.to_be_bytes())),
        Origin::ExternalInTwoBytes(asn) => attribute(AS_PATH, &path(&in_two_bytes(asn))),
    });
    if let IpAddr::V4(next_hop) = next_hop {
        all.extend(attribute(NEXT_HOP, &next_hop.octets()));
    }
    if origin == Origin::Internal {
        all.extend(attribute(LOCAL_PREF, &local_pref.to_be_bytes()));
    }
    if !standard.is_empty() {
        all.extend(attribute(COMMUNITIES, &standard));
    }
    if let Origin::ExternalInTwoBytes(asn @ 0x1_0000..) = origin {
        all.extend(attribute(AS4_PATH, &path(&asn.to_be_bytes())));
    }
    if !large.is_empty() {
        all.extend(attribute(LARGE_COMMUNITIES, &large));
    }
    all
}

fn attribute([flags, kind]: [u8; 2], value: &[u8]) -> Vec<u8> {
    match (value.len() as u16).to_be_bytes() {
        [0, length] => [&[flags, kind, length], value].concat(),
        [high, low] => [&[flags | EXTENDED_LENGTH, kind, high, low], value].concat(),
    }
}

/// Encodes the prefixes, in parts of at most `room` bytes.
fn pack(prefixes: &[IpNet], room: usize) -> Vec<Vec<u8>> {
    let mut parts = Vec::<Vec<u8>>::new();
    for prefix in prefixes {
        let mut encoded = vec![prefix.prefix_len()];
        match prefix.network() {
            IpAddr::V4(network) => encoded.extend(network.octets()),
            IpAddr::V6(network) => encoded.extend(network.octets()),
        }
        encoded.truncate(1 + usize::from(prefix.prefix_len().div_ceil(8)));
        match parts.last_mut() {
            Some(part) if part.len() + encoded.len() <= room => part.extend(encoded),
            _ => parts.push(encoded),
        }
    }
    parts
}
