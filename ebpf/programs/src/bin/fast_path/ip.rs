//! The IPv4 and IPv6 headers, as far as the cache reads and rewrites them. Fields are in network order.

use aya_ebpf::bindings::{
    BPF_F_ADJ_ROOM_DECAP_L3_IPV4, BPF_F_ADJ_ROOM_DECAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4,
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
};
use network_types::ip::IpProto;
use nodeweir_ebpf::extensions;
use nodeweir_ebpf::forwarding::{Frame, random};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf::{IPV4, IPV6, Plain};
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::peer::Outer;
use nodeweir_ebpf_common::fast_path::{Flow, Tuple};

use crate::checksum::Sum;

pub const TCP: u8 = IpProto::Tcp as u8;
pub const UDP: u8 = IpProto::Udp as u8;

const USUAL_HOPS: u8 = 64;

pub struct Fields {
    pub source: Words,
    pub destination: Words,
    pub protocol: u8,
    pub hops: u8,
    /// DSCP and ECN.
    pub class: u8,
}

pub trait Ip: Plain {
    const ETHER_TYPE: u16;
    /// 0 for IPv4 and 1 for IPv6.
    const FAMILY: usize;
    /// The flags that tell the kernel that this header is added, or is uncovered.
    const AS_OUTER: u32;
    const AS_INNER: u32;

    /// `None` for a fragment, and for a header with options.
    fn fields(&self) -> Option<Fields>;

    /// The source, then the destination.
    fn addresses(&self) -> [Words; 2];

    /// Of the whole IP packet, as the header gives it. `None` if its field is zero.
    fn stated_length(&self) -> Option<u32>;

    /// Of the whole IP packet at the offset `network`. Under BIG TCP an offloaded one is too long for the field.
    #[inline(always)]
    fn length(&self, frame: Frame, network: usize) -> u32 {
        match self.stated_length() {
            Some(length) => length,
            None if frame.segment_payload() != 0 => frame.length().wrapping_sub(network as u32),
            None => 0,
        }
    }

    /// The offset of the frame's TCP header, behind any options or extension headers. A later fragment has none.
    fn find_tcp(&self, frame: Frame) -> Option<usize>;

    /// The header of a TCP segment of `length` bytes.
    fn of_segment(tuple: &Tuple, length: u16) -> Self;

    /// Translates the addresses and counts a hop.
    fn forward(&mut self, flow: &Flow);

    /// What `forward` adds to the sum of the header's bytes.
    fn sum_change(flow: &Flow) -> Option<u32>;

    fn fixed_bits(&self) -> u32;

    /// The header of a tunnel's UDP datagram of `payload` bytes.
    fn of_tunnel(outer: &Outer, payload: u16) -> Self;

    /// The sum of the whole packet. Its checksums are right or will be, so the payload need not be read.
    fn packet_sum(&self) -> Sum;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ipv4 {
    version_and_words: u8,
    class: u8,
    length: u16,
    id: u16,
    fragment: u16,
    hops: u8,
    protocol: u8,
    checksum: u16,
    source: u32,
    destination: u32,
}

impl Plain for Ipv4 {}

impl Ipv4 {
    /// Without the checksum field.
    #[inline(always)]
    fn sum(&self) -> Sum {
        let sum = Sum::ZERO.plus(word(self.version_and_words, self.class)).plus(self.length).plus(self.id);
        sum.plus(self.fragment).plus(word(self.hops, self.protocol)).plus(self.source).plus(self.destination)
    }
}

impl Ip for Ipv4 {
    const ETHER_TYPE: u16 = IPV4;
    const FAMILY: usize = 0;
    const AS_OUTER: u32 = BPF_F_ADJ_ROOM_ENCAP_L3_IPV4;
    const AS_INNER: u32 = BPF_F_ADJ_ROOM_DECAP_L3_IPV4;

    #[inline(always)]
    fn fields(&self) -> Option<Fields> {
        const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
        (self.version_and_words == 0x45 && self.fragment & !DONT_FRAGMENT == 0).then_some(Fields {
            source: [self.source, 0, 0, 0],
            destination: [self.destination, 0, 0, 0],
            protocol: self.protocol,
            hops: self.hops,
            class: self.class,
        })
    }

    #[inline(always)]
    fn addresses(&self) -> [Words; 2] {
        [[self.source, 0, 0, 0], [self.destination, 0, 0, 0]]
    }

    #[inline(always)]
    fn stated_length(&self) -> Option<u32> {
        (self.length != 0).then_some(u16::from_be(self.length).into())
    }

    #[inline(always)]
    fn find_tcp(&self, _: Frame) -> Option<usize> {
        const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();
        (self.protocol == TCP && self.fragment & FRAGMENT_OFFSET == 0)
            .then_some(NETWORK_HEADER + 4 * usize::from(self.version_and_words & 0xf))
    }

    #[inline(always)]
    fn of_segment(tuple: &Tuple, length: u16) -> Self {
        let mut header = Self {
            version_and_words: 0x45,
            class: 0,
            length: length.wrapping_add(size_of::<Self>() as u16).to_be(),
            id: 0,
            fragment: 0,
            hops: USUAL_HOPS,
            protocol: TCP,
            checksum: 0,
            source: tuple.source[0],
            destination: tuple.destination[0],
        };
        header.checksum = header.sum().field();
        header
    }

    #[inline(always)]
    fn forward(&mut self, flow: &Flow) {
        self.source = flow.translated.source[0];
        self.destination = flow.translated.destination[0];
        self.hops -= 1;
        self.checksum = Sum::ZERO.plus(!self.checksum).plus(flow.address_change).minus(word(1, 0)).field();
    }

    /// The header's own checksum makes up for every change.
    #[inline(always)]
    fn sum_change(_: &Flow) -> Option<u32> {
        None
    }

    #[inline(always)]
    fn fixed_bits(&self) -> u32 {
        u32::from(self.class) << 16 | u32::from(self.fragment)
    }

    #[inline(always)]
    fn of_tunnel(outer: &Outer, payload: u16) -> Self {
        let mut header = Self {
            version_and_words: 0x45,
            class: (outer.fixed_bits >> 16) as u8,
            length: (payload + size_of::<Self>() as u16).to_be(),
            id: random() as u16,
            fragment: outer.fixed_bits as u16,
            hops: outer.hops as u8,
            protocol: UDP,
            checksum: 0,
            source: outer.source[0],
            destination: outer.destination[0],
        };
        header.checksum = header.sum().field();
        header
    }

    /// The header sums to zero, and the rest to the opposite of its pseudo-header.
    #[inline(always)]
    fn packet_sum(&self) -> Sum {
        let payload = u16::from_be(self.length).wrapping_sub(size_of::<Self>() as u16);
        Sum::ZERO.minus(self.source).minus(self.destination).minus(word(0, self.protocol)).minus(payload.to_be())
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ipv6 {
    version_and_class: u16,
    label: u16,
    payload: u16,
    next_header: u8,
    hops: u8,
    source: Words,
    destination: Words,
}

impl Plain for Ipv6 {}

impl Ip for Ipv6 {
    const ETHER_TYPE: u16 = IPV6;
    const FAMILY: usize = 1;
    const AS_OUTER: u32 = BPF_F_ADJ_ROOM_ENCAP_L3_IPV6;
    const AS_INNER: u32 = BPF_F_ADJ_ROOM_DECAP_L3_IPV6;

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
        })
    }

    #[inline(always)]
    fn addresses(&self) -> [Words; 2] {
        [self.source, self.destination]
    }

    #[inline(always)]
    fn stated_length(&self) -> Option<u32> {
        (self.payload != 0).then_some(size_of::<Self>() as u32 + u32::from(u16::from_be(self.payload)))
    }

    #[inline(always)]
    fn find_tcp(&self, frame: Frame) -> Option<usize> {
        extensions::find_tcp(frame, self.next_header)
    }

    #[inline(always)]
    fn of_segment(tuple: &Tuple, length: u16) -> Self {
        Self {
            version_and_class: 0x6000_u16.to_be(),
            label: 0,
            payload: length.to_be(),
            next_header: TCP,
            hops: USUAL_HOPS,
            source: tuple.source,
            destination: tuple.destination,
        }
    }

    #[inline(always)]
    fn forward(&mut self, flow: &Flow) {
        self.source = flow.translated.source;
        self.destination = flow.translated.destination;
        self.hops -= 1;
    }

    #[inline(always)]
    fn sum_change(flow: &Flow) -> Option<u32> {
        Some(Sum::ZERO.plus(flow.address_change).minus(word(0, 1)).word())
    }

    #[inline(always)]
    fn fixed_bits(&self) -> u32 {
        u32::from(self.version_and_class) << 16 | u32::from(self.label)
    }

    #[inline(always)]
    fn of_tunnel(outer: &Outer, payload: u16) -> Self {
        let version_and_class = (outer.fixed_bits >> 16) as u16;
        let label = outer.fixed_bits as u16;
        let hops = outer.hops as u8;
        let source = outer.source;
        let destination = outer.destination;
        Self { version_and_class, label, payload: payload.to_be(), next_header: UDP, hops, source, destination }
    }

    /// The pseudo-header cancels the addresses and the length.
    #[inline(always)]
    fn packet_sum(&self) -> Sum {
        Sum::ZERO.plus(self.fixed_bits()).plus(word(self.next_header, self.hops)).minus(word(0, self.next_header))
    }
}

/// Two bytes of a packet, as a checksum adds them.
#[inline(always)]
pub fn word(first: u8, second: u8) -> u16 {
    u16::from_ne_bytes([first, second])
}
