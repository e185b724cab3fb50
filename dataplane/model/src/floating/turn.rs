//! What all addresses share during one tick.

use std::net::IpAddr;
use std::time::Duration;

use super::contact::Contact;
use super::message::Action;
use super::peers::Peers;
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
    /// Returns false if this tick has had its share of probes.
    pub fn try_probe(&mut self, address: IpAddr) -> bool {
        let Some(left) = self.probes_left.checked_sub(1) else { return false };
        self.probes_left = left;
        self.actions.push(Action::Probe(address));
        true
    }
}
