//! The TCP header. Fields are in network order.

use nodeweir_ebpf::Plain;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf_common::fast_path::Tuple;
use nodeweir_ebpf_common::fast_path::connection::STAND_IN_POINTER;
use nodeweir_ebpf_common::fast_path::stream::{Position, Segment, SegmentKind};

use crate::checksum::Sum;
use crate::ip::{Ip, TCP, word};

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;

const BARE: u32 = size_of::<Tcp>() as u32;
const WITH_TIMESTAMPS: u32 = BARE + 12;
/// Two no-ops, then the option's kind and length, as RFC 7323 recommends.
const TIMESTAMPS: u32 = u32::from_ne_bytes([1, 1, 8, 10]);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tcp {
    ports: u32,
    sequence: u32,
    ack: u32,
    words: u8,
    flags: u8,
    window: u16,
    checksum: u16,
    urgent: u16,
}

impl Plain for Tcp {}

impl Tcp {
    /// With its options.
    #[inline(always)]
    pub fn length(&self) -> u32 {
        4 * u32::from(self.words >> 4)
    }

    /// Its sender will send no more data.
    #[inline(always)]
    pub fn closes(&self) -> bool {
        self.flags & (FIN | RST) != 0
    }

    #[inline(always)]
    pub fn is_stand_in(&self) -> bool {
        self.flags == ACK && self.urgent == STAND_IN_POINTER.to_be()
    }

    /// A stand-in's header. Its checksum is right only if no `padding` follows.
    #[inline(always)]
    pub fn of_stand_in(tuple: &Tuple, position: &Position, padding: u16) -> Self {
        let mut header = Self {
            ports: tuple.ports,
            sequence: position.end.wrapping_sub(padding.into()).to_be(),
            ack: position.ack.to_be(),
            words: (BARE as u8 / 4) << 4,
            flags: ACK,
            window: (position.window as u16).to_be(),
            checksum: 0,
            urgent: STAND_IN_POINTER.to_be(),
        };
        let sum = Sum::ZERO.plus_address(tuple.source).plus_address(tuple.destination);
        let sum = sum.plus(word(0, TCP)).plus(word(0, BARE as u8));
        let sum = sum.plus(header.ports).plus(header.sequence).plus(header.ack);
        header.checksum = sum.plus(word(header.words, header.flags)).plus(header.window).plus(header.urgent).field();
        header
    }
}

/// Reads the segment of the IP packet at the offset `network`, which `Packet::read` has accepted.
#[inline(always)]
pub fn segment<H: Ip>(frame: Frame, network: usize) -> Option<Segment> {
    let transport = network + size_of::<H>();
    let options = transport + size_of::<Tcp>();
    let tcp: Tcp = frame.header(transport)?;
    let payload = frame.header::<H>(network)?.length(frame, network).checked_sub(size_of::<H>() as u32 + tcp.length());
    let kind = match (tcp.flags & (FIN | SYN | RST | ACK | URG), tcp.length()) {
        _ if payload.is_none() => SegmentKind::Last,
        (ACK, BARE) => SegmentKind::Plain,
        (ACK, WITH_TIMESTAMPS) if frame.header(options) == Some(TIMESTAMPS) => SegmentKind::Plain,
        (flags, _) if flags & !URG == ACK => SegmentKind::Unusual,
        _ => SegmentKind::Last,
    };
    let start = u32::from_be(tcp.sequence);
    let position = Position {
        end: start.wrapping_add(payload.unwrap_or(0)),
        ack: u32::from_be(tcp.ack),
        window: u16::from_be(tcp.window).into(),
    };
    Some(Segment { start, position, kind })
}
