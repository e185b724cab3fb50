//! A rule, and the expressions that its matches and actions are made of. Build it in the order that `nft` would print.

use std::net::{IpAddr, SocketAddr};

use nftnl::nftnl_sys::*;
use nodeweir_model::Family;

use super::encode::{Attribute, Expression, blob, bytes, number, text};
use super::{Field, Set, Value};
use crate::netfilter::family_number;

pub(super) const REGISTER: u32 = libc::NFT_REG32_00 as u32;
pub(super) const ORIGINAL: u8 = 0;
pub(super) const REPLY: u8 = 1;

#[derive(Clone, Debug)]
pub struct Rule {
    pub(super) family: Family,
    pub(super) expressions: Vec<Expression>,
    pub(super) attributes: Vec<Attribute>,
}

impl Rule {
    pub fn new(family: Family) -> Self {
        Self { family, expressions: Vec::new(), attributes: Vec::new() }
    }

    /// A short text, which `nft` prints after the rule.
    pub fn comment(mut self, text: &str) -> Self {
        let userdata = [&[0, text.len() as u8 + 1], text.as_bytes(), &[0]].concat();
        self.attributes.push(blob(NFTNL_RULE_USERDATA, &userdata));
        self
    }
}

/// Single expressions.
impl Rule {
    pub(super) fn push(mut self, name: &'static str, attributes: impl Into<Vec<Attribute>>) -> Self {
        self.expressions.push(Expression { name, attributes: attributes.into() });
        self
    }

    pub(super) fn load(mut self, fields: &[Field]) -> Self {
        let mut register = REGISTER;
        for &field in fields {
            let length = field.length(self.family);
            let sender = if self.family == Family::V4 { libc::NFT_CT_SRC_IP } else { libc::NFT_CT_SRC_IP6 };
            let receiver = if self.family == Family::V4 { libc::NFT_CT_DST_IP } else { libc::NFT_CT_DST_IP6 };
            self = match field {
                Field::Addressed => self.tracked(receiver, Some(ORIGINAL), register),
                Field::AddressedPort => self.tracked(libc::NFT_CT_PROTO_DST, Some(ORIGINAL), register),
                Field::ClientPort => self.tracked(libc::NFT_CT_PROTO_SRC, Some(ORIGINAL), register),
                Field::Link => self.meta(libc::NFT_META_IIF, register),
                Field::SourceMac => self.payload(libc::NFT_PAYLOAD_LL_HEADER, 6, length, register),
                Field::ArpSender => self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 14, length, register),
                Field::Solicited => match self.family {
                    Family::V4 => self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 24, length, register),
                    Family::V6 => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 8, length, register),
                },
                Field::Client => self.tracked(sender, Some(ORIGINAL), register),
                Field::Presented => self.tracked(receiver, Some(REPLY), register),
                Field::Server => self.tracked(sender, Some(REPLY), register),
                Field::ServerPort => self.tracked(libc::NFT_CT_PROTO_SRC, Some(REPLY), register),
                Field::ConnectionProtocol => self.tracked(libc::NFT_CT_PROTOCOL, None, register),
                Field::Source | Field::Destination => {
                    let offset = self.address_offset(field);
                    self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length, register)
                }
                Field::Port => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, length, register),
                Field::SourcePort => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, length, register),
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
                Field::Number { from, count } => self.generate(libc::NFT_NG_RANDOM, from, count, register),
                Field::Scratch => self.meta(libc::NFT_META_PRIORITY, register),
                Field::Held(place) => self.bitwise(held(place), register, Value::EMPTY.number(u32::MAX), None),
            };
            register += length.div_ceil(4);
        }
        self
    }

    /// Loads a constant, in a form that `nft` can print as a key.
    pub(super) fn load_address(self, ip: IpAddr) -> Self {
        let nothing = self.family.unspecified();
        self.load(&[Field::Source]).mask(nothing.into(), Some(ip.into()))
    }

    pub(super) fn address_offset(&self, address: Field) -> u32 {
        let source = if self.family == Family::V4 { 12 } else { 8 };
        if address == Field::Source { source } else { source + address.length(self.family) }
    }

    pub(super) fn tracked(self, key: i32, direction: Option<u8>, register: u32) -> Self {
        let mut attributes = vec![number(NFTNL_EXPR_CT_DREG, register), number(NFTNL_EXPR_CT_KEY, key as u32)];
        if let Some(direction) = direction {
            attributes.push(bytes(NFTNL_EXPR_CT_DIR, &[direction]));
        }
        self.push("ct", attributes)
    }

    pub(super) fn constant(self, register: u32, data: &[u8]) -> Self {
        self.push("immediate", [number(NFTNL_EXPR_IMM_DREG, register), bytes(NFTNL_EXPR_IMM_DATA, data)])
    }

    /// Loads the address into `REGISTER`, and the port into `REGISTER + 4`.
    pub(super) fn endpoint(self, endpoint: SocketAddr) -> Self {
        self.constant(REGISTER, Value::from(endpoint.ip()).as_bytes())
            .constant(REGISTER + 4, &endpoint.port().to_be_bytes())
    }

    pub(super) fn payload(self, base: i32, offset: u32, length: u32, register: u32) -> Self {
        let attributes = [
            number(NFTNL_EXPR_PAYLOAD_DREG, register),
            number(NFTNL_EXPR_PAYLOAD_BASE, base as u32),
            number(NFTNL_EXPR_PAYLOAD_OFFSET, offset),
            number(NFTNL_EXPR_PAYLOAD_LEN, length),
        ];
        self.push("payload", attributes)
    }

    pub(super) fn meta(self, key: i32, register: u32) -> Self {
        self.push("meta", [number(NFTNL_EXPR_META_KEY, key as u32), number(NFTNL_EXPR_META_DREG, register)])
    }

    pub(super) fn generate(self, kind: i32, from: u32, count: u32, register: u32) -> Self {
        let attributes = [
            number(NFTNL_EXPR_NG_DREG, register),
            number(NFTNL_EXPR_NG_TYPE, kind as u32),
            number(NFTNL_EXPR_NG_MODULUS, count),
            number(NFTNL_EXPR_NG_OFFSET, from),
        ];
        self.push("numgen", attributes)
    }

    pub(super) fn mask(self, mask: Value, flip: Option<Value>) -> Self {
        self.bitwise(REGISTER, REGISTER, mask, flip)
    }

    fn bitwise(self, from: u32, to: u32, mask: Value, flip: Option<Value>) -> Self {
        let mask = mask.as_bytes();
        let attributes = [
            number(NFTNL_EXPR_BITWISE_SREG, from),
            number(NFTNL_EXPR_BITWISE_DREG, to),
            number(NFTNL_EXPR_BITWISE_LEN, mask.len() as u32),
            bytes(NFTNL_EXPR_BITWISE_MASK, mask),
            bytes(NFTNL_EXPR_BITWISE_XOR, flip.as_ref().map_or(&[0; 16][..mask.len()], Value::as_bytes)),
        ];
        self.push("bitwise", attributes)
    }

    pub(super) fn equals(self, value: Value) -> Self {
        self.relate(libc::NFT_CMP_EQ, value)
    }

    pub(super) fn differs_from(self, value: Value) -> Self {
        self.relate(libc::NFT_CMP_NEQ, value)
    }

    pub(super) fn relate(self, operator: i32, value: Value) -> Self {
        let operator = number(NFTNL_EXPR_CMP_OP, operator as u32);
        self.push(
            "cmp",
            [number(NFTNL_EXPR_CMP_SREG, REGISTER), operator, bytes(NFTNL_EXPR_CMP_DATA, value.as_bytes())],
        )
    }

    pub(super) fn lookup(self, set: &Set, how: Attribute) -> Self {
        self.push("lookup", [number(NFTNL_EXPR_LOOKUP_SREG, REGISTER), text(NFTNL_EXPR_LOOKUP_SET, set.name), how])
    }

    /// Loads what the map has for the key.
    pub(super) fn fetch(self, map: &Set, key: &[Field]) -> Self {
        self.load(key).lookup(map, number(NFTNL_EXPR_LOOKUP_DREG, REGISTER))
    }

    pub(super) fn translate_to_fetched(self) -> Self {
        let port = REGISTER + Field::Destination.length(self.family) / 4;
        self.translate(Some(port))
    }

    pub(super) fn translate(self, port_register: Option<u32>) -> Self {
        let mut attributes = vec![
            number(NFTNL_EXPR_NAT_TYPE, libc::NFT_NAT_DNAT as u32),
            number(NFTNL_EXPR_NAT_FAMILY, family_number(self.family).into()),
            number(NFTNL_EXPR_NAT_REG_ADDR_MIN, REGISTER),
        ];
        if let Some(register) = port_register {
            attributes.push(number(NFTNL_EXPR_NAT_REG_PROTO_MIN, register));
        }
        self.push("nat", attributes)
    }
}

/// The last registers, which no key reaches.
pub(super) fn held(place: u8) -> u32 {
    libc::NFT_REG32_15 as u32 - u32::from(place)
}
