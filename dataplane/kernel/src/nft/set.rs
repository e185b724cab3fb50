//! Sets, maps and their elements.

use std::time::Duration;

use ipnet::IpNet;
use nodeweir_model::Family;

use super::{Value, Verdict};

/// One part of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    SourcePort,
    /// `Client`, `Server` and `ServerPort` come from conntrack, after DNAT, and are the same in both directions.
    Client,
    Server,
    ServerPort,
    /// From conntrack too, so for an ICMP error it is the protocol that the error is about.
    ConnectionProtocol,
    /// A number from `from` to `from + count - 1`, at random.
    Number {
        from: u32,
        count: u32,
    },
}

impl Field {
    /// A constant, in the one form that `nft` can print inside a key.
    pub const fn constant(number: u32) -> Self {
        Self::Number { from: number, count: 1 }
    }

    pub(super) fn length(self, family: Family) -> u32 {
        match (self, family) {
            (Self::Source | Self::Destination | Self::Client | Self::Server, Family::V6) => 16,
            (Self::Source | Self::Destination | Self::Client | Self::Server | Self::Number { .. }, _) => 4,
            (Self::Protocol | Self::ConnectionProtocol, _) => 1,
            (Self::Port | Self::SourcePort | Self::ServerPort, _) => 2,
        }
    }

    /// The id of the type in `nft`.
    fn type_id(self, family: Family) -> u32 {
        match (self, family) {
            (Self::Number { .. }, _) => 4,
            (Self::Source | Self::Destination | Self::Client | Self::Server, Family::V4) => 7,
            (Self::Source | Self::Destination | Self::Client | Self::Server, Family::V6) => 8,
            (Self::Protocol | Self::ConnectionProtocol, _) => 12,
            (Self::Port | Self::SourcePort | Self::ServerPort, _) => 13,
        }
    }

    /// The expression as `nft` stores it for `typeof`.
    fn description(self, family: Family) -> Vec<u8> {
        const PAYLOAD: u32 = 7;
        const META: u32 = 9;
        const NUMGEN: u32 = 23;
        let (kind, parameters): (u32, &[u32]) = match (self, family) {
            (Self::Source | Self::Client, Family::V4) => (PAYLOAD, &[12, 11]),
            (Self::Source | Self::Client, Family::V6) => (PAYLOAD, &[13, 8]),
            (Self::Destination | Self::Server, Family::V4) => (PAYLOAD, &[12, 12]),
            (Self::Destination | Self::Server, Family::V6) => (PAYLOAD, &[13, 9]),
            (Self::Port | Self::ServerPort, _) => (PAYLOAD, &[11, 2]),
            (Self::SourcePort, _) => (PAYLOAD, &[11, 1]),
            (Self::Protocol | Self::ConnectionProtocol, _) => (META, &[16]),
            (Self::Number { .. }, _) => (NUMGEN, &[1, 1, 0]),
        };
        expression(kind, parameters.iter().map(|parameter| parameter.to_ne_bytes().to_vec()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Keys,
    Ranges,
    /// A dynamic set: rules add its keys, which then expire.
    Records,
    /// Keys that we add, each with its own timeout.
    Expiring,
    Verdicts,
    Endpoints,
}

#[derive(Clone, Copy, Debug)]
pub struct Set<'a> {
    pub name: &'a str,
    pub key: &'static [Field],
    pub holds: Holds,
    /// The maximum number of elements. Except in a dynamic set, the kernel allocates room for all of them at once.
    pub limit: Option<u32>,
}

pub(super) const ENDPOINT: &[Field] = &[Field::Destination, Field::Port];

pub(super) fn type_id(fields: &[Field], family: Family) -> u32 {
    fields.iter().fold(0, |id, field| id << 6 | field.type_id(family))
}

pub(super) fn length(fields: &[Field], family: Family) -> u32 {
    match fields {
        [only] => only.length(family),
        _ => fields.iter().map(|field| field.length(family).next_multiple_of(4)).sum(),
    }
}

impl<'a> Set<'a> {
    pub const fn new(name: &'a str, key: &'static [Field], holds: Holds) -> Self {
        Self { name, key, holds, limit: None }
    }

    /// Gives a set that starts with `count` elements a fixed size, with room to double, because resizing would take
    /// most of the kernel's load time. A commit that exceeds the size fails.
    pub fn with_room_for(self, count: usize) -> Self {
        Self { limit: u32::try_from((2 * count).next_power_of_two()).ok(), ..self }
    }

    /// Without this userdata, anyone's `nft list ruleset` on the node aborts at a key that holds a number.
    /// nft 1.0.6 also does if such a key has more than four parts.
    pub(super) fn userdata(&self, family: Family) -> Option<Vec<u8>> {
        const CONCATENATION: u32 = 13;
        let describe = |fields: &[Field]| expression(CONCATENATION, fields.iter().map(|f| f.description(family)));
        let (key_order, key) = (tagged(0, &[0; 4]), tagged(3, &describe(self.key)));
        let userdata = match self.holds {
            Holds::Endpoints => {
                [key_order, tagged(1, &[0; 4]), key, tagged(4, &describe(ENDPOINT)), tagged(6, &[0; 4])].concat()
            }
            _ => [key_order, key].concat(),
        };
        self.key.iter().any(|field| matches!(field, Field::Number { .. })).then_some(userdata)
    }
}

fn expression(kind: u32, parts: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let parts: Vec<u8> = (0..).zip(parts).flat_map(|(index, part)| tagged(index, &part)).collect();
    [tagged(0, &kind.to_ne_bytes()), tagged(1, &parts)].concat()
}

pub(super) fn tagged(tag: u8, value: &[u8]) -> Vec<u8> {
    [&[tag, value.len() as u8], value].concat()
}

#[derive(Clone, Debug)]
pub enum Data {
    None,
    RangeEnd,
    Verdict(Verdict),
    Value(Value),
    /// For [`Holds::Expiring`]. `nft` does not show the `note`, and one that is too long for the kernel is left out.
    Timeout {
        after: Duration,
        note: Option<Box<str>>,
    },
}

/// The tag of a note in an element's userdata. `nft` has the lowest tags, and skips the others.
pub(super) const NOTE: u8 = 119;
pub(super) const LONGEST_NOTE: usize = 252;

#[derive(Clone, Debug)]
pub struct Element {
    pub key: Value,
    pub data: Data,
}

impl Element {
    pub fn key(key: Value) -> Self {
        Self { key, data: Data::None }
    }

    /// The elements of a [`Holds::Ranges`] set of addresses.
    pub fn ranges(ranges: Vec<IpNet>) -> impl Iterator<Item = Self> {
        IpNet::aggregate(&ranges).into_iter().flat_map(|range| Self::range(range.network(), range.broadcast()))
    }

    /// One range of a [`Holds::Ranges`] set. It must overlap no other.
    pub fn range(first: impl Into<Value>, last: impl Into<Value>) -> impl Iterator<Item = Self> {
        let end = last.into().successor().map(|key| Self { key, data: Data::RangeEnd });
        std::iter::once(Self::key(first.into())).chain(end)
    }
}
