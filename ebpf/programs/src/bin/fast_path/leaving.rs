//! Sees what the stack has made of a packet.

use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::Frame;
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::Settings;

use crate::cache::COUNTS;
use crate::ip::Ip;
use crate::packet::Packet;
use crate::{candidates, learning, wrapping};

#[inline(always)]
pub fn leave<H: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    match frame.mark() {
        0 => return leave_tunnel::<H>(frame, settings),
        mark if mark == settings.mark => frame.set_mark(0),
        _ => return None,
    }
    if frame.tag() != 0 {
        return leave_noted::<H>(frame, settings);
    }
    let packet = count_miss::<H>(frame, settings)?;
    if packet.is_tcp() { candidates::count::<H>(frame, &packet, settings) } else { None }
}

/// This and the next are never inlined, so that the segments of short connections need no room on the stack.
#[inline(never)]
fn leave_noted<H: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    learning::learn::<H>(frame, &count_miss::<H>(frame, settings)?, settings)
}

#[inline(never)]
fn leave_tunnel<H: Ip>(frame: Frame, settings: &Settings) -> Option<()> {
    let datagram = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if datagram.goes_to_tunnel_port(settings) { wrapping::learn::<H>(frame, &datagram, settings) } else { None }
}

/// `None` if the cache would never carry the packet.
#[inline(always)]
fn count_miss<H: Ip>(frame: Frame, settings: &Settings) -> Option<Packet> {
    let packet = Packet::read::<H>(frame, NETWORK_HEADER)?;
    if packet.is_dns() || packet.goes_to_tunnel_port(settings) {
        return None;
    }
    COUNTS.edit(&0, |counts| counts.misses += 1);
    Some(packet)
}
