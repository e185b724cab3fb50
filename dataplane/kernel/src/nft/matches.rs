//! The parts of a rule that test a packet.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use nftnl::nftnl_sys::*;
use nodeweir_model::{Family, IPV6_LINK_LOCAL, Protocol};

use super::encode::{given, number, text};
use super::rule::{ORIGINAL, REGISTER, REPLY};
use super::{Field, Rule, Set, Value};
use crate::netfilter::family_number;

const FIB_LINK: u32 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_SOURCE: u32 = 1;
const FIB_DESTINATION: u32 = 1 << 1;
const FIB_ARRIVAL: u32 = 1 << 3;
const ROUTE_HAS_IPSEC: u32 = 4;
const TCP_ACK: u8 = 0x10;
const INVALID: u32 = 1;
const UNTRACKED: u32 = 1 << 6;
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

impl Rule {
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

    /// Of the bits in `mask`, the connection's status has exactly `bits`.
    fn status(self, mask: u32, bits: u32) -> Self {
        let status = self.tracked(libc::NFT_CT_STATUS, None, REGISTER);
        status.mask(Value::EMPTY.number(mask), None).compare(Value::EMPTY.number(bits), true)
    }

    fn has_bits(self, bits: u32) -> Self {
        self.mask(Value::EMPTY.number(bits), None).compare(Value::EMPTY.number(0), false)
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
}

fn link_name(name: &str) -> Value {
    let padded = || name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect();
    Value::of(
        &name.strip_suffix('*').map_or_else(padded, |prefix| prefix.bytes().take(libc::IFNAMSIZ).collect::<Vec<_>>()),
    )
}
