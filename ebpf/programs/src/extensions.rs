//! IPv6's extension headers.

use network_types::ip::IpProto;

use crate::forwarding::Frame;
use crate::{Packet, offset};

const TCP: u8 = IpProto::Tcp as u8;
const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
const ROUTING: u8 = IpProto::Ipv6Route as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
const OPTIONS: u8 = IpProto::Ipv6Opts as u8;
const AUTHENTICATION: u8 = IpProto::Ah as u8;
/// It stands for the protocol of a later fragment.
const NO_HEADER: u8 = IpProto::Ipv6NoNxt as u8;
/// RFC 8200 lets each come once, and the destination's options twice.
const MOST_EXTENSIONS: usize = 6;

/// The offset of the TCP header, given the fixed header's `next` header. A later fragment has none.
#[inline(always)]
pub fn find_tcp(frame: Frame, next: u8) -> Option<usize> {
    let (protocol, offset) = find_transport(frame, next)?;
    (protocol == TCP).then_some(offset)
}

/// The protocol and the offset of what follows the extensions, or `None` if they are cut short or too many.
#[inline(always)]
pub fn find_transport(frame: Frame, mut next: u8) -> Option<(u8, usize)> {
    let mut offset = offset::IPV6_PAYLOAD;
    for _ in 0..MOST_EXTENSIONS {
        if !is_extension(next) {
            break;
        }
        let [following, size, high, low] = frame.context().read::<[u8; 4]>(offset)?;
        offset += match next {
            FRAGMENT if high != 0 || low & 0xf8 != 0 => return Some((NO_HEADER, offset)),
            FRAGMENT => 8,
            AUTHENTICATION => 4 * (usize::from(size) + 2),
            _ => 8 * (usize::from(size) + 1),
        };
        next = following;
    }
    (!is_extension(next)).then_some((next, offset))
}

#[inline(always)]
fn is_extension(next: u8) -> bool {
    matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | OPTIONS | AUTHENTICATION)
}
