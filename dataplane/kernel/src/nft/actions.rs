//! The parts of a rule that act on a packet, or on a set.

use std::net::{IpAddr, SocketAddr};

use nftnl::nftnl_sys::*;
use nodeweir_model::{Family, Protocol};

use super::encode::{Attribute, Expression, bytes, inner, number, text};
use super::rule::{ORIGINAL, REGISTER};
use super::set::length;
use super::{Field, Rule, Set, Value, Verdict};
use crate::netfilter::family_number;

const FULLY_RANDOM: u32 = 1 << 4;
const IN_PSEUDO_HEADER: u32 = 1;

impl Rule {
    pub fn then(self, verdict: Verdict) -> Self {
        let mut attributes = vec![number(NFTNL_EXPR_IMM_DREG, libc::NFT_REG_VERDICT as u32)];
        attributes.extend(verdict.attributes(NFTNL_EXPR_IMM_VERDICT, NFTNL_EXPR_IMM_CHAIN));
        self.push("immediate", attributes)
    }

    pub fn follow_by(self, verdicts: &Set, key: &[Field]) -> Self {
        self.load(key).lookup(verdicts, number(NFTNL_EXPR_LOOKUP_DREG, libc::NFT_REG_VERDICT as u32))
    }

    /// As [`follow_by`](Self::follow_by), with the same key for every packet.
    pub fn follow_at(self, verdicts: &Set, key: IpAddr) -> Self {
        self.load_address(key).lookup(verdicts, number(NFTNL_EXPR_LOOKUP_DREG, libc::NFT_REG_VERDICT as u32))
    }

    pub fn count(self) -> Self {
        self.push("counter", [])
    }

    pub fn set_mark(self, bits: u32) -> Self {
        self.set_mark_field(bits, bits)
    }

    /// Gives the bits of `field` this value.
    pub fn set_mark_field(self, field: u32, value: u32) -> Self {
        let mark = self.meta(libc::NFT_META_MARK, REGISTER);
        mark.mask(Value::EMPTY.number(!field), Some(Value::EMPTY.number(value))).store_mark()
    }

    pub fn clear_mark(self, bits: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).mask(Value::EMPTY.number(!bits), None).store_mark()
    }

    pub fn replace_mark(self, mark: u32) -> Self {
        self.constant(REGISTER, &mark.to_ne_bytes()).store_mark()
    }

    pub fn set_connection_mark_field(self, field: u32, value: u32) -> Self {
        let attributes = [number(NFTNL_EXPR_CT_KEY, libc::NFT_CT_MARK as u32), number(NFTNL_EXPR_CT_SREG, REGISTER)];
        self.tracked(libc::NFT_CT_MARK, None, REGISTER)
            .mask(Value::EMPTY.number(!field), Some(Value::EMPTY.number(value)))
            .push("ct", attributes)
    }

    /// Lowers the segment size that a TCP handshake offers. The kernel never raises it.
    pub fn limit_segment_size(self, size: u16) -> Self {
        const FLAGS: u32 = 13;
        const SYN: u8 = 0x02;
        const TCP_OPTIONS: u32 = 1;
        const SEGMENT_SIZE: u8 = 2;
        let option = [
            number(NFTNL_EXPR_EXTHDR_OP, TCP_OPTIONS),
            bytes(NFTNL_EXPR_EXTHDR_TYPE, &[SEGMENT_SIZE]),
            number(NFTNL_EXPR_EXTHDR_OFFSET, 2),
            number(NFTNL_EXPR_EXTHDR_LEN, 2),
            number(NFTNL_EXPR_EXTHDR_SREG, REGISTER),
        ];
        self.protocol(Protocol::Tcp)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, FLAGS, 1, REGISTER)
            .mask(Value::of(&[SYN]), None)
            .equals(Value::of(&[SYN]))
            .constant(REGISTER, &size.to_be_bytes())
            .push("exthdr", option)
    }

    /// Conntrack passes the packet over, and so nothing translates it.
    pub fn untrack(self) -> Self {
        self.push("notrack", [])
    }

    /// The first zone that a packet is given stays.
    pub fn set_zone(self, zone: u16) -> Self {
        let attributes = [number(NFTNL_EXPR_CT_KEY, libc::NFT_CT_ZONE as u32), number(NFTNL_EXPR_CT_SREG, REGISTER)];
        self.constant(REGISTER, &zone.to_ne_bytes()).push("ct", attributes)
    }

    /// As [`set_zone`](Self::set_zone), but the replies stay in zone 0.
    pub fn set_original_zone(self, zone: u16) -> Self {
        let attributes = [
            number(NFTNL_EXPR_CT_KEY, libc::NFT_CT_ZONE as u32),
            number(NFTNL_EXPR_CT_SREG, REGISTER),
            bytes(NFTNL_EXPR_CT_DIR, &[ORIGINAL]),
        ];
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
        self.constant(REGISTER, Value::from(address).as_bytes()).translate_source()
    }

    /// Changes only the source's port, and no later chain can translate it.
    pub fn keep_source_with_new_port(self) -> Self {
        self.load(&[Field::Source]).translate_source()
    }

    fn translate_source(self) -> Self {
        let attributes = [
            number(NFTNL_EXPR_NAT_TYPE, libc::NFT_NAT_SNAT as u32),
            number(NFTNL_EXPR_NAT_FAMILY, family_number(self.family).into()),
            number(NFTNL_EXPR_NAT_REG_ADDR_MIN, REGISTER),
            number(NFTNL_EXPR_NAT_FLAGS, FULLY_RANDOM),
        ];
        self.push("nat", attributes)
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

    fn update(self, set: &Set, seconds: u32, more: Option<Attribute>) -> Self {
        let mut attributes = vec![
            number(NFTNL_EXPR_DYNSET_SREG_KEY, REGISTER),
            number(NFTNL_EXPR_DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE as u32),
            bytes(NFTNL_EXPR_DYNSET_TIMEOUT, &(u64::from(seconds) * 1000).to_ne_bytes()),
            text(NFTNL_EXPR_DYNSET_SET_NAME, set.name),
        ];
        if let Some(attribute) = more {
            attributes.push(attribute);
        }
        self.push("dynset", attributes)
    }

    fn store_mark(self) -> Self {
        let key = number(NFTNL_EXPR_META_KEY, libc::NFT_META_MARK as u32);
        self.push("meta", [key, number(NFTNL_EXPR_META_SREG, REGISTER)])
    }
}
