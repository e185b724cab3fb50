//! A packet as a firewall sees it, and the conditions that rules put on it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::{Family, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Input,
    Forward,
}

impl Hook {
    /// The name of its chain in iptables.
    pub fn built_in(self) -> &'static str {
        if self == Self::Input { "INPUT" } else { "FORWARD" }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    pub index: u32,
}

/// An address is `None` where we cannot tell which one a real packet would have.
#[derive(Clone, Debug)]
pub struct Packet {
    pub hook: Hook,
    pub family: Family,
    pub arrives_on: Interface,
    pub leaves_on: Interface,
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    pub mark: u32,
    pub is_established: bool,
    pub is_translated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    ArrivesOn,
    ArrivalIndex,
    LeavesOn,
    Family,
    Source,
    Destination,
    /// Whether the destination is local, as an `RTN_` number.
    DestinationType,
    Protocol,
    SourcePort,
    Port,
    Mark,
    /// The state bits of iptables' conntrack match. The lowest four are those of nftables too.
    State,
    /// conntrack's status bits.
    Status,
}

impl Field {
    pub const ESTABLISHED: u32 = 1 << 1;
    pub const RELATED: u32 = 1 << 2;
    const NEW: u32 = 1 << 3;
    const STATE_DNAT: u32 = 1 << 7;
    const STATUS_DNAT: u32 = 1 << 5;
}

impl Packet {
    /// The field in the bytes that the kernel compares.
    fn bytes(&self, field: Field) -> Option<Vec<u8>> {
        let octets = |ip: IpAddr| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let number = |number: u32| number.to_ne_bytes().to_vec();
        let if_translated = |bit| if self.is_translated { bit } else { 0 };
        let state = if self.is_established { Field::ESTABLISHED } else { Field::NEW };
        Some(match field {
            Field::ArrivesOn => self.arrives_on.name.clone().into(),
            Field::ArrivalIndex => number(self.arrives_on.index),
            Field::LeavesOn => self.leaves_on.name.clone().into(),
            Field::Family => vec![if self.family == Family::V4 { 2 } else { 10 }],
            Field::Source => octets(self.source?),
            Field::Destination => octets(self.destination?),
            Field::DestinationType => number(if self.hook == Hook::Input { 2 } else { 1 }),
            Field::Protocol => vec![self.protocol.number()],
            Field::SourcePort => 50_000_u16.to_be_bytes().into(),
            Field::Port => self.port.to_be_bytes().into(),
            Field::Mark => number(self.mark),
            Field::State => number(state | if_translated(Field::STATE_DNAT)),
            Field::Status => number(if_translated(Field::STATUS_DNAT)),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The field's bits under `mask` are in one of the `ranges`, or in none if `wanted` is false.
    Compare { field: Field, mask: u128, ranges: Vec<RangeInclusive<u128>>, wanted: bool },
    /// A match that we cannot read.
    Unknown,
}

impl Condition {
    /// Up to 16 bytes as a number that orders as they do. Shorter ones are padded on the right.
    pub fn number(bytes: &[u8]) -> u128 {
        u128::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
    }

    pub fn masked(field: Field, mask: &[u8], value: &[u8]) -> Self {
        let mask = Self::number(mask);
        let value = Self::number(value);
        Self::Compare { field, mask, ranges: vec![value & mask..=value & mask], wanted: true }
    }

    /// The field starts with these bytes.
    pub fn equals(field: Field, value: &[u8]) -> Self {
        Self::masked(field, &vec![u8::MAX; value.len()], value)
    }

    pub fn any_bit(field: Field, bits: u32) -> Self {
        Self::masked(field, &bits.to_ne_bytes(), &[]).inverted()
    }

    /// Each range is given by its first and its last value.
    pub fn within<const N: usize>(field: Field, ranges: impl IntoIterator<Item = [[u8; N]; 2]>) -> Self {
        let ranges = ranges.into_iter().map(|[first, last]| Self::number(&first)..=Self::number(&last)).collect();
        Self::Compare { field, mask: Self::number(&[u8::MAX; N]), ranges, wanted: true }
    }

    /// The opposite, as `!` asks for in iptables.
    pub fn inverted(mut self) -> Self {
        if let Self::Compare { wanted, .. } = &mut self {
            *wanted = !*wanted;
        }
        self
    }

    pub fn inverted_if(self, is_inverted: bool) -> Self {
        if is_inverted { self.inverted() } else { self }
    }

    /// `None` if we cannot tell.
    pub(super) fn holds_for(&self, packet: &Packet) -> Option<bool> {
        let Self::Compare { field, mask, ranges, wanted } = self else { return None };
        let value = Self::number(&packet.bytes(*field)?) & mask;
        Some(ranges.iter().any(|range| range.contains(&value)) == *wanted)
    }
}
