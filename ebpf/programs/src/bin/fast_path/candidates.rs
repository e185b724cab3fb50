//! Finds the TCP connections that are busy and last, and proposes them to the agent.
//!
//! Only the agent can ask conntrack for a connection's window scales. It never hears of short connections, which would
//! cost it more than the cache saves them.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf_common::fast_path::Settings;
use nodeweir_ebpf_common::fast_path::connection::{Candidate, mix};

use crate::cache::PODS;
use crate::checksum::Sum;
use crate::packet::{Packet, reversed};

const TALLY_BITS: u32 = 14;
/// A flow is busy if it has this many packets within a flow's lifetime.
const BUSY: u32 = 8;
/// It lasts if those span this part of a lifetime.
const LASTING: u32 = 50;

/// Flows share these by their hash. A flow keeps its tally for one lifetime, and so is proposed once in that time.
#[map(name = "flow_tallies")]
static TALLIES: Array<Tally> = Array::with_max_entries(1 << TALLY_BITS, 0);
#[map(name = "flow_candidates")]
static CANDIDATES: RingBuf = RingBuf::with_byte_size(1 << 18, 0);

#[repr(C)]
struct Tally {
    hash: u32,
    /// In the kernel's ticks.
    since: u32,
    /// Zero once the flow has been proposed.
    packets: u32,
}

/// `packet` is leaving, and its arrival was not noted.
#[inline(always)]
pub fn count(frame: Frame, packet: &Packet, settings: &Settings) -> Option<()> {
    if !packet.is_tcp() {
        return None;
    }
    let addresses = Sum::ZERO.plus_address(packet.tuple.source).plus_address(packet.tuple.destination).word();
    let hash = mix(mix(addresses) ^ packet.tuple.ports);
    let tally = TALLIES.value(&(hash >> (u32::BITS - TALLY_BITS)))?;
    let now = now() as u32;
    let age = now.wrapping_sub(tally.since);
    // A flow of a few packets gives way sooner, or a stream of short connections would occupy all tallies.
    let is_abandoned = tally.hash != hash && (1..BUSY).contains(&tally.packets) && age > settings.lifetime / 4;
    if age > settings.lifetime || is_abandoned {
        *tally = Tally { hash, since: now, packets: 1 };
    } else if tally.hash == hash && tally.packets != 0 {
        tally.packets += 1;
        if tally.packets >= BUSY && age >= settings.lifetime / LASTING {
            tally.packets = 0;
            propose(frame, packet);
        }
    }
    Some(())
}

/// The connection counts against the pod that sends the packet, or else against the one that receives it.
#[inline(never)]
fn propose(frame: Frame, packet: &Packet) {
    let is_pod = |link: u32| PODS.value(&link).is_some();
    let pod = match (frame.arrival_link(), frame.link()) {
        (link, _) if is_pod(link) => link,
        (_, link) if is_pod(link) => link,
        _ => 0,
    };
    // If the ring is full, the flow's next tally tries again.
    let _ = CANDIDATES.output::<Candidate>(Candidate { tuple: reversed(&packet.tuple), pod }, 0);
}
