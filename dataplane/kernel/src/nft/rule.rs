//! Rules, built match by match in the order that `nft` would print them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use nftnl::nftnl_sys::*;
use nodeweir_model::{Family, IPV6_LINK_LOCAL, Protocol};

use super::encode::{Attribute, Expression, blob, bytes, given, inner, number, text};
use super::set::length;
use super::{Field, Set, Value};
use crate::netfilter::family_number;

pub(super) const REGISTER: u32 = libc::NFT_REG32_00 as u32;
const FIB_LINK: u32 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_SOURCE: u32 = 1;
const FIB_DESTINATION: u32 = 1 << 1;
const FIB_ARRIVAL: u32 = 1 << 3;
const ROUTE_HAS_IPSEC: u32 = 4;
const TCP_ACK: u8 = 0x10;
const INVALID: u32 = 1;
const UNTRACKED: u32 = 1 << 6;
const ORIGINAL: u8 = 0;
const REPLY: u8 = 1;
const FULLY_RANDOM: u32 = 1 << 4;
const IN_PSEUDO_HEADER: u32 = 1;
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const CONFIRMED: u32 = 1 << 3;
const DESTINATION_TRANSLATED: u32 = 1 << 5;
const SEQUENCE_ADJUSTED: u32 = 1 << 6;
const HAS_HELPER: u32 = 1 << 13;
/// The attributes of a `tproxy` expression, which nftnl-sys lacks.
const TPROXY_FAMILY: u32 = 1;
const TPROXY_ADDRESS: u32 = 2;
const TPROXY_PORT: u32 = 3;

#[derive(Clone, Debug)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

impl Verdict {
    pub(super) fn attributes(&self, code: u32, chain: u32) -> Vec<Attribute> {
        let with_code = |verdict: i32| number(code, verdict as u32);
        match self {
            Self::Accept => vec![with_code(libc::NF_ACCEPT)],
            Self::Drop => vec![with_code(libc::NF_DROP)],
            Self::Return => vec![with_code(libc::NFT_RETURN)],
            Self::Jump(name) => vec![with_code(libc::NFT_JUMP), text(chain, name)],
            Self::Goto(name) => vec![with_code(libc::NFT_GOTO), text(chain, name)],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub(super) family: Family,
    pub(super) expressions: Vec<Expression>,
    pub(super) attributes: Vec<Attribute>,
}

/// Matches. Those that take `wanted` match the opposite when it is false.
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

    pub fn within(self, address: Field, range: IpNet, wanted: bool) -> Self {
        self.load(&[address]).mask(range.netmask().into(), None).compare(range.network().into(), wanted)
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.load(&[Field::Protocol]).compare(Value::of(&[protocol.number()]), true)
    }

    /// Like [`protocol`](Self::protocol), and tells iptables' matches of that protocol that it has been checked.
    pub fn iptables_protocol(mut self, protocol: Protocol) -> Self {
        let protocol_number = protocol.number().into();
        self.attributes.extend([number(NFTNL_RULE_COMPAT_PROTO, protocol_number), number(NFTNL_RULE_COMPAT_FLAGS, 0)]);
        self.protocol(protocol)
    }

    pub fn iptables_match(self, name: &str, revision: u8, data: &[u8]) -> Self {
        let revision = number(NFTNL_EXPR_MT_REV, revision.into());
        self.push("match", [text(NFTNL_EXPR_MT_NAME, name), revision, given(NFTNL_EXPR_MT_INFO, data)])
    }

    pub fn ports(self, port: Field, range: RangeInclusive<u16>) -> Self {
        let [first, last] = [range.start(), range.end()].map(|port| Value::of(&port.to_be_bytes()));
        match self.load(&[port]) {
            rule if range.start() == range.end() => rule.compare(first, true),
            rule => rule.relate(libc::NFT_CMP_GTE, first).relate(libc::NFT_CMP_LTE, last),
        }
    }

    /// Of any protocol. This is the cheapest match there is, and so suits a chain's early exit.
    pub fn other_port_than(self, port: Field, number: u16) -> Self {
        self.load(&[port]).compare(Value::of(&number.to_be_bytes()), false)
    }

    /// An IPv6 neighbour solicitation or advertisement that no router has forwarded.
    pub fn neighbour_discovery(self) -> Self {
        const HOP_LIMIT: u32 = 7;
        const SOLICITATION: u8 = 135;
        const ADVERTISEMENT: u8 = 136;
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, HOP_LIMIT, 1, REGISTER)
            .compare(Value::of(&[u8::MAX]), true)
            .load(&[Field::Protocol])
            .compare(Value::of(&[libc::IPPROTO_ICMPV6 as u8]), true)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, REGISTER)
            .relate(libc::NFT_CMP_GTE, Value::of(&[SOLICITATION]))
            .relate(libc::NFT_CMP_LTE, Value::of(&[ADVERTISEMENT]))
    }

    /// A UDP datagram that holds a VXLAN header with this id.
    pub fn vxlan(self, id: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 12, 3, REGISTER)
            .compare(Value::of(&id.to_be_bytes()[1..]), true)
    }

    pub fn one_time_in(self, count: u32, wanted: bool) -> Self {
        self.load(&[Field::Number { from: 0, count }]).compare(Value::EMPTY.number(0), wanted)
    }

    /// The address is one of this node's.
    pub fn local(self, address: Field) -> Self {
        self.fib(FIB_ADDRESS_TYPE, if address == Field::Source { FIB_SOURCE } else { FIB_DESTINATION })
            .compare(Value::EMPTY.number(libc::RTN_LOCAL.into()), true)
    }

    /// A name that ends in `*` is a prefix.
    pub fn arrives_on(self, name: &str, wanted: bool) -> Self {
        self.meta(libc::NFT_META_IIFNAME, REGISTER).compare(link_name(name), wanted)
    }

    pub fn leaves_on(self, name: &str) -> Self {
        self.meta(libc::NFT_META_OIFNAME, REGISTER).compare(link_name(name), true)
    }

    pub fn leaves_on_index(self, link: u32) -> Self {
        self.meta(libc::NFT_META_OIF, REGISTER).compare(Value::EMPTY.number(link), true)
    }

    /// On the postrouting hook: the packet has come in on a link.
    pub fn forwarded(self) -> Self {
        self.load(&[Field::Link]).compare(Value::EMPTY.number(0), false)
    }

    /// The packet's route does not lead into IPsec.
    pub fn outside_ipsec(self) -> Self {
        let attributes = [number(NFTNL_EXPR_RT_KEY, ROUTE_HAS_IPSEC), number(NFTNL_EXPR_RT_DREG, REGISTER)];
        self.push("rt", attributes).compare(Value::of(&[0]), true)
    }

    /// A TCP segment whose only flag is ACK. The pointer comes first, since it is the cheapest to compare.
    pub fn bare_ack_with_urgent_pointer(self, pointer: u16) -> Self {
        let at = |rule: Self, offset, bytes: &[u8]| {
            rule.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, bytes.len() as u32, REGISTER)
                .compare(Value::of(bytes), true)
        };
        at(at(self, 18, &pointer.to_be_bytes()).protocol(Protocol::Tcp), 13, &[TCP_ACK])
    }

    pub fn marked(self, bits: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).has_bits(bits)
    }

    pub fn connection_marked(self, bits: u32) -> Self {
        self.tracked(libc::NFT_CT_MARK, None, REGISTER).has_bits(bits)
    }

    pub fn unmarked(self) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).compare(Value::EMPTY.number(0), true)
    }

    /// Conntrack has seen packets in both directions, and needs to see no more: no helper, such as FTP's, reads the
    /// connection, and nothing shifts its sequence numbers.
    pub fn plainly_established(self) -> Self {
        self.status(SEEN_REPLY | HAS_HELPER | SEQUENCE_ADJUSTED, SEEN_REPLY)
    }

    /// For TCP, the handshake is over.
    pub fn assured(self) -> Self {
        self.tracked(libc::NFT_CT_STATUS, None, REGISTER).has_bits(ASSURED)
    }

    /// The packet is its connection's first.
    pub fn opening(self) -> Self {
        self.status(CONFIRMED, 0)
    }

    /// An earlier packet of its connection has passed every chain.
    pub fn open(self) -> Self {
        self.status(CONFIRMED, CONFIRMED)
    }

    pub fn translated(self) -> Self {
        self.tracked(libc::NFT_CT_STATUS, None, REGISTER).has_bits(DESTINATION_TRANSLATED)
    }

    /// Like `translated`, this matches no packet that lacks a conntrack entry.
    pub fn untranslated(self) -> Self {
        self.status(DESTINATION_TRANSLATED, 0)
    }

    pub fn replying(self, wanted: bool) -> Self {
        let direction = Value::of(&[if wanted { REPLY } else { ORIGINAL }]);
        self.tracked(libc::NFT_CT_DIRECTION, None, REGISTER).compare(direction, true)
    }

    /// The packet belongs to no connection.
    pub fn untracked(self) -> Self {
        self.tracked(libc::NFT_CT_STATE, None, REGISTER).has_bits(INVALID | UNTRACKED)
    }

    /// Conntrack has looked at the packet and found no place for it, so it is not translated.
    pub fn invalid(self, wanted: bool) -> Self {
        let state = self.tracked(libc::NFT_CT_STATE, None, REGISTER);
        state.mask(Value::EMPTY.number(INVALID), None).compare(Value::EMPTY.number(0), !wanted)
    }

    /// Also matches an ICMP error about such a connection.
    pub fn connection_protocol(self, protocol: Protocol) -> Self {
        self.load(&[Field::ConnectionProtocol]).compare(Value::of(&[protocol.number()]), true)
    }

    /// The connection's first packet was in this zone.
    pub fn in_zone(self, zone: u16) -> Self {
        self.tracked(libc::NFT_CT_ZONE, Some(ORIGINAL), REGISTER).compare(Value::of(&zone.to_ne_bytes()), true)
    }

    /// A transparent socket listens at `address`. It gets the packet if that is then translated to the same address.
    pub fn finds_socket(self, address: SocketAddr) -> Self {
        let family = number(TPROXY_FAMILY, family_number(self.family).into());
        self.endpoint(address)
            .push("tproxy", [family, number(TPROXY_ADDRESS, REGISTER), number(TPROXY_PORT, REGISTER + 4)])
    }

    /// Matches if the reverse-path check fails: no route to the source uses the link that the packet came in on.
    pub fn fails_reverse_path(self, wanted: bool) -> Self {
        self.fib(FIB_LINK, FIB_SOURCE | FIB_ARRIVAL).compare(Value::EMPTY.number(0), wanted)
    }

    /// Matches a source that does not belong on the packet's link. A link-local one belongs on every link, though a new
    /// pod's first packets can come before the route that says so.
    pub fn has_forged_source(self) -> Self {
        let unrouted = self.fails_reverse_path(true);
        if unrouted.family == Family::V6 { unrouted.within(Field::Source, IPV6_LINK_LOCAL, false) } else { unrouted }
    }

    pub fn member(self, set: &Set, key: &[Field], wanted: bool) -> Self {
        let flags = if wanted { 0 } else { libc::NFT_LOOKUP_F_INV as u32 };
        self.load(key).lookup(set, number(NFTNL_EXPR_LOOKUP_FLAGS, flags))
    }
}

/// Actions.
impl Rule {
    pub fn then(self, verdict: Verdict) -> Self {
        let mut attributes = vec![number(NFTNL_EXPR_IMM_DREG, libc::NFT_REG_VERDICT as u32)];
        attributes.extend(verdict.attributes(NFTNL_EXPR_IMM_VERDICT, NFTNL_EXPR_IMM_CHAIN));
        self.push("immediate", attributes)
    }

    pub fn follow_by(self, verdicts: &Set, key: &[Field]) -> Self {
        self.load(key).lookup(verdicts, number(NFTNL_EXPR_LOOKUP_DREG, libc::NFT_REG_VERDICT as u32))
    }

    pub fn count(self) -> Self {
        self.push("counter", [])
    }

    pub fn set_mark(self, bits: u32, on: bool) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER)
            .mask(Value::EMPTY.number(!bits), on.then(|| Value::EMPTY.number(bits)))
            .store_mark()
    }

    pub fn replace_mark(self, mark: u32) -> Self {
        self.constant(REGISTER, &mark.to_ne_bytes()).store_mark()
    }

    pub fn mark_connection(self, bits: u32) -> Self {
        let attributes = [number(NFTNL_EXPR_CT_KEY, libc::NFT_CT_MARK as u32), number(NFTNL_EXPR_CT_SREG, REGISTER)];
        self.tracked(libc::NFT_CT_MARK, None, REGISTER)
            .mask(Value::EMPTY.number(!bits), Some(Value::EMPTY.number(bits)))
            .push("ct", attributes)
    }

    /// The first zone that a packet is given stays.
    pub fn set_zone(self, zone: u16, original_direction_only: bool) -> Self {
        let mut attributes =
            vec![number(NFTNL_EXPR_CT_KEY, libc::NFT_CT_ZONE as u32), number(NFTNL_EXPR_CT_SREG, REGISTER)];
        attributes.extend(original_direction_only.then(|| bytes(NFTNL_EXPR_CT_DIR, &[ORIGINAL])));
        self.constant(REGISTER, &zone.to_ne_bytes()).push("ct", attributes)
    }

    /// Adds the key to a dynamic set, or restarts its timeout.
    pub fn record(self, set: &Set, key: &[Field], seconds: u32) -> Self {
        self.load(key).update(set, seconds, None)
    }

    /// As [`record`](Self::record), and the element counts the packet.
    pub fn count_in(self, set: &Set, key: &[Field], seconds: u32) -> Self {
        let counter = Expression { name: "counter", attributes: Vec::new() };
        self.load(key).update(set, seconds, Some(inner(NFTNL_EXPR_DYNSET_EXPR, counter)))
    }

    /// As [`record`](Self::record), and matches if the key comes more often than this. A full set matches nothing new.
    pub fn exceeds(self, set: &Set, per_second: u32, burst: u32) -> Self {
        let attributes = vec![
            bytes(NFTNL_EXPR_LIMIT_RATE, &u64::from(per_second).to_ne_bytes()),
            bytes(NFTNL_EXPR_LIMIT_UNIT, &1_u64.to_ne_bytes()),
            number(NFTNL_EXPR_LIMIT_BURST, burst),
            number(NFTNL_EXPR_LIMIT_FLAGS, libc::NFT_LIMIT_F_INV as u32),
        ];
        let limit = inner(NFTNL_EXPR_DYNSET_EXPR, Expression { name: "limit", attributes });
        // By then the element's bucket is full again, and so as good as a new one.
        self.load(set.key).update(set, burst.div_ceil(per_second), Some(limit))
    }

    /// As [`record`](Self::record), for a map.
    pub fn record_with(self, map: &Set, key: &[Field], data: &[Field], seconds: u32) -> Self {
        let register = number(NFTNL_EXPR_DYNSET_SREG_DATA, REGISTER + length(key, self.family).div_ceil(4));
        self.load(&[key, data].concat()).update(map, seconds, Some(register))
    }

    /// Sends the packet to the listener of an nflog group.
    pub fn log(self, group: u16, prefix: &str) -> Self {
        self.push("log", [bytes(NFTNL_EXPR_LOG_GROUP, &group.to_ne_bytes()), text(NFTNL_EXPR_LOG_PREFIX, prefix)])
    }

    pub fn translate_by(self, endpoints: &Set, key: &[Field]) -> Self {
        self.fetch(endpoints, key).translate_to_fetched()
    }

    pub fn translate_to(self, endpoint: SocketAddr) -> Self {
        self.endpoint(endpoint).translate(Some(REGISTER + 4))
    }

    /// Translates the destination to itself, so that no later chain can translate it.
    pub fn keep_destination(self) -> Self {
        self.load(&[Field::Destination]).translate(None)
    }

    /// Ports are fully random, since two connections that pick the same one lose a packet.
    pub fn masquerade(self) -> Self {
        self.push("masq", [number(NFTNL_EXPR_MASQ_FLAGS, FULLY_RANDOM)])
    }

    /// Like `masquerade`, but with this address, and for whichever link the connection takes later.
    pub fn translate_source_to(self, address: IpAddr) -> Self {
        let attributes = [
            number(NFTNL_EXPR_NAT_TYPE, libc::NFT_NAT_SNAT as u32),
            number(NFTNL_EXPR_NAT_FAMILY, family_number(self.family).into()),
            number(NFTNL_EXPR_NAT_REG_ADDR_MIN, REGISTER),
            number(NFTNL_EXPR_NAT_FLAGS, FULLY_RANDOM),
        ];
        self.constant(REGISTER, Value::from(address).as_bytes()).push("nat", attributes)
    }

    /// Changes the source or the destination of this one packet, and its checksums. Conntrack is not told.
    pub fn rewrite(self, field: Field, address: IpAddr) -> Self {
        let mut attributes = vec![
            number(NFTNL_EXPR_PAYLOAD_SREG, REGISTER),
            number(NFTNL_EXPR_PAYLOAD_BASE, libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
            number(NFTNL_EXPR_PAYLOAD_OFFSET, self.address_offset(field)),
            number(NFTNL_EXPR_PAYLOAD_LEN, field.length(self.family)),
            number(NFTNL_EXPR_PAYLOAD_FLAGS, IN_PSEUDO_HEADER),
        ];
        if self.family == Family::V4 {
            attributes.push(number(NFTNL_EXPR_PAYLOAD_CSUM_TYPE, libc::NFT_PAYLOAD_CSUM_INET as u32));
            attributes.push(number(NFTNL_EXPR_PAYLOAD_CSUM_OFFSET, 10));
        }
        self.constant(REGISTER, Value::from(address).as_bytes()).push("payload", attributes)
    }

    /// Keeps the source port if it is free, so that one socket has one port towards all its peers.
    pub fn masquerade_keeping_ports(self) -> Self {
        self.push("masq", [])
    }

    pub fn reset(self) -> Self {
        self.protocol(Protocol::Tcp).push("reject", [number(NFTNL_EXPR_REJECT_TYPE, libc::NFT_REJECT_TCP_RST as u32)])
    }

    pub fn port_unreachable(self) -> Self {
        let code = if self.family == Family::V4 { 3 } else { 4 };
        let kind = number(NFTNL_EXPR_REJECT_TYPE, libc::NFT_REJECT_ICMP_UNREACH as u32);
        self.push("reject", [kind, bytes(NFTNL_EXPR_REJECT_CODE, &[code])])
    }

    /// Matches the packets of a socket that has this `SO_PRIORITY`.
    pub fn has_priority(self, priority: u32) -> Self {
        self.meta(libc::NFT_META_PRIORITY, REGISTER).compare(Value::EMPTY.number(priority), true)
    }

    /// Matches a UDP datagram that has more bytes than this, with its header.
    pub fn datagram_longer_than(self, length: u16) -> Self {
        self.protocol(Protocol::Udp)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 4, 2, REGISTER)
            .relate(libc::NFT_CMP_GT, Value::from(length))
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
                Field::Client => self.tracked(sender, Some(ORIGINAL), register),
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

    pub(super) fn address_offset(&self, address: Field) -> u32 {
        let source = if self.family == Family::V4 { 12 } else { 8 };
        if address == Field::Source { source } else { source + address.length(self.family) }
    }

    fn update(self, set: &Set, seconds: u32, more: Option<Attribute>) -> Self {
        let mut attributes = vec![
            number(NFTNL_EXPR_DYNSET_SREG_KEY, REGISTER),
            number(NFTNL_EXPR_DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE as u32),
            bytes(NFTNL_EXPR_DYNSET_TIMEOUT, &(u64::from(seconds) * 1000).to_ne_bytes()),
            text(NFTNL_EXPR_DYNSET_SET_NAME, set.name),
        ];
        attributes.extend(more);
        self.push("dynset", attributes)
    }

    fn tracked(self, key: i32, direction: Option<u8>, register: u32) -> Self {
        let mut attributes = vec![number(NFTNL_EXPR_CT_DREG, register), number(NFTNL_EXPR_CT_KEY, key as u32)];
        attributes.extend(direction.map(|direction| bytes(NFTNL_EXPR_CT_DIR, &[direction])));
        self.push("ct", attributes)
    }

    fn fib(self, result: u32, flags: u32) -> Self {
        self.push(
            "fib",
            [
                number(NFTNL_EXPR_FIB_DREG, REGISTER),
                number(NFTNL_EXPR_FIB_RESULT, result),
                number(NFTNL_EXPR_FIB_FLAGS, flags),
            ],
        )
    }

    pub(super) fn constant(self, register: u32, data: &[u8]) -> Self {
        self.push("immediate", [number(NFTNL_EXPR_IMM_DREG, register), bytes(NFTNL_EXPR_IMM_DATA, data)])
    }

    /// Loads the address into `REGISTER`, and the port into `REGISTER + 4`.
    fn endpoint(self, endpoint: SocketAddr) -> Self {
        self.constant(REGISTER, Value::from(endpoint.ip()).as_bytes())
            .constant(REGISTER + 4, &endpoint.port().to_be_bytes())
    }

    fn payload(self, base: i32, offset: u32, length: u32, register: u32) -> Self {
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

    pub(super) fn compare(self, value: Value, equal: bool) -> Self {
        self.relate(if equal { libc::NFT_CMP_EQ } else { libc::NFT_CMP_NEQ }, value)
    }

    fn relate(self, operator: i32, value: Value) -> Self {
        let operator = number(NFTNL_EXPR_CMP_OP, operator as u32);
        self.push(
            "cmp",
            [number(NFTNL_EXPR_CMP_SREG, REGISTER), operator, bytes(NFTNL_EXPR_CMP_DATA, value.as_bytes())],
        )
    }

    /// Of the bits in `mask`, the connection's status has exactly `bits`.
    fn status(self, mask: u32, bits: u32) -> Self {
        let status = self.tracked(libc::NFT_CT_STATUS, None, REGISTER);
        status.mask(Value::EMPTY.number(mask), None).compare(Value::EMPTY.number(bits), true)
    }

    fn store_mark(self) -> Self {
        let key = number(NFTNL_EXPR_META_KEY, libc::NFT_META_MARK as u32);
        self.push("meta", [key, number(NFTNL_EXPR_META_SREG, REGISTER)])
    }

    fn has_bits(self, bits: u32) -> Self {
        self.mask(Value::EMPTY.number(bits), None).compare(Value::EMPTY.number(0), false)
    }

    fn lookup(self, set: &Set, how: Attribute) -> Self {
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

    fn translate(self, port_register: Option<u32>) -> Self {
        let mut attributes = vec![
            number(NFTNL_EXPR_NAT_TYPE, libc::NFT_NAT_DNAT as u32),
            number(NFTNL_EXPR_NAT_FAMILY, family_number(self.family).into()),
            number(NFTNL_EXPR_NAT_REG_ADDR_MIN, REGISTER),
        ];
        attributes.extend(port_register.map(|register| number(NFTNL_EXPR_NAT_REG_PROTO_MIN, register)));
        self.push("nat", attributes)
    }
}

/// The last registers, which no key reaches.
pub(super) fn held(place: u8) -> u32 {
    libc::NFT_REG32_15 as u32 - u32::from(place)
}

fn link_name(name: &str) -> Value {
    let padded = || name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect();
    Value::of(
        &name.strip_suffix('*').map_or_else(padded, |prefix| prefix.bytes().take(libc::IFNAMSIZ).collect::<Vec<_>>()),
    )
}
