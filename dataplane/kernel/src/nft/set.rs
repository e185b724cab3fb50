//! Sets, maps and their elements.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nodeweir_model::Family;

use super::{Value, Verdict, address};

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
    ClientPort,
    /// What the client has addressed, before DNAT.
    Addressed,
    AddressedPort,
    /// The client's address as the server sees it, after SNAT.
    Presented,
    /// The index of the link that the packet came in on, or 0 for the node's own.
    Link,
    SourceMac,
    ArpSender,
    /// The address that an ARP packet or a neighbour solicitation asks for.
    Solicited,
    /// From conntrack too, so for an ICMP error it is the protocol that the error is about.
    ConnectionProtocol,
    /// A number from `from` to `from + count - 1`, at random.
    Number {
        from: u32,
        count: u32,
    },
    /// A number that an earlier rule or lookup has left with the packet.
    Scratch,
    /// An earlier value of `Scratch`, which this rule [holds](super::Rule::hold).
    Held(u8),
}

enum Plain {
    Source,
    Destination,
    SourcePort,
    Port,
    Protocol,
    Link,
    Mac,
    Number,
    Priority,
}

impl Field {
    /// A constant, in the one form that `nft` can print inside a key.
    pub const fn constant(number: u32) -> Self {
        Self::Number { from: number, count: 1 }
    }

    /// The field of a packet that has the same type.
    fn plain(self) -> Plain {
        match self {
            Self::Source | Self::Client | Self::Presented | Self::ArpSender => Plain::Source,
            Self::Destination | Self::Server | Self::Addressed | Self::Solicited => Plain::Destination,
            Self::SourcePort | Self::ClientPort => Plain::SourcePort,
            Self::Port | Self::ServerPort | Self::AddressedPort => Plain::Port,
            Self::Protocol | Self::ConnectionProtocol => Plain::Protocol,
            Self::Link => Plain::Link,
            Self::SourceMac => Plain::Mac,
            Self::Number { .. } => Plain::Number,
            Self::Scratch | Self::Held(_) => Plain::Priority,
        }
    }

    pub(super) fn length(self, family: Family) -> u32 {
        match (self.plain(), family) {
            (Plain::Source | Plain::Destination, Family::V6) => 16,
            (Plain::Source | Plain::Destination | Plain::Link | Plain::Number | Plain::Priority, _) => 4,
            (Plain::Protocol, _) => 1,
            (Plain::Mac, _) => 6,
            (Plain::Port | Plain::SourcePort, _) => 2,
        }
    }

    /// The id of the type in `nft`.
    fn type_id(self, family: Family) -> u32 {
        match (self.plain(), family) {
            (Plain::Number, _) => 4,
            (Plain::Source | Plain::Destination, Family::V4) => 7,
            (Plain::Source | Plain::Destination, Family::V6) => 8,
            (Plain::Mac, _) => 9,
            (Plain::Protocol, _) => 12,
            (Plain::Port | Plain::SourcePort, _) => 13,
            (Plain::Link, _) => 20,
            (Plain::Priority, _) => 23,
        }
    }

    /// The expression as `nft` stores it for `typeof`.
    fn description(self, family: Family) -> Vec<u8> {
        const PAYLOAD: u32 = 7;
        const META: u32 = 9;
        const NUMGEN: u32 = 23;
        let (kind, parameters): (u32, &[u32]) = match (self.plain(), family) {
            (Plain::Source, Family::V4) => (PAYLOAD, &[12, 11]),
            (Plain::Source, Family::V6) => (PAYLOAD, &[13, 8]),
            (Plain::Destination, Family::V4) => (PAYLOAD, &[12, 12]),
            (Plain::Destination, Family::V6) => (PAYLOAD, &[13, 9]),
            (Plain::Port, _) => (PAYLOAD, &[11, 2]),
            (Plain::SourcePort, _) => (PAYLOAD, &[11, 1]),
            (Plain::Protocol, _) => (META, &[16]),
            (Plain::Link, _) => (META, &[4]),
            (Plain::Mac, _) => (PAYLOAD, &[17, 2]),
            (Plain::Priority, _) => (META, &[2]),
            (Plain::Number, _) => (NUMGEN, &[1, 1, 0]),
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
    /// As `Records`, each with an address and a port.
    RecordedEndpoints,
    Numbers,
    /// As `Records`, each with a number.
    RecordedNumbers,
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

    /// An address that every packet has which matches `key`. Of a client and a server it is the server, since a client's
    /// other flows matter more. `None` for a range: while a commit changes one, some kernels misjudge the others too.
    pub(super) fn address_in(&self, key: Value, family: Family) -> Option<IpAddr> {
        if self.holds == Holds::Ranges {
            return None;
        }
        let place = self.key.iter().rposition(|field| matches!(field.plain(), Plain::Source | Plain::Destination))?;
        let start = length(&self.key[..place], family).next_multiple_of(4) as usize;
        let end = start + self.key[place].length(family) as usize;
        address(key.as_bytes().get(start..end)?)
    }

    /// Without this userdata, anyone's `nft list ruleset` on the node aborts at a key that holds a number.
    /// nft 1.0.6 also does if such a key has more than four parts.
    pub(super) fn userdata(&self, family: Family) -> Option<Vec<u8>> {
        const CONCATENATION: u32 = 13;
        // Without its byte order, `nft` would print a lone number backwards.
        let host_order = |tag| Some(tagged(tag, &1_u32.to_ne_bytes()));
        match (self.key, self.holds) {
            ([Field::Scratch], _) => return host_order(0),
            (_, Holds::Numbers | Holds::RecordedNumbers) => return host_order(1),
            _ => {}
        }
        let describe = |fields: &[Field]| expression(CONCATENATION, fields.iter().map(|f| f.description(family)));
        let key_order = tagged(0, &[0; 4]);
        let key = tagged(3, &describe(self.key));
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
    /// For a dynamic map.
    Record {
        value: Value,
        timeout: Duration,
        left: Duration,
    },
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
