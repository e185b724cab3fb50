//! Finds the TCP connections that are busy or that last, and proposes them to the agent.
//!
//! Only the agent can ask conntrack for a connection's window scales. It never hears of short connections, which would
//! cost it more than the cache saves them.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use nodeweir_ebpf::Edit;
use nodeweir_ebpf::forwarding::{Frame, now};
use nodeweir_ebpf::offset::NETWORK_HEADER;
use nodeweir_ebpf_common::fast_path::Settings;
use nodeweir_ebpf_common::fast_path::connection::{Candidate, mix};

use crate::cache::PODS;
use crate::checksum::Sum;
use crate::ip::Ip;
use crate::packet::{Packet, reversed};
use crate::tcp::Tcp;

const TALLY_BITS: u32 = 14;
/// A flow is busy if it has this many packets within a second.
const BUSY: u32 = 8;
/// Those must span this part of a second.
const SHORTEST_LIFE: u32 = 50;
/// A flow that is used less often than once in this many seconds gains nothing from the cache.
const LONGEST_PAUSE: u32 = 25;

/// Flows share these by their hash.
#[map(name = "flow_tallies")]
static TALLIES: Array<Tally> = Array::with_max_entries(1 << TALLY_BITS, 0);
#[map(name = "flow_candidates")]
static CANDIDATES: RingBuf = RingBuf::with_byte_size(1 << 18, 0);

#[repr(C)]
struct Tally {
    burst: Burst,
    first_use: FirstUse,
}

/// A flow keeps it for a second, and so is proposed once in that time.
#[repr(C)]
struct Burst {
    hash: u32,
    /// In the kernel's ticks.
    since: u32,
    /// Zero once the flow has been proposed.
    packets: u32,
}

/// A flow keeps it until it sends data again or closes, so a stream of short connections leaves most of these free.
#[repr(C)]
struct FirstUse {
    /// Zero while it is free.
    hash: u32,
    since: u32,
}

/// `packet` is a TCP segment that is leaving, and its arrival was not noted.
#[inline(always)]
pub fn count<H: Ip>(frame: Frame, packet: &Packet, settings: &Settings) -> Option<()> {
    let addresses = Sum::ZERO.plus_address(packet.tuple.source).plus_address(packet.tuple.destination).word();
    let hash = mix(mix(addresses) ^ packet.tuple.ports) | 1;
    let Tally { burst, first_use } = TALLIES.value(&(hash >> (u32::BITS - TALLY_BITS)))?;
    if frame.header::<Tcp>(NETWORK_HEADER + size_of::<H>())?.closes() {
        first_use.release(hash);
        return None;
    }
    let now = now() as u32;
    let is_busy = burst.count(hash, now, settings.lifetime);
    if is_busy || packet.has_payload && first_use.is_repeated(hash, now, settings.lifetime) {
        first_use.release(hash);
        let candidate = Candidate { tuple: reversed(&packet.tuple), pod: pod_of(frame), is_busy: is_busy.into() };
        // If the ring is full, the flow's next tally tries again.
        let _ = CANDIDATES.output::<Candidate>(candidate, 0);
    }
    Some(())
}

impl Burst {
    /// Says whether this packet makes its flow busy.
    #[inline(always)]
    fn count(&mut self, hash: u32, now: u32, second: u32) -> bool {
        let age = now.wrapping_sub(self.since);
        // A flow of a few packets gives way sooner, or a stream of short connections would occupy all tallies.
        let is_abandoned = self.hash != hash && (1..BUSY).contains(&self.packets) && age > second / 4;
        if age > second || is_abandoned {
            *self = Self { hash, since: now, packets: 1 };
        } else if self.hash == hash && self.packets != 0 {
            self.packets += 1;
            if self.packets >= BUSY && age >= second / SHORTEST_LIFE {
                self.packets = 0;
                return true;
            }
        }
        false
    }
}

impl FirstUse {
    /// Says whether the flow has also sent data over a second ago.
    #[inline(always)]
    fn is_repeated(&mut self, hash: u32, now: u32, second: u32) -> bool {
        let age = now.wrapping_sub(self.since);
        if self.hash == 0 || age > LONGEST_PAUSE * second {
            *self = Self { hash, since: now };
            return false;
        }
        self.hash == hash && age > second
    }

    #[inline(always)]
    fn release(&mut self, hash: u32) {
        if self.hash == hash {
            self.hash = 0;
        }
    }
}

/// The connection counts against the pod that sends the packet, or else against the one that receives it.
#[inline(never)]
fn pod_of(frame: Frame) -> u32 {
    let is_pod = |link: u32| PODS.value(&link).is_some();
    match (frame.arrival_link(), frame.link()) {
        (link, _) if is_pod(link) => link,
        (_, link) if is_pod(link) => link,
        _ => 0,
    }
}
