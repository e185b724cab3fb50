//! The parts of a rule that test a packet.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use nftnl::nftnl_sys::*;
use nodeweir_model::{Family, IPV6_LINK_LOCAL, Mac, Protocol};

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
const NEXT_HOP_IPV4: u32 = 1;
const NEXT_HOP_IPV6: u32 = 2;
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
    pub fn in_range(self, address: Field, range: IpNet) -> Self {
        self.load_network(address, range).equals(range.network().into())
    }

    pub fn not_in_range(self, address: Field, range: IpNet) -> Self {
        self.load_network(address, range).differs_from(range.network().into())
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.load(&[Field::Protocol]).equals(Value::of(&[protocol.number()]))
    }

    pub fn other_protocol_than(self, protocol: Protocol) -> Self {
        self.load(&[Field::Protocol]).differs_from(Value::of(&[protocol.number()]))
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
            rule if range.start() == range.end() => rule.equals(first),
            rule => rule.relate(libc::NFT_CMP_GTE, first).relate(libc::NFT_CMP_LTE, last),
        }
    }

    /// Of any protocol. This is the cheapest match there is, and so suits a chain's early exit.
    pub fn other_port_than(self, port: Field, number: u16) -> Self {
        self.load(&[port]).differs_from(Value::of(&number.to_be_bytes()))
    }

    /// An IPv6 neighbour solicitation or advertisement that no router has forwarded.
    pub fn neighbour_discovery(self) -> Self {
        const SOLICITATION: u8 = 135;
        const ADVERTISEMENT: u8 = 136;
        self.unrouted().icmpv6_types(SOLICITATION..=ADVERTISEMENT)
    }

    pub fn icmpv6_types(self, kinds: RangeInclusive<u8>) -> Self {
        self.protocol_number(libc::IPPROTO_ICMPV6 as u8)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, REGISTER)
            .relate(libc::NFT_CMP_GTE, Value::of(&[*kinds.start()]))
            .relate(libc::NFT_CMP_LTE, Value::of(&[*kinds.end()]))
    }

    /// For a protocol without ports.
    pub fn protocol_number(self, number: u8) -> Self {
        self.load(&[Field::Protocol]).equals(Value::of(&[number]))
    }

    /// An IPv6 packet whose hop limit shows that no router has forwarded it.
    pub fn unrouted(self) -> Self {
        const HOP_LIMIT: u32 = 7;
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, HOP_LIMIT, 1, REGISTER).equals(Value::of(&[u8::MAX]))
    }

    /// For a table of ARP.
    pub fn arp_operation(self, operation: u16) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 6, 2, REGISTER).equals(Value::of(&operation.to_be_bytes()))
    }

    pub fn icmpv6_type(self, kind: u8) -> Self {
        self.load(&[Field::Protocol])
            .equals(Value::of(&[libc::IPPROTO_ICMPV6 as u8]))
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, REGISTER)
            .equals(Value::of(&[kind]))
    }

    /// A UDP datagram that holds a VXLAN header with this id.
    pub fn vxlan(self, id: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 12, 3, REGISTER).equals(Value::of(&id.to_be_bytes()[1..]))
    }

    /// Matches all but one packet in `count`, at random.
    pub fn except_one_in(self, count: u32) -> Self {
        self.load(&[Field::Number { from: 0, count }]).differs_from(Value::EMPTY.number(0))
    }

    /// The address is one of this node's.
    pub fn local(self, address: Field) -> Self {
        self.fib(FIB_ADDRESS_TYPE, if address == Field::Source { FIB_SOURCE } else { FIB_DESTINATION })
            .equals(Value::EMPTY.number(libc::RTN_LOCAL.into()))
    }

    /// A name that ends in `*` is a prefix.
    pub fn arrives_on(self, name: &str) -> Self {
        self.meta(libc::NFT_META_IIFNAME, REGISTER).equals(link_name(name))
    }

    pub fn does_not_arrive_on(self, name: &str) -> Self {
        self.meta(libc::NFT_META_IIFNAME, REGISTER).differs_from(link_name(name))
    }

    pub fn leaves_on(self, name: &str) -> Self {
        self.meta(libc::NFT_META_OIFNAME, REGISTER).equals(link_name(name))
    }

    pub fn arrives_on_index(self, link: u32) -> Self {
        self.load(&[Field::Link]).equals(Value::EMPTY.number(link))
    }

    pub fn leaves_on_index(self, link: u32) -> Self {
        self.meta(libc::NFT_META_OIF, REGISTER).equals(Value::EMPTY.number(link))
    }

    /// On the postrouting hook: the packet has come in on a link.
    pub fn forwarded(self) -> Self {
        self.load(&[Field::Link]).differs_from(Value::EMPTY.number(0))
    }

    /// The packet's route does not lead into IPsec.
    pub fn outside_ipsec(self) -> Self {
        let attributes = [number(NFTNL_EXPR_RT_KEY, ROUTE_HAS_IPSEC), number(NFTNL_EXPR_RT_DREG, REGISTER)];
        self.push("rt", attributes).equals(Value::of(&[0]))
    }

    /// On arrival, only what this host has sent to itself has a route already.
    pub fn has_route(self) -> Self {
        let (key, nothing) = match self.family {
            Family::V4 => (NEXT_HOP_IPV4, &[0; 4][..]),
            Family::V6 => (NEXT_HOP_IPV6, &[0; 16][..]),
        };
        self.push("rt", [number(NFTNL_EXPR_RT_KEY, key), number(NFTNL_EXPR_RT_DREG, REGISTER)])
            .differs_from(Value::of(nothing))
    }

    /// A TCP segment whose only flag is ACK. The pointer comes first, since it is the cheapest to compare.
    pub fn bare_ack_with_urgent_pointer(self, pointer: u16) -> Self {
        const URGENT_POINTER: u32 = 18;
        const FLAGS: u32 = 13;
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, URGENT_POINTER, 2, REGISTER)
            .equals(Value::from(pointer))
            .protocol(Protocol::Tcp)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, FLAGS, 1, REGISTER)
            .equals(Value::of(&[TCP_ACK]))
    }

    /// A TCP segment that cannot be its connection's first.
    pub fn lacks_syn(self) -> Self {
        const FLAGS: u32 = 13;
        const SYN: u8 = 0x02;
        let flags = self.protocol(Protocol::Tcp).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, FLAGS, 1, REGISTER);
        flags.mask(Value::of(&[SYN]), None).equals(Value::of(&[0]))
    }

    pub fn addressed_to_mac(self, mac: Mac) -> Self {
        self.payload(libc::NFT_PAYLOAD_LL_HEADER, 0, 6, REGISTER).equals(Value::of(&mac.0))
    }

    pub fn marked(self, bits: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).has_bits(bits)
    }

    /// The bits of `field` in the packet's mark have this value.
    pub fn has_mark_field(self, field: u32, value: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).has_field(field, value)
    }

    pub fn lacks_mark_field(self, field: u32, value: u32) -> Self {
        let mark = self.meta(libc::NFT_META_MARK, REGISTER);
        mark.mask(Value::EMPTY.number(field), None).differs_from(Value::EMPTY.number(value))
    }

    pub fn has_connection_mark_field(self, field: u32, value: u32) -> Self {
        self.tracked(libc::NFT_CT_MARK, None, REGISTER).has_field(field, value)
    }

    /// It matches no packet that lacks a conntrack entry.
    pub fn lacks_connection_mark_field(self, field: u32, value: u32) -> Self {
        let mark = self.tracked(libc::NFT_CT_MARK, None, REGISTER);
        mark.mask(Value::EMPTY.number(field), None).differs_from(Value::EMPTY.number(value))
    }

    pub fn unmarked(self) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).equals(Value::EMPTY.number(0))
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

    /// Like `assured`, this matches no packet that lacks a conntrack entry.
    pub fn unassured(self) -> Self {
        self.status(ASSURED, 0)
    }

    /// Conntrack has seen no packet from the server.
    pub fn unanswered(self) -> Self {
        self.status(SEEN_REPLY, 0)
    }

    /// The packet is its connection's first.
    pub fn unconfirmed(self) -> Self {
        self.status(CONFIRMED, 0)
    }

    /// An earlier packet of its connection has passed every chain.
    pub fn confirmed(self) -> Self {
        self.status(CONFIRMED, CONFIRMED)
    }

    pub fn translated(self) -> Self {
        self.tracked(libc::NFT_CT_STATUS, None, REGISTER).has_bits(DESTINATION_TRANSLATED)
    }

    /// Like `translated`, this matches no packet that lacks a conntrack entry.
    pub fn untranslated(self) -> Self {
        self.status(DESTINATION_TRANSLATED, 0)
    }

    pub fn in_original_direction(self) -> Self {
        self.tracked(libc::NFT_CT_DIRECTION, None, REGISTER).equals(Value::of(&[ORIGINAL]))
    }

    pub fn in_reply_direction(self) -> Self {
        self.tracked(libc::NFT_CT_DIRECTION, None, REGISTER).equals(Value::of(&[REPLY]))
    }

    /// The packet belongs to no connection.
    pub fn untracked(self) -> Self {
        self.tracked(libc::NFT_CT_STATE, None, REGISTER).has_bits(INVALID | UNTRACKED)
    }

    /// Conntrack has looked at the packet and found no place for it, so it is not translated.
    pub fn invalid(self) -> Self {
        self.tracked(libc::NFT_CT_STATE, None, REGISTER).has_bits(INVALID)
    }

    pub fn not_invalid(self) -> Self {
        let state = self.tracked(libc::NFT_CT_STATE, None, REGISTER);
        state.mask(Value::EMPTY.number(INVALID), None).equals(Value::EMPTY.number(0))
    }

    /// Also matches an ICMP error about such a connection.
    pub fn connection_protocol(self, protocol: Protocol) -> Self {
        self.load(&[Field::ConnectionProtocol]).equals(Value::of(&[protocol.number()]))
    }

    /// The connection's first packet was in this zone.
    pub fn in_zone(self, zone: u16) -> Self {
        self.tracked(libc::NFT_CT_ZONE, Some(ORIGINAL), REGISTER).equals(Value::of(&zone.to_ne_bytes()))
    }

    /// A transparent socket listens at `address`. It gets the packet if that is then translated to the same address.
    pub fn finds_socket(self, address: SocketAddr) -> Self {
        let family = number(TPROXY_FAMILY, family_number(self.family).into());
        self.endpoint(address)
            .push("tproxy", [family, number(TPROXY_ADDRESS, REGISTER), number(TPROXY_PORT, REGISTER + 4)])
    }

    /// Matches if the reverse-path check fails: no route to the source uses the link that the packet came in on.
    pub fn fails_reverse_path(self) -> Self {
        self.fib(FIB_LINK, FIB_SOURCE | FIB_ARRIVAL).equals(Value::EMPTY.number(0))
    }

    pub fn passes_reverse_path(self) -> Self {
        self.fib(FIB_LINK, FIB_SOURCE | FIB_ARRIVAL).differs_from(Value::EMPTY.number(0))
    }

    /// Matches a source that does not belong on the packet's link. A link-local one belongs on every link, though a new
    /// pod's first packets can come before the route that says so.
    pub fn has_forged_source(self) -> Self {
        let unrouted = self.fails_reverse_path();
        if unrouted.family == Family::V6 { unrouted.not_in_range(Field::Source, IPV6_LINK_LOCAL) } else { unrouted }
    }

    pub fn in_set(self, set: &Set, key: &[Field]) -> Self {
        self.load(key).lookup(set, number(NFTNL_EXPR_LOOKUP_FLAGS, 0))
    }

    /// Matches every packet while the set has the address.
    pub fn while_in_set(self, set: &Set, ip: IpAddr) -> Self {
        self.load_address(ip).lookup(set, number(NFTNL_EXPR_LOOKUP_FLAGS, 0))
    }

    pub fn not_in_set(self, set: &Set, key: &[Field]) -> Self {
        self.load(key).lookup(set, number(NFTNL_EXPR_LOOKUP_FLAGS, libc::NFT_LOOKUP_F_INV as u32))
    }

    /// A socket gives its packets its `SO_PRIORITY`.
    pub fn has_priority(self, priority: u32) -> Self {
        self.meta(libc::NFT_META_PRIORITY, REGISTER).equals(Value::EMPTY.number(priority))
    }

    pub fn lacks_priority(self, priority: u32) -> Self {
        self.meta(libc::NFT_META_PRIORITY, REGISTER).differs_from(Value::EMPTY.number(priority))
    }

    /// Matches a UDP datagram that has more bytes than this, with its header.
    pub fn datagram_longer_than(self, length: u16) -> Self {
        self.protocol(Protocol::Udp)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 4, 2, REGISTER)
            .relate(libc::NFT_CMP_GT, Value::from(length))
    }

    fn load_network(self, address: Field, range: IpNet) -> Self {
        self.load(&[address]).mask(range.netmask().into(), None)
    }

    /// Of the bits in `mask`, the connection's status has exactly `bits`.
    fn status(self, mask: u32, bits: u32) -> Self {
        self.tracked(libc::NFT_CT_STATUS, None, REGISTER).has_field(mask, bits)
    }

    fn has_field(self, field: u32, value: u32) -> Self {
        self.mask(Value::EMPTY.number(field), None).equals(Value::EMPTY.number(value))
    }

    fn has_bits(self, bits: u32) -> Self {
        self.mask(Value::EMPTY.number(bits), None).differs_from(Value::EMPTY.number(0))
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
    let bytes: Vec<u8> = match name.strip_suffix('*') {
        Some(prefix) => prefix.bytes().take(libc::IFNAMSIZ).collect(),
        None => name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect(),
    };
    Value::of(&bytes)
}
