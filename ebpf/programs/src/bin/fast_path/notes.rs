//! Remembers something about a packet while the stack has it.
//!
//! The packet comes back on the same CPU, but a device's packets are classified in batches before any is routed. So
//! there is a ring of notes, and each packet is tagged with the number of its own.

use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, LAST_TAG};

/// As many packets as one poll of a device yields.
const RING: usize = 64;

pub type Notes<T> = PerCpuArray<Ring<T>>;

#[repr(C)]
pub struct Ring<T> {
    last_tag: u16,
    tags: [u16; RING],
    notes: [T; RING],
}

/// Tags the packet, and returns the place for its note.
#[inline(always)]
pub fn record<T>(notes: &Notes<T>, frame: Frame) -> Option<&'static mut T> {
    let ring = notes.value(&0)?;
    // An untagged packet has zero.
    let tag = (ring.last_tag.wrapping_add(1) & LAST_TAG).max(1);
    ring.last_tag = tag;
    ring.tags[usize::from(tag) % RING] = tag;
    frame.set_tag(tag.into());
    Some(&mut ring.notes[usize::from(tag) % RING])
}

/// A packet that has waited, as for a neighbour, can find another's note under its tag. The caller must check for that.
#[inline(always)]
pub fn look_up<T>(notes: &Notes<T>, frame: Frame) -> Option<&'static T> {
    let tag = Some(frame.tag() as u16).filter(|&tag| tag != 0)?;
    frame.set_tag(0);
    let ring = notes.value(&0)?;
    let place = usize::from(tag) % RING;
    (ring.tags[place] == tag).then_some(&ring.notes[place])
}
