//! Remembers how a packet arrived, until the stack sends it out.
//!
//! That happens on the same CPU, but a device's packets are classified in batches before any is routed. So there is a
//! ring of notes, and each packet carries the number of its own.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf_common::fast_path::{Settings, Tuple};

use crate::packet::Packet;

/// As many packets as one poll of a device yields.
const RING: usize = 64;

#[map(name = "flow_notes")]
static NOTES: PerCpuArray<Notes> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
struct Notes {
    last_tag: u16,
    ring: [Note; RING],
}

#[repr(C)]
pub struct Note {
    /// This and `generation` date from before nftables judged the packet, so that no old verdict gets a new life.
    pub expires: u64,
    pub generation: u32,
    pub link: u32,
    pub tuple: Tuple,
    hash: u32,
    length: u32,
    tag: u16,
    hops: u8,
    class: u8,
}

#[inline(always)]
pub fn take_down(frame: Frame, packet: &Packet, settings: &Settings) {
    let hash = frame.hash();
    NOTES.edit(&0, |notes| {
        let tag = notes.last_tag.wrapping_add(1);
        notes.last_tag = tag;
        notes.ring[usize::from(tag) % RING] = Note {
            expires: now() + u64::from(settings.lifetime),
            generation: settings.generation,
            link: frame.link(),
            tuple: packet.tuple,
            hash,
            length: frame.length(),
            tag,
            hops: packet.hops,
            class: packet.class,
        };
        frame.set_tag(tag.into());
    });
}

/// Calls `learn` with the note on this leaving packet, if the stack has only routed and translated it.
#[inline(always)]
pub fn look_up(frame: Frame, packet: &Packet, learn: impl FnOnce(&Note)) {
    let (tag, hash) = (frame.tag() as u16, frame.hash());
    frame.set_tag(0);
    NOTES.edit(&0, |notes| {
        let note = &notes.ring[usize::from(tag) % RING];
        // A packet that has waited, as for a neighbour, can find another packet's note under its tag.
        let is_own = note.tag == tag && note.hash == hash && note.link == frame.arrival_link();
        let is_intact = note.length >= frame.length()
            && note.tuple.ether_type == packet.tuple.ether_type
            && note.tuple.protocol == packet.tuple.protocol
            && note.class == packet.class
            && note.hops == packet.hops.wrapping_add(1);
        if is_own && is_intact {
            learn(note);
        }
    });
}
