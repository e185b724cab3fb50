//! Keeps a flow's packets in order while some pass the tunnel's device and others do not.
//!
//! The device has a queue of its own on each CPU, beside the backlog in which unwrapped packets wait.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::now;
use nodeweir_ebpf_common::fast_path::Settings;
use nodeweir_ebpf_common::fast_path::connection::mix;

#[map(name = "peer_order")]
static ORDER: PerCpuArray<DeviceOrder> = PerCpuArray::with_max_entries(1, 0);

/// In ticks. A datagram that has not come out of the device by then was dropped, or merged with another.
const LONGEST_PASSAGE: u32 = 2;
const LANE_BITS: u32 = 10;

#[repr(C)]
pub struct DeviceOrder {
    /// The tag of the last datagram that this CPU has left to the device, or zero once it is out.
    newest: u32,
    newest_since: u32,
    /// When a datagram that only the device can unwrap last came, by the hash of its ports.
    lanes: [u32; 1 << LANE_BITS],
}

impl DeviceOrder {
    #[inline(always)]
    pub fn of_this_cpu() -> Option<&'static mut Self> {
        ORDER.value(&0)
    }

    #[inline(always)]
    pub fn note_entry(&mut self, tag: u32) {
        self.newest = tag;
        self.newest_since = now() as u32;
    }

    #[inline(always)]
    pub fn note_exit(&mut self, tag: u32) {
        if self.newest == tag {
            self.newest = 0;
        }
    }

    /// Any packet that skipped the device now could overtake one.
    #[inline(always)]
    pub fn is_occupied(&self) -> bool {
        self.newest != 0 && (now() as u32).wrapping_sub(self.newest_since) <= LONGEST_PASSAGE
    }

    #[inline(always)]
    pub fn note_need(&mut self, ports: u32) {
        self.lanes[lane(ports)] = now() as u32;
    }

    /// The flow's next datagram may need the device too, and could then overtake a packet in the backlog.
    #[inline(always)]
    pub fn was_needed(&self, ports: u32, settings: &Settings) -> bool {
        (now() as u32).wrapping_sub(self.lanes[lane(ports)]) < settings.lifetime
    }
}

#[inline(always)]
fn lane(ports: u32) -> usize {
    (mix(ports) >> (u32::BITS - LANE_BITS)) as usize
}
