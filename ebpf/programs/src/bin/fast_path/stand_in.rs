//! Sends the stand-ins of a catch-up. A program cannot make a packet, so each is a copy of the packet at hand, with
//! other headers. Each arrives where its end's packets do, and the table drops it as soon as conntrack has seen it.

use core::slice;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::forwarding::{Frame, Part};
use nodeweir_ebpf::offset::{ETHER_TYPE, NETWORK_HEADER};
use nodeweir_ebpf::{Edit, Plain};
use nodeweir_ebpf_common::fast_path::connection::{Connection, Inlet};
use nodeweir_ebpf_common::fast_path::stream::{Position, Snapshot, StandIn};

use crate::ip::{Ip, Ipv6};
use crate::tcp::Tcp;

const LOOPBACK: u32 = 1;

/// Room for the bytes that the stand-ins overwrite, which the program's stack lacks.
#[map(name = "flow_original")]
static ORIGINAL: PerCpuArray<Original> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
struct Original {
    ethernet: [u8; NETWORK_HEADER],
    rest: [u8; size_of::<Headers<Ipv6>>()],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Headers<H> {
    ip: H,
    tcp: Tcp,
}

impl<H: Plain> Plain for Headers<H> {}

/// The stand-ins join this CPU's backlog in their order, and the packet is left without a hash. After `false` some are
/// missing, and the packet may be damaged.
///
/// Each has `padding` bytes of the packet as its data. The kernel drops a copy that ends before the place of a checksum
/// which it has left for a device to finish.
#[inline(never)]
pub fn send_all<H: Ip>(frame: Frame, connection: &Connection, snapshot: &Snapshot, padding: u16) -> bool {
    // Receive packet steering would put the copies on several CPUs, but leaves alone a packet whose hash is zero.
    frame.set_hash(0);
    let queue = frame.queue();
    frame.set_queue(0);
    let Some(Original { ethernet, rest }) = ORIGINAL.value(&0) else { return false };
    let rest = &mut rest[..size_of::<Headers<H>>()];
    let is_saved = frame.read_into(0, ethernet).is_some() && frame.read_into(NETWORK_HEADER, rest).is_some();
    let send = |stand_in: &StandIn| {
        send::<H>(frame, &connection.inlets[stand_in.sender as usize], &stand_in.position, padding).then_some(())
    };
    let is_sent = is_saved && connection.stream.stand_ins(snapshot, send).is_some();
    frame.set_queue(queue);
    is_sent
        && frame.write(0, ethernet, Part::Link).is_some()
        && frame.write(NETWORK_HEADER, rest, Part::Packet).is_some()
}

#[inline(never)]
fn send<H: Ip>(frame: Frame, inlet: &Inlet, position: &Position, padding: u16) -> bool {
    let headers = Headers {
        ip: H::of_segment(&inlet.tuple, padding.wrapping_add(size_of::<Tcp>() as u16)),
        tcp: Tcp::of_stand_in(&inlet.tuple, position, padding),
    };
    let arrive_on = |link, macs: &[u16; 6]| frame.write(0, macs, Part::Link).and_then(|()| frame.copy_to(link));
    frame.write(ETHER_TYPE, &[H::ETHER_TYPE], Part::Link).is_some()
        && frame.write(NETWORK_HEADER, slice::from_ref(&headers), Part::Packet).is_some()
        // The end's link may be down or gone. Before Linux 5.12, the copy must also fit its MTU.
        && (arrive_on(inlet.link, &inlet.macs).is_some() || arrive_on(LOOPBACK, &[0; 6]).is_some())
}
