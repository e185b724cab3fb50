//! The rules by which a table shows the [backstops](crate::bpf::Backstop) that it is there.

use nftnl::nftnl_sys::*;
use nodeweir_ebpf_common::backstop::{held, stamp};
use nodeweir_model::Family;

use super::encode::number;
use super::rule::REGISTER;
use super::{Chain, Field, Rule, Value, Verdict};

const RELEASE: &str = "release";

impl Rule {
    /// Releases the packets that a backstop holds with this priority. The table needs [`Chain::release`].
    pub fn release(self, priority: u32) -> Self {
        self.has_priority_bits(!held::FLIPPED, priority).then(Verdict::Jump(RELEASE.into()))
    }

    /// Adds these bits to the packet's priority, unless another program has set that.
    pub fn add_stamp(self, bits: u32) -> Self {
        self.has_priority_bits(!(stamp::FOREIGN - 1), 0)
            .load(&[Field::Scratch])
            .mask(Value::EMPTY.number(!bits), Some(Value::EMPTY.number(bits)))
            .store_meta(libc::NFT_META_PRIORITY)
    }

    pub fn replace_priority(self, priority: u32) -> Self {
        self.constant(REGISTER, &priority.to_ne_bytes()).store_meta(libc::NFT_META_PRIORITY)
    }

    /// On the prerouting hook: the kernel then forwards a packet that has come in a multicast frame.
    pub fn take_for_host(self) -> Self {
        self.constant(REGISTER, &[libc::PACKET_HOST]).store_meta(libc::NFT_META_PKTTYPE)
    }

    fn has_priority_bits(self, mask: u32, bits: u32) -> Self {
        self.load(&[Field::Scratch]).mask(Value::EMPTY.number(mask), None).equals(Value::EMPTY.number(bits))
    }

    /// Flips these bits in the first byte of the destination. It mends the IP header's checksum, and no other.
    fn flip_destination(self, bits: u8) -> Self {
        let length = Field::Destination.length(self.family);
        let mut attributes = vec![
            number(NFTNL_EXPR_PAYLOAD_SREG, REGISTER),
            number(NFTNL_EXPR_PAYLOAD_BASE, libc::NFT_PAYLOAD_NETWORK_HEADER as u32),
            number(NFTNL_EXPR_PAYLOAD_OFFSET, self.address_offset(Field::Destination)),
            number(NFTNL_EXPR_PAYLOAD_LEN, length),
        ];
        if self.family == Family::V4 {
            attributes.push(number(NFTNL_EXPR_PAYLOAD_CSUM_TYPE, libc::NFT_PAYLOAD_CSUM_INET as u32));
            attributes.push(number(NFTNL_EXPR_PAYLOAD_CSUM_OFFSET, 10));
        }
        let address = |bytes: [u8; 16]| Value::of(&bytes[..length as usize]);
        let flipped = address(u128::from(bits).to_le_bytes());
        self.load(&[Field::Destination]).mask(address([0xff; 16]), Some(flipped)).push("payload", attributes)
    }

    fn store_meta(self, key: i32) -> Self {
        self.push("meta", [number(NFTNL_EXPR_META_KEY, key as u32), number(NFTNL_EXPR_META_SREG, REGISTER)])
    }
}

impl Chain {
    /// Only the prerouting hook may lead here.
    pub fn release(family: Family) -> Self {
        // Older kernels can combine a field only with a constant, so each bit has a rule.
        let flip_back = |bit: u8| Rule::new(family).has_priority_bits(bit.into(), bit.into()).flip_destination(bit);
        let to_host = Rule::new(family).take_for_host();
        Self::plain(RELEASE, (0..8).map(|place| flip_back(1 << place)).chain([to_host.replace_priority(0)]))
    }
}
