//! Announces the flows whose entries were deleted.

use nodeweir_link::netlink::Attributes;
use nodeweir_model::{Concern, Protocol, Reach};

use super::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PORTS, PROTOCOL, REPLY, SOURCE, SOURCE_PORT, TIME_WAIT, end, tcp_state,
};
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

/// One for each direction, or none if the fast path could not be carrying the connection.
pub fn flows_of(entry: Attributes) -> Vec<Concern> {
    let protocol = entry.get(ORIGINAL).and_then(|tuple| tuple.get(PORTS)?.array(PROTOCOL));
    let is_other = |[number]: [u8; 1]| !matches!(Protocol::from_number(number), Some(Protocol::Tcp | Protocol::Udp));
    if protocol.is_some_and(is_other) || tcp_state(entry) == Some(TIME_WAIT) {
        return Vec::new();
    }
    let flow = |direction| {
        let tuple = entry.get(direction)?;
        let source = end(tuple, SOURCE, SOURCE_PORT)?;
        let destination = end(tuple, DESTINATION, DESTINATION_PORT)?;
        Some(Concern::Flow { source, destination })
    };
    [ORIGINAL, REPLY].map(|direction| flow(direction).unwrap_or(Concern::Everything)).into()
}
