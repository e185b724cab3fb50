//! Gives new entries their terms, and checks those of old ones.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use nodeweir_ebpf::IPV4;
use nodeweir_ebpf::forwarding::now;
use nodeweir_ebpf_common::Words;
use nodeweir_ebpf_common::fast_path::Settings;
use nodeweir_ebpf_common::fast_path::term::Term;
use nodeweir_ebpf_common::fast_path::topic::Topic;

/// The generation in which each topic last changed.
#[map(name = "flow_changes")]
static CHANGES: Array<u32> = Array::with_max_entries(Topic::COUNT, 0);

/// A moment before the stack has judged a packet. A term that starts there cannot hold an outdated verdict.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Start {
    expires: u64,
    generation: u32,
}

impl Start {
    #[inline(always)]
    pub fn now(settings: &Settings) -> Self {
        Self { expires: now() + u64::from(settings.lifetime), generation: settings.generation }
    }

    /// Call last, once the entry and its topics are written.
    #[inline(always)]
    pub fn begin(&self, term: &mut Term, extension: u32) {
        term.extension = extension;
        term.generation = self.generation;
        term.expires = self.expires;
    }
}

#[inline(always)]
pub fn holds(term: &mut Term, settings: &Settings) -> bool {
    term.has_time_left(now(), settings) && is_current(term, settings)
}

/// Whether no change has concerned the entry.
#[inline(always)]
pub fn is_current(term: &mut Term, settings: &Settings) -> bool {
    term.generation == settings.generation || review(term, settings.generation)
}

#[inline(never)]
fn review(term: &mut Term, generation: u32) -> bool {
    let is_untouched = term.is_untouched(|topic| CHANGES.get(topic.0.into()).copied().unwrap_or(generation));
    if is_untouched {
        term.generation = generation;
    }
    is_untouched
}

/// Writes the topics of an address and of its block.
#[inline(always)]
pub fn name_address(topics: &mut [Topic; 2], address: &Words, ether_type: u16) {
    topics[0] = Topic::address(*address);
    topics[1] = if ether_type == IPV4 { Topic::ipv4_block(*address) } else { Topic::ipv6_block(*address) };
}
