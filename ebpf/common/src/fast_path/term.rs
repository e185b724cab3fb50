//! For how long an entry of the cache holds.

use super::settings::Settings;
use super::topic::Topic;

/// What an entry depends on. A part that it does not need stays [`Topic::EVERYTHING`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Topics {
    /// Each address, and its block.
    pub addresses: [[Topic; 2]; 4],
    pub links: [Topic; 2],
    pub neighbour: Topic,
    /// For a flow, itself. For a tunnel's peer, its MAC.
    pub identity: Topic,
}

/// More changes than the agent can make in an entry's life. Generations wrap round.
const RECENT: u32 = 1 << 26;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Term {
    /// In the kernel's ticks. Zero ends the entry.
    pub expires: u64,
    /// How much longer it holds while the agent vouches for it.
    pub extension: u32,
    /// None of its topics has changed between the packet that it was learnt from and this generation.
    pub generation: u32,
    pub topics: Topics,
}

impl Term {
    #[inline(always)]
    pub fn has_time_left(&self, now: u64, settings: &Settings) -> bool {
        now < self.expires || settings.is_vouched(now) && now < self.expires + u64::from(self.extension)
    }

    /// `last_change` returns the generation in which a topic last changed.
    #[inline(always)]
    pub fn is_untouched(&self, last_change: impl Fn(Topic) -> u32) -> bool {
        let since = self.generation.wrapping_add(1);
        let has_changed = |topic: Topic| last_change(topic).wrapping_sub(since) < RECENT;
        let either_has_changed = |&[one, other]: &[Topic; 2]| has_changed(one) || has_changed(other);
        let Topics { addresses, links, neighbour, identity } = &self.topics;
        !(has_changed(Topic::EVERYTHING)
            || addresses.iter().any(either_has_changed)
            || either_has_changed(links)
            || either_has_changed(&[*neighbour, *identity]))
    }
}
