//! The IPv4 and IPv6 headers, as far as the cache reads and rewrites them. Fields are in network order.

use nodeweir_ebpf::{IPV4, IPV6, Plain};
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::Flow;

use crate::checksum;

pub struct Fields {
    pub source: Words,
    pub destination: Words,
    pub protocol: u8,
    pub hops: u8,
    /// DSCP and ECN.
    pub class: u8,
    /// Of the whole IP packet.
    pub length: u32,
}

pub trait Ip: Plain {
    const ETHER_TYPE: u16;

    /// `None` for a fragment, and for a header with options.
    fn fields(&self) -> Option<Fields>;

    /// Translates the addresses and counts a hop.
    fn forward(&mut self, flow: &Flow);

    /// What `forward` adds to the sum of the header's bytes.
    fn sum_change(flow: &Flow) -> Option<u32>;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ipv4 {
    version_and_words: u8,
    class: u8,
    length: u16,
    _id: u16,
    fragment: u16,
    hops: u8,
    protocol: u8,
    checksum: u16,
    source: u32,
    destination: u32,
}

impl Plain for Ipv4 {}

impl Ip for Ipv4 {
    const ETHER_TYPE: u16 = IPV4;

    #[inline(always)]
    fn fields(&self) -> Option<Fields> {
        const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
        (self.version_and_words == 0x45 && self.fragment & !DONT_FRAGMENT == 0).then_some(Fields {
            source: [self.source, 0, 0, 0],
            destination: [self.destination, 0, 0, 0],
            protocol: self.protocol,
            hops: self.hops,
            class: self.class,
            length: u16::from_be(self.length).into(),
        })
    }

    #[inline(always)]
    fn forward(&mut self, flow: &Flow) {
        const ONE_HOP_LESS: u32 = !(u16::from_ne_bytes([1, 0]) as u32);
        (self.source, self.destination) = (flow.translated.source[0], flow.translated.destination[0]);
        self.hops -= 1;
        self.checksum = checksum::updated(self.checksum, checksum::add(flow.address_change, ONE_HOP_LESS));
    }

    /// The header's own checksum makes up for every change.
    #[inline(always)]
    fn sum_change(_: &Flow) -> Option<u32> {
        None
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ipv6 {
    version_and_class: u16,
    _label: u16,
    payload: u16,
    next_header: u8,
    hops: u8,
    source: Words,
    destination: Words,
}

impl Plain for Ipv6 {}

impl Ip for Ipv6 {
    const ETHER_TYPE: u16 = IPV6;

    /// Fragments and options show as protocols that the cache does not know.
    #[inline(always)]
    fn fields(&self) -> Option<Fields> {
        let first = u16::from_be(self.version_and_class);
        (first >> 12 == 6).then_some(Fields {
            source: self.source,
            destination: self.destination,
            protocol: self.next_header,
            hops: self.hops,
            class: (first >> 4) as u8,
            length: size_of::<Self>() as u32 + u32::from(u16::from_be(self.payload)),
        })
    }

    #[inline(always)]
    fn forward(&mut self, flow: &Flow) {
        (self.source, self.destination) = (flow.translated.source, flow.translated.destination);
        self.hops -= 1;
    }

    #[inline(always)]
    fn sum_change(flow: &Flow) -> Option<u32> {
        const ONE_HOP_LESS: u32 = !(u16::from_ne_bytes([0, 1]) as u32);
        Some(checksum::add(flow.address_change, ONE_HOP_LESS))
    }
}
