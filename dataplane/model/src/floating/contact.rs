//! Whether this node is still connected to its link. Where all else is quiet, the link's router is the witness.

use std::net::IpAddr;
use std::time::Duration;

use super::message::{Action, Heard};
use super::timing::{ABSENCE, CONTACT, LIST_PERIOD, LISTENING, PROBE_TIMEOUT};

pub(super) struct Contact {
    /// The gateway of the link's default route.
    router: Option<IpAddr>,
    /// An isolated network may name a gateway that does not exist.
    has_router_answered: bool,
    last_heard: Duration,
    last_contact: Option<Duration>,
    /// The link has been silent for so long that other nodes may have had our addresses meanwhile.
    was_absent: bool,
    /// After an absence, the node has heard every list by this time.
    informed_at: Duration,
    /// The first of the probes that the router has not answered.
    asking_since: Option<Duration>,
    next_probe: Duration,
}

impl Contact {
    pub fn new(now: Duration) -> Self {
        Self {
            router: None,
            has_router_answered: false,
            last_heard: now,
            last_contact: None,
            was_absent: false,
            informed_at: now,
            asking_since: None,
            next_probe: now,
        }
    }

    pub fn set_router(&mut self, router: Option<IpAddr>) {
        if router != self.router {
            *self = Self { router, ..Self::new(self.last_heard) };
        }
    }

    /// Says whether this ends an absence.
    pub fn hear(&mut self, now: Duration, heard: &Heard) -> bool {
        let is_from_router = matches!(*heard, Heard::Answer { address, .. } if Some(address) == self.router);
        if self.has_router_answered && now >= self.last_heard + ABSENCE {
            self.was_absent = true;
            self.informed_at = now + LISTENING;
        }
        self.last_heard = now;
        if is_from_router || !self.has_router_answered {
            self.last_contact = Some(now);
        }
        if is_from_router {
            self.has_router_answered = true;
            self.asking_since = None;
            self.next_probe = self.next_probe.min(now + PROBE_TIMEOUT);
        }
        is_from_router && std::mem::take(&mut self.was_absent)
    }

    /// The node has just heard from the router, or from anyone if there is none.
    pub fn is_fresh(&self, now: Duration) -> bool {
        now >= self.informed_at && self.last_contact.is_some_and(|time| now < time + CONTACT)
    }

    /// A term has the time in it, so that it outranks those that a restart has made the node forget. But a node whose
    /// router has never answered may have started among others that are cut off, and must not outrank their successors.
    pub fn next_term(&self, now: Duration, newest: u64) -> u64 {
        let time = if self.router.is_some() && !self.has_router_answered { 0 } else { now.as_secs() };
        time.max(newest.saturating_add(1))
    }

    /// Without a router, silence proves nothing.
    pub fn is_cut_off_since(&self, time: Duration) -> bool {
        self.has_router_answered && self.last_heard <= time
    }

    /// It is not yet known whether the router exists.
    pub fn is_untried(&self, now: Duration) -> bool {
        !self.has_router_answered && self.asking_since.is_none_or(|since| now < since + ABSENCE)
    }

    /// Only the router can tell a quiet link from an absence, or end one.
    pub fn is_in_doubt(&self, now: Duration) -> bool {
        self.was_absent || self.is_cut_off_since(now.saturating_sub(LIST_PERIOD))
    }

    /// Call it on each tick on which the router's answer is wanted. A router that stays silent is asked less often.
    pub fn probe(&mut self, now: Duration) -> Option<Action> {
        let router = self.router.filter(|_| now >= self.next_probe)?;
        let since = *self.asking_since.get_or_insert(now);
        self.next_probe = now + if now < since + ABSENCE { PROBE_TIMEOUT } else { LIST_PERIOD };
        Some(Action::Probe(router))
    }
}
