//! What all addresses share during one tick.

use std::net::IpAddr;
use std::time::Duration;

use super::message::Action;
use super::peers::Peers;
use crate::Mac;

pub(super) struct Turn<'a> {
    pub now: Duration,
    pub own: Mac,
    pub peers: &'a Peers,
    /// The node has listened for long enough to know the holders.
    pub may_bid: bool,
    /// The node has just heard from its router, and so is not the one that is cut off.
    pub has_contact: bool,
    /// The link has a router, and yet all is silent. To take addresses now would only cause conflicts later.
    pub is_cut_off: bool,
    /// For that reason, an address has not been taken.
    pub has_refrained: bool,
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
