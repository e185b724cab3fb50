//! One node's part in the election for one address.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::claim::{Claim, Stage, Strength, Willingness};
use super::hold::Hold;
use super::message::Action;
use super::peers::Peers;
use super::timing::{BIDDING, CLAIM_LIFETIME, DEFERENCE, PROBE_TIMEOUT, PROBES, SETTLING};
use super::turn::Turn;
use crate::Mac;

/// Who answers for an address, as far as this node knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answerer {
    ThisNode,
    Node(Arc<str>),
    /// Its kernel answers, and its agent is silent.
    NodeWithoutAgent(Arc<str>),
    /// Of all nodes, only the standby has found this out itself.
    OtherMachine {
        mac: Mac,
        is_first_hand: bool,
    },
    Nobody,
}

pub(super) enum Role {
    Following,
    Bidding {
        until: Duration,
    },
    /// Probes an address whose last holder is unknown.
    Checking {
        probes: u8,
        last_probe: Duration,
    },
    Standby(Standby),
    Holding(Hold),
}

pub(super) struct Standby {
    pub answerer: Mac,
    pub since: Duration,
    /// The last probe for this address has had no answer yet.
    pub is_unanswered: bool,
}

impl Role {
    pub const UNCHECKED: Self = Self::Checking { probes: 0, last_probe: Duration::ZERO };

    pub fn standby(answerer: Mac, since: Duration) -> Self {
        Self::Standby(Standby { answerer, since, is_unanswered: false })
    }
}

#[derive(Clone, Copy)]
struct PeerClaim {
    from: Mac,
    claim: Claim,
    heard: Duration,
}

impl PeerClaim {
    fn strength(&self) -> Strength {
        self.claim.strength(self.from)
    }

    fn is_stale(&self, now: Duration) -> bool {
        now >= self.heard + CLAIM_LIFETIME
    }
}

pub(super) struct Candidacy {
    pub address: IpAddr,
    /// `None` if this node must not answer.
    pub willingness: Option<Willingness>,
    pub role: Role,
    /// The strongest of the other nodes that answer.
    holder: Option<PeerClaim>,
    /// The strongest of the other nodes that bid or stand by.
    contender: Option<PeerClaim>,
    /// The other node whose kernel may still answer.
    pub last_holder: Option<Mac>,
    newest_term: u64,
    /// Another node's claim shows that it does not know ours.
    pub is_challenged: bool,
    pub answerer: Answerer,
}

impl Candidacy {
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            willingness: None,
            role: Role::Following,
            holder: None,
            contender: None,
            last_holder: None,
            newest_term: 0,
            is_challenged: false,
            answerer: Answerer::Nobody,
        }
    }

    pub fn claim(&self) -> Option<Claim> {
        let (stage, term) = match &self.role {
            Role::Following => return None,
            Role::Bidding { .. } | Role::Checking { .. } => (Stage::Bidding, 0),
            &Role::Standby(Standby { answerer, .. }) => {
                (Stage::Standby { answerer, is_node: self.last_holder == Some(answerer) }, 0)
            }
            Role::Holding(hold) => (Stage::Holding, hold.term),
        };
        Some(Claim { address: self.address, stage, willingness: self.willingness?, term })
    }

    /// Says whether the claim is news.
    pub fn hear_claim(&mut self, now: Duration, from: Mac, claim: Claim) -> bool {
        let from_sender = |known: &mut PeerClaim| known.from == from;
        let earlier = self.holder.take_if(from_sender).or(self.contender.take_if(from_sender));
        let heard = PeerClaim { from, claim, heard: now };
        self.newest_term = self.newest_term.max(claim.term);
        match claim.stage {
            Stage::Holding => keep_stronger(&mut self.holder, heard),
            Stage::Bidding | Stage::Standby { .. } => keep_stronger(&mut self.contender, heard),
            Stage::Released => _ = self.last_holder.take_if(|holder| *holder == from),
            Stage::Withdrawn => {}
        }
        match (self.holder, claim.stage, &self.role) {
            (Some(holder), ..) => self.last_holder = Some(holder.from),
            (None, Stage::Standby { answerer, is_node }, Role::Following) => {
                self.last_holder = is_node.then_some(answerer);
            }
            _ => {}
        }
        let is_news = earlier.is_none_or(|earlier| earlier.claim != claim);
        // The other node may have drawn some machines to itself.
        if let (Role::Holding(hold), Stage::Holding | Stage::Released, true) = (&mut self.role, claim.stage, is_news) {
            hold.announce(now);
        }
        self.is_challenged |= is_news && !matches!(claim.stage, Stage::Withdrawn | Stage::Released);
        is_news
    }

    /// Returns the machine for which this node stands by, since a bond may answer for it from another MAC.
    pub fn hear_answer(&mut self, now: Duration, from: Mac) -> Option<Mac> {
        if let Role::Checking { .. } = self.role {
            self.role = Role::standby(from, now);
        }
        let Role::Standby(standby) = &mut self.role else { return None };
        standby.is_unanswered = false;
        Some(standby.answerer)
    }

    /// Nothing is due until another event.
    pub fn is_settled(&self, own: Mac) -> bool {
        match &self.role {
            Role::Following => !self.is_winning(own),
            Role::Holding(hold) => hold.is_settled(),
            Role::Bidding { .. } | Role::Checking { .. } | Role::Standby(_) => false,
        }
    }

    pub fn has_claim_of(&self, peer: Mac) -> bool {
        self.holder.iter().chain(&self.contender).any(|known| known.from == peer)
    }

    /// Whether the mere passing of time may have changed something, although it is settled.
    pub fn has_timer(&self, now: Duration) -> bool {
        matches!(self.role, Role::Holding(_)) || self.holder.iter().chain(&self.contender).any(|it| it.is_stale(now))
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        let has_ended = |known: &mut PeerClaim| !turn.peers.is_alive(known.from) || known.is_stale(turn.now);
        self.holder.take_if(has_ended);
        self.contender.take_if(has_ended);
        if !self.is_winning(turn.own) {
            return self.give_up(Role::Following, &mut turn.actions);
        }
        match &mut self.role {
            Role::Following if turn.may_bid => self.role = Role::Bidding { until: turn.now + self.bidding_time() },
            Role::Following => {}
            Role::Bidding { until } if turn.now < *until => {}
            Role::Holding(hold) => {
                if let Some(rival) = hold.advance(self.address, self.newest_term, turn) {
                    self.give_up(Role::standby(rival, turn.now), &mut turn.actions);
                }
            }
            // It is leaving, and stops answering when it hears that we do.
            _ if self.holder.is_some() => self.take(turn),
            Role::Bidding { .. } => {
                self.role = self.last_holder.map_or(Role::UNCHECKED, |holder| Role::standby(holder, turn.now));
            }
            Role::Checking { last_probe, .. } if turn.now < *last_probe + PROBE_TIMEOUT => {}
            Role::Checking { probes: PROBES, .. } => self.take(turn),
            Role::Checking { probes, last_probe } => {
                turn.needs_contact = true;
                if turn.may_probe_after(*last_probe) && turn.try_probe(self.address) {
                    *probes += 1;
                    *last_probe = turn.now;
                }
            }
            Role::Standby(_) => {}
        }
    }

    /// Whether no other node's claim beats the one that this node has, or would make.
    fn is_winning(&self, own: Mac) -> bool {
        let Some(willingness) = self.willingness else { return false };
        let bid = Claim { address: self.address, stage: Stage::Bidding, willingness, term: 0 };
        let claim = self.claim().unwrap_or(bid);
        let is_weaker = |other: PeerClaim| other.strength() < claim.strength(own);
        if claim.stage == Stage::Holding {
            return self.holder.is_none_or(is_weaker);
        }
        let is_replaceable =
            |holder: PeerClaim| holder.claim.willingness == Willingness::Leaving && willingness != Willingness::Leaving;
        self.holder.is_none_or(is_replaceable) && self.contender.is_none_or(is_weaker)
    }

    fn bidding_time(&self) -> Duration {
        let is_new = self.newest_term == 0 && self.last_holder.is_none();
        if is_new && self.willingness != Some(Willingness::Preferred) { DEFERENCE } else { BIDDING }
    }

    pub fn take(&mut self, turn: &mut Turn) {
        let mut hold = Hold::default();
        if turn.contact.is_fresh(turn.now) {
            hold.term = turn.contact.next_term(turn.now, self.newest_term);
        }
        hold.announce(turn.now);
        hold.advance(self.address, self.newest_term, turn);
        turn.actions.push(Action::StartAnswering(self.address));
        self.role = Role::Holding(hold);
    }

    fn give_up(&mut self, next: Role, actions: &mut Vec<Action>) {
        if let Role::Holding(hold) = std::mem::replace(&mut self.role, next) {
            self.newest_term = self.newest_term.max(hold.term);
            actions.push(Action::StopAnswering(self.address));
        }
    }

    pub fn find_answerer(&self, now: Duration, peers: &Peers) -> Answerer {
        let contender = self.contender.map(|contender| contender.claim);
        match (&self.role, self.holder, self.claim().or(contender).map(|claim| claim.stage)) {
            (Role::Holding(_), ..) => Answerer::ThisNode,
            (_, Some(holder), _) => Answerer::Node(peers.name(holder.from)),
            (_, None, Some(Stage::Standby { answerer, is_node: true })) => {
                Answerer::NodeWithoutAgent(peers.name(answerer))
            }
            // It may be a node whose claim is on its way.
            (Role::Standby(standby), ..) if now < standby.since + SETTLING => Answerer::Nobody,
            (role, None, Some(Stage::Standby { answerer, .. })) => {
                Answerer::OtherMachine { mac: answerer, is_first_hand: matches!(role, Role::Standby(_)) }
            }
            _ => Answerer::Nobody,
        }
    }
}

fn keep_stronger(known: &mut Option<PeerClaim>, heard: PeerClaim) {
    if known.is_none_or(|known| known.strength() < heard.strength()) {
        *known = Some(heard);
    }
}
