//! What a node knows of another that is an address's gateway.
//!
//! It counts the questions and pings that have had no answer, and not the time. So its own pause accuses nobody.

use std::net::IpAddr;
use std::time::Duration;

use super::message::{Claim, Standing};
use super::timing::{
    BYSTANDER_ECHOES, DEPUTY_PERIOD, GRACE, PERIOD, SELF_DOUBT, UNANSWERED_PINGS, UNANSWERED_QUESTIONS,
};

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
    /// Since the gateway's last answer of any kind.
    bystander_echoes: u32,
}

impl Witness {
    pub fn new(now: Duration, gateway: IpAddr, claim: Option<Claim>) -> Self {
        Self { gateway, claim, heard: now, unanswered_questions: 0, unanswered_pings: 0, bystander_echoes: 0 }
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

    /// Returns the nodes to ping.
    pub fn ping(&mut self) -> impl Iterator<Item = IpAddr> {
        self.unanswered_pings += 1;
        [self.gateway].into_iter().chain(self.bystander().filter(|_| self.may_be_cut_off()))
    }

    fn bystander(&self) -> Option<IpAddr> {
        self.claim?.bystander
    }

    pub fn note_echo(&mut self, from: IpAddr) {
        if from == self.gateway {
            self.unanswered_pings = 0;
            self.bystander_echoes = 0;
        } else if Some(from) == self.bystander() {
            self.bystander_echoes += 1;
        }
    }

    fn may_be_cut_off(&self) -> bool {
        self.bystander().is_some() && self.bystander_echoes < BYSTANDER_ECHOES && self.unanswered_pings < SELF_DOUBT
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
        self.liveness() == Liveness::Dead && !self.may_be_cut_off() || self.is_silent() && now >= self.heard + GRACE
    }

    pub fn gives_way_to(&self, standing: Standing) -> bool {
        self.is_confirmed() && self.claim.is_some_and(|claim| claim.standing < standing)
    }

    /// Whether another node's claim is better founded than this gateway's.
    pub fn is_outdone_by(&self, other: Claim) -> bool {
        let is_newer = |own: Claim| other.standing == Standing::Given || other.term > own.term;
        !self.is_confirmed() || other.is_news && self.claim.is_none_or(is_newer)
    }
}
