//! The work of a node that answers for an address: to announce it, and to see whether another machine answers too.

use std::net::IpAddr;
use std::time::Duration;

use super::message::Action;
use super::timing::{ANNOUNCEMENT_PAUSES, REFRESH, SETTLING};
use super::turn::Turn;
use crate::Mac;

/// What a holder does about a rival, and how long after its first answer. An agent would be heard before the first.
const RIVAL_STEPS: [(Duration, RivalStep); 6] = [
    (Duration::from_millis(300), RivalStep::Evict),
    (Duration::from_millis(400), RivalStep::Evict),
    (RIVAL_STAYS, RivalStep::Probe),
    (Duration::from_millis(700), RivalStep::Probe),
    (Duration::from_millis(800), RivalStep::Probe),
    (Duration::from_millis(900), RivalStep::Forget),
];
/// A rival that still answers after this long keeps the address.
const RIVAL_STAYS: Duration = Duration::from_millis(600);

#[derive(Clone, Copy)]
enum RivalStep {
    Evict,
    Probe,
    Forget,
}

/// A machine that answers for the same address, and has no agent.
struct Rival {
    mac: Mac,
    first_answer: Duration,
    last_answer: Duration,
    steps_taken: usize,
}

#[derive(Default)]
pub(super) struct Hold {
    /// Zero until the node knows that it is not cut off. So a node that comes back loses what it took meanwhile.
    pub term: u64,
    /// When the node gets a term.
    confirmation: Option<Duration>,
    next_announcement: Option<Duration>,
    announcements: usize,
    rival: Option<Rival>,
    pub needs_probe: bool,
}

impl Hold {
    /// Starts the announcements from the beginning.
    pub fn announce(&mut self, at: Duration) {
        self.announcements = 0;
        self.next_announcement = Some(at);
    }

    /// Says whether the rival is new.
    pub fn note_rival(&mut self, now: Duration, mac: Mac) -> bool {
        let is_new = self.rival.is_none();
        let rival = self.rival.get_or_insert(Rival { mac, first_answer: now, last_answer: now, steps_taken: 0 });
        if rival.mac == mac {
            rival.last_answer = now;
        }
        is_new
    }

    pub fn is_settled(&self) -> bool {
        let is_announced = self.announcements > ANNOUNCEMENT_PAUSES.len();
        self.term > 0 && is_announced && self.rival.is_none() && !self.needs_probe
    }

    /// Returns the machine to which the node must give way, if there is one.
    pub fn advance(&mut self, address: IpAddr, newest_term: u64, turn: &mut Turn) -> Option<Mac> {
        if let Some(winner) = self.deal_with_rival(address, turn) {
            return Some(winner);
        }
        self.needs_probe = self.needs_probe && !turn.try_probe(address);
        if self.rival.is_some() {
            return None;
        }
        if self.term == 0 && turn.contact.is_fresh(turn.now) {
            self.confirmation.get_or_insert(turn.now + SETTLING);
        }
        if self.confirmation.take_if(|time| turn.now >= *time).is_some() {
            self.term = turn.contact.next_term(turn.now, newest_term);
            self.announce(turn.now);
        }
        if self.next_announcement.is_some_and(|time| turn.now >= time) {
            turn.actions.push(Action::Announce(address));
            self.next_announcement = Some(turn.now + *ANNOUNCEMENT_PAUSES.get(self.announcements).unwrap_or(&REFRESH));
            self.announcements += 1;
        }
        None
    }

    fn deal_with_rival(&mut self, address: IpAddr, turn: &mut Turn) -> Option<Mac> {
        let rival = self.rival.as_mut()?;
        if turn.peers.is_alive(rival.mac) {
            self.rival = None;
            return None;
        }
        if rival.last_answer >= rival.first_answer + RIVAL_STAYS {
            return Some(rival.mac);
        }
        let (delay, step) = RIVAL_STEPS[rival.steps_taken];
        if turn.now < rival.first_answer + delay {
            return None;
        }
        match step {
            RivalStep::Evict if self.term > 0 => turn.actions.push(Action::Evict { address, node: rival.mac }),
            RivalStep::Evict => {}
            RivalStep::Probe => turn.actions.push(Action::ProbeMachine { address, machine: rival.mac }),
            RivalStep::Forget => {
                self.rival = None;
                self.announce(turn.now);
                return None;
            }
        }
        rival.steps_taken += 1;
        None
    }
}
