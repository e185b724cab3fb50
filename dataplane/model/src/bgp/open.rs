//! The message with which each end introduces itself, and its capabilities (RFC 5492).

use std::net::Ipv4Addr;

use super::framing::{UNICAST, afi, family_of};
use super::notification::Notification;
use crate::{Family, PerFamily};

const VERSION: u8 = 4;
/// It stands for a four-byte AS number in a field of two (RFC 6793).
const AS_TRANS: u16 = 23456;
const CAPABILITIES: u8 = 2;
/// In place of the first parameter's type, it says that lengths have two bytes (RFC 9072).
const EXTENDED_PARAMETERS: u8 = 255;

const MULTIPROTOCOL: u8 = 1;
const ROUTE_REFRESH: u8 = 2;
const EXTENDED_NEXT_HOP: u8 = 5;
const GRACEFUL_RESTART: u8 = 64;
const FOUR_BYTE_ASN: u8 = 65;

/// An entry of the capability for extended next hops: IPv4, unicast, over IPv6.
const V4_OVER_V6: [u8; 6] = [0, 1, 0, UNICAST, 0, 2];
const HAS_RESTARTED: u16 = 0x8000;
const LONGEST_RESTART: u16 = 0x0fff;
const KEEPS_FORWARDING: u8 = 0x80;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub identifier: Ipv4Addr,
    pub families: PerFamily<bool>,
    pub has_four_byte_asns: bool,
    pub has_extended_next_hops: bool,
    pub restart: Option<Restart>,
}

/// RFC 4724.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    pub seconds: u16,
    pub has_restarted: bool,
}

pub fn in_two_bytes(asn: u32) -> [u8; 2] {
    u16::try_from(asn).unwrap_or(AS_TRANS).to_be_bytes()
}

impl Open {
    pub fn body(&self) -> Vec<u8> {
        let families = || Family::ALL.into_iter().filter(|&family| self.families[family]).map(afi);
        let mut capabilities = Vec::<u8>::new();
        let mut add = |code: u8, value: &[u8]| capabilities.extend([code, value.len() as u8].iter().chain(value));
        for [high, low] in families() {
            add(MULTIPROTOCOL, &[high, low, 0, UNICAST]);
        }
        add(ROUTE_REFRESH, &[]);
        if self.has_extended_next_hops {
            add(EXTENDED_NEXT_HOP, &V4_OVER_V6);
        }
        if let Some(Restart { seconds, has_restarted }) = self.restart {
            let flags = if has_restarted { HAS_RESTARTED } else { 0 };
            let time = (flags | seconds.min(LONGEST_RESTART)).to_be_bytes();
            let kept = families().flat_map(|[high, low]| [high, low, UNICAST, KEEPS_FORWARDING]);
            add(GRACEFUL_RESTART, &Vec::from_iter(time.into_iter().chain(kept)));
        }
        if self.has_four_byte_asns {
            add(FOUR_BYTE_ASN, &self.asn.to_be_bytes());
        }
        let length = capabilities.len() as u8;
        let mut body = vec![VERSION];
        body.extend(in_two_bytes(self.asn));
        body.extend(self.hold_seconds.to_be_bytes());
        body.extend(self.identifier.octets());
        body.extend([length + 2, CAPABILITIES, length]);
        body.extend(capabilities);
        body
    }

    pub fn read(mut body: &[u8]) -> Result<Self, Notification> {
        if take(&mut body)? != [VERSION] {
            return Err(Notification::UNSUPPORTED_VERSION.with(&[0, VERSION]));
        }
        let mut open = Self {
            asn: u16::from_be_bytes(take(&mut body)?).into(),
            hold_seconds: u16::from_be_bytes(take(&mut body)?),
            identifier: take::<4>(&mut body)?.into(),
            families: PerFamily::default(),
            has_four_byte_asns: false,
            has_extended_next_hops: false,
            restart: None,
        };
        let capabilities = capabilities(body)?;
        // A router that names no family speaks IPv4.
        open.families[Family::V4] = capabilities.iter().all(|&(code, _)| code != MULTIPROTOCOL);
        for (code, value) in capabilities {
            open.note_capability(code, value);
        }
        Ok(open)
    }

    /// Those that we do not know are skipped.
    fn note_capability(&mut self, code: u8, value: &[u8]) {
        match (code, value) {
            (MULTIPROTOCOL, &[high, low, _, UNICAST]) => {
                if let Some(family) = family_of([high, low]) {
                    self.families[family] = true;
                }
            }
            (EXTENDED_NEXT_HOP, _) => self.has_extended_next_hops |= value.as_chunks().0.contains(&V4_OVER_V6),
            (GRACEFUL_RESTART, &[high, low, ..]) => {
                let time = u16::from_be_bytes([high, low]);
                let has_restarted = time & HAS_RESTARTED != 0;
                self.restart = Some(Restart { seconds: time & LONGEST_RESTART, has_restarted });
            }
            (FOUR_BYTE_ASN, &[a, b, c, d]) => {
                self.asn = u32::from_be_bytes([a, b, c, d]);
                self.has_four_byte_asns = true;
            }
            _ => {}
        }
    }
}

/// Each code with its value. `bytes` begins with the length of the optional parameters.
fn capabilities(mut bytes: &[u8]) -> Result<Vec<(u8, &[u8])>, Notification> {
    let mut take_parameter: for<'a> fn(&mut &'a [u8]) -> Result<&'a [u8], Notification> = take_value::<1>;
    if let [1..=u8::MAX, EXTENDED_PARAMETERS, rest @ ..] = bytes {
        bytes = rest;
        take_parameter = take_value::<2>;
    }
    let mut parameters = take_parameter(&mut bytes)?;
    let mut found = Vec::new();
    while let Some(&kind) = parameters.split_off_first() {
        let mut parameter = take_parameter(&mut parameters)?;
        if kind != CAPABILITIES {
            return Err(Notification::UNSUPPORTED_PARAMETER);
        }
        while let Some(&code) = parameter.split_off_first() {
            found.push((code, take_value::<1>(&mut parameter)?));
        }
    }
    Ok(found)
}

fn take<const COUNT: usize>(bytes: &mut &[u8]) -> Result<[u8; COUNT], Notification> {
    bytes.split_off(..COUNT).and_then(|taken| taken.try_into().ok()).ok_or(Notification::MALFORMED_OPEN)
}

/// Takes a length of `WIDTH` bytes, and then as many bytes as that says.
fn take_value<'a, const WIDTH: usize>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Notification> {
    let length = take::<WIDTH>(bytes)?.into_iter().fold(0, |length, byte| length << 8 | usize::from(byte));
    bytes.split_off(..length).ok_or(Notification::MALFORMED_OPEN)
}
