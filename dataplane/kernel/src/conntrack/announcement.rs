//! Announces the flows whose entries were deleted.

use nodeweir_link::netlink::Attributes;
use nodeweir_model::{Concern, Reach};

use super::attributes::{DESTINATION, DESTINATION_PORT, ORIGINAL, REPLY, SOURCE, SOURCE_PORT, end};
use crate::Announcer;

/// It is made when it is dropped, and so also after a walk that fails halfway.
pub struct Announcement<'a> {
    announcer: &'a Announcer,
    reach: Reach,
}

impl<'a> Announcement<'a> {
    pub fn new(announcer: &'a Announcer) -> Self {
        Self { announcer, reach: Reach::default() }
    }

    pub fn note(&mut self, concerns: impl IntoIterator<Item = Concern>) {
        self.reach.extend(concerns);
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        self.announcer.announce(&self.reach.concerns());
    }
}

/// One for each direction.
pub fn flows_of(entry: Attributes) -> [Concern; 2] {
    let flow = |direction| {
        let tuple = entry.get(direction)?;
        let source = end(tuple, SOURCE, SOURCE_PORT)?;
        let destination = end(tuple, DESTINATION, DESTINATION_PORT)?;
        Some(Concern::Flow { source, destination })
    };
    [ORIGINAL, REPLY].map(|direction| flow(direction).unwrap_or(Concern::Everything))
}
