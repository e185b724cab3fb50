//! What a node knows of another that is an address's gateway.
//!
//! It counts the questions and pings that have had no answer, and not the time. So its own pause accuses nobody.

use std::net::IpAddr;
use std::time::Duration;

use super::message::Claim;
use super::timing::{DEPUTY_PERIOD, GRACE, PERIOD, UNANSWERED_PINGS, UNANSWERED_QUESTIONS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    /// Its agent is silent. Its kernel goes on with the work.
    WithoutAgent,
    Dead,
}

pub(super) struct Witness {
    pub gateway: IpAddr,
    /// `None` while we have only heard of it from elsewhere.
    pub claim: Option<Claim>,
    heard: Duration,
    unanswered_questions: u32,
    unanswered_pings: u32,
}

impl Witness {
    pub fn new(now: Duration, gateway: IpAddr, claim: Option<Claim>) -> Self {
        Self { gateway, claim, heard: now, unanswered_questions: 0, unanswered_pings: 0 }
    }

    pub fn deputy(&self) -> Option<u32> {
        self.claim?.deputy
    }

    pub fn period(&self) -> Duration {
        if self.deputy().is_some() && self.unanswered_questions < 10 { DEPUTY_PERIOD } else { PERIOD }
    }

    pub fn note_question(&mut self) {
        self.unanswered_questions += 1;
    }

    pub fn note_ping(&mut self) {
        self.unanswered_pings += 1;
    }

    pub fn note_echo(&mut self) {
        self.unanswered_pings = 0;
    }

    pub fn is_silent(&self) -> bool {
        self.unanswered_questions >= UNANSWERED_QUESTIONS
    }

    /// It has answered, and not long ago.
    pub fn is_confirmed(&self) -> bool {
        self.claim.is_some() && !self.is_silent()
    }

    pub fn liveness(&self) -> Liveness {
        match self.is_silent() {
            false => Liveness::Alive,
            true if self.unanswered_pings > UNANSWERED_PINGS => Liveness::Dead,
            true => Liveness::WithoutAgent,
        }
    }

    /// Whether a successor is needed: the gateway is dead, or its rules are stale.
    pub fn is_replaceable(&self, now: Duration) -> bool {
        self.liveness() == Liveness::Dead || self.is_silent() && now >= self.heard + GRACE
    }

    pub fn is_leaving(&self) -> bool {
        self.is_confirmed() && self.claim.is_some_and(|claim| claim.is_leaving)
    }
}
