//! What all addresses share during one tick.

use std::net::IpAddr;
use std::time::Duration;

use super::contact::Contact;
use super::message::Action;
use super::peers::Peers;
use super::timing::PATIENCE;
use crate::Mac;

pub(super) struct Turn<'a> {
    pub now: Duration,
    pub own: Mac,
    pub peers: &'a Peers,
    /// The node has listened for long enough to know the holders.
    pub may_bid: bool,
    pub contact: &'a Contact,
    /// An address may be taken soon, so the router should be asked.
    pub needs_contact: bool,
    pub probes_left: usize,
    pub actions: Vec<Action>,
}

impl Turn<'_> {
    /// Whether the link has been heard since that probe. If the router and only one node have fallen silent, they may
    /// both have died, so the wait has an end.
    pub fn may_probe_after(&self, last_probe: Duration) -> bool {
        let has_waited = self.peers.count() <= 1 && self.contact.is_cut_off_since(self.now.saturating_sub(PATIENCE));
        has_waited || !self.contact.is_cut_off_since(last_probe)
    }

    /// Returns false if this tick has had its share of probes.
    pub fn try_probe(&mut self, address: IpAddr) -> bool {
        let Some(left) = self.probes_left.checked_sub(1) else { return false };
        self.probes_left = left;
        self.actions.push(Action::Probe(address));
        true
    }
}
