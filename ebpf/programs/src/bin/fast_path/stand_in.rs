//! Sends the stand-ins of a catch-up. A program cannot make a packet, so each is a copy of the packet at hand, with
//! other headers. The table drops it as soon as conntrack has seen it.
//!
//! A catch-up that is lost would end the connection, so it goes by two ways. On the ends' own links, it can meet a
//! changed MAC or route, a policer, or a link that is down. On the loopback link, it can meet a `notrack` rule.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, Part};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::connection::{ConnectionRecord, IngressPath};
use nodeweir_ebpf_common::fast_path::stream::{Position, Snapshot, StandIn};

use crate::ip::{Ip, Ipv6};
use crate::tcp::Tcp;

const LOOPBACK: u32 = 1;

/// Room for the bytes that the stand-ins overwrite, which the program's stack lacks.
#[map(name = "flow_original")]
static ORIGINAL: PerCpuArray<Original> = PerCpuArray::with_max_entries(1, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Way {
    Loopback,
    OwnLink,
}

#[repr(C)]
struct Original {
    ethernet: [u8; NETWORK_HEADER],
    rest: [u8; size_of::<Ipv6>() + size_of::<Tcp>()],
    tag: u32,
}

/// The stand-ins join this CPU's backlog in their order, and the packet is left without a hash. After `false` some are
/// missing on both ways, and the packet may be damaged.
///
/// Each has `padding` bytes of the packet as its data. The kernel drops a copy that ends before the place of a checksum
/// which it has left for a device to finish.
#[inline(always)]
pub fn send_all<H: Ip>(frame: Frame, connection: &ConnectionRecord, snapshot: &Snapshot, padding: u16) -> bool {
    send_by::<H>(frame, connection, snapshot, padding, Way::Loopback)
        | send_by::<H>(frame, connection, snapshot, padding, Way::OwnLink)
}

#[inline(never)]
fn send_by<H: Ip>(frame: Frame, connection: &ConnectionRecord, snapshot: &Snapshot, padding: u16, way: Way) -> bool {
    let Some(Original { ethernet, rest, tag }) = ORIGINAL.value(&0) else { return false };
    let rest = &mut rest[..size_of::<H>() + size_of::<Tcp>()];
    if frame.read_into(0, ethernet).is_none() || frame.read_into(NETWORK_HEADER, rest).is_none() {
        return false;
    }
    // Receive packet steering would put the copies on several CPUs, but leaves alone a packet whose hash is zero.
    frame.set_hash(0);
    let queue = frame.queue();
    frame.set_queue(0);
    // A tunnel's backstop knows them by this.
    *tag = frame.tag();
    frame.set_tag(u16::MAX.into());
    let send = |stand_in: &StandIn| {
        send::<H>(frame, &connection.ingresses[stand_in.sender as usize], &stand_in.position, padding, way)
            .then_some(())
    };
    let is_sent = connection.stream.stand_ins(snapshot, send).is_some();
    frame.set_queue(queue);
    frame.set_tag(*tag);
    frame.write(0, ethernet, Part::Link).is_some()
        && frame.write(NETWORK_HEADER, rest, Part::Packet).is_some()
        && is_sent
}

#[inline(never)]
fn send<H: Ip>(frame: Frame, ingress: &IngressPath, position: &Position, padding: u16, way: Way) -> bool {
    let [a, b, c, d, e, f] = if way == Way::Loopback { [0; 6] } else { ingress.macs };
    let write_all = || {
        frame.write(0, &[a, b, c, d, e, f, H::ETHER_TYPE], Part::Link)?;
        let ip = H::of_segment(&ingress.tuple, padding.wrapping_add(size_of::<Tcp>() as u16));
        frame.write(NETWORK_HEADER, &[ip], Part::Packet)?;
        frame.write(
            NETWORK_HEADER + size_of::<H>(),
            &[Tcp::of_stand_in(&ingress.tuple, position, padding)],
            Part::Packet,
        )
    };
    write_all().and_then(|()| frame.copy_to(if way == Way::Loopback { LOOPBACK } else { ingress.link })).is_some()
}
