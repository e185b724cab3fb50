//! One node's part in the elections on one link, in one family. Events and the time go in, and actions come out.
//!
//! A time is the duration since the Unix epoch, by a clock that never goes back. The nodes' clocks need not agree.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::bulletin::Bulletin;
use super::candidacy::{Answerer, Candidacy, Role};
use super::claim::{Claim, Stage, Willingness};
use super::contact::Contact;
use super::hold::Hold;
use super::message::{Action, Heard};
use super::peers::Peers;
use super::standby::Lookouts;
use super::timing::{LIST_PERIOD, LISTENING, PROBES_PER_TICK, SETTLING};
use super::turn::Turn;
use crate::Mac;

/// The link's floating addresses. Of those without a willingness, the node only notes who answers.
pub type Wishes = BTreeMap<IpAddr, Option<Willingness>>;

pub struct Election {
    own: Mac,
    /// How long a node without an agent keeps its addresses.
    grace: Duration,
    started: Duration,
    contact: Contact,
    candidacies: BTreeMap<IpAddr, Candidacy>,
    peers: Peers,
    lookouts: Lookouts,
    bulletin: Bulletin,
    /// The actions that events have caused since the last tick.
    pending: Vec<Action>,
    /// A tick advances only these, so a failover costs no more beside thousands of other addresses.
    unsettled: BTreeSet<IpAddr>,
    has_new_answerers: bool,
    lists: usize,
    next_list: Duration,
    next_search: Duration,
}

impl Election {
    /// `answered` are the addresses that the kernel answers for already. The node keeps those that it may have.
    pub fn new(now: Duration, own: Mac, grace: Duration, answered: impl IntoIterator<Item = IpAddr>) -> Self {
        let answered = BTreeSet::from_iter(answered);
        let adopt = |&address| {
            let mut candidacy = Candidacy::new(address);
            candidacy.role = Role::Holding(Hold::default());
            (address, candidacy)
        };
        Self {
            own,
            grace,
            started: now,
            contact: Contact::new(now),
            candidacies: answered.iter().map(adopt).collect(),
            peers: Peers::default(),
            lookouts: Lookouts::default(),
            bulletin: Bulletin::default(),
            pending: Vec::new(),
            unsettled: answered,
            has_new_answerers: false,
            lists: 0,
            next_list: now,
            next_search: now,
        }
    }

    /// Call it before the first tick.
    pub fn set_wishes(&mut self, wishes: &Wishes, router: Option<IpAddr>) {
        self.contact.set_router(router);
        self.has_new_answerers = true;
        for (address, gone) in self.candidacies.extract_if(.., |address, _| !wishes.contains_key(address)) {
            self.bulletin.set(address, None);
            if matches!(gone.role, Role::Holding(_)) {
                self.pending.push(Action::StopAnswering(address));
            }
        }
        for (&address, &willingness) in wishes {
            let candidacy = self.candidacies.entry(address).or_insert_with(|| Candidacy::new(address));
            if std::mem::replace(&mut candidacy.willingness, willingness) != willingness {
                self.unsettled.insert(address);
            }
        }
    }

    pub fn hear(&mut self, now: Duration, heard: Heard) {
        if self.contact.hear(now, &heard) {
            // By then, a successor that still lives has made us give up.
            self.change_holds(|hold| hold.announce(now + SETTLING));
        }
        match heard {
            Heard::Advertisement { from, node, claims } if from != self.own => self.hear_peer(now, from, node, claims),
            Heard::Answer { from, address } if from != self.own => self.hear_answer(now, from, address),
            // The sender has taken us for a node without an agent. Our claims will settle the matter.
            Heard::Eviction(address) if self.holds(address) => self.pending.push(Action::StartAnswering(address)),
            _ => {}
        }
    }

    fn hear_peer(&mut self, now: Duration, from: Mac, node: Arc<str>, claims: Vec<Claim>) {
        self.peers.note(now, from, node);
        for claim in claims {
            if self.candidacies.get_mut(&claim.address).is_some_and(|it| it.hear_claim(now, from, claim)) {
                self.unsettled.insert(claim.address);
            }
        }
    }

    fn hear_answer(&mut self, now: Duration, from: Mac, address: IpAddr) {
        let Some(candidacy) = self.candidacies.get_mut(&address) else { return };
        if let Some(answerer) = candidacy.hear_answer(now, from) {
            self.lookouts.note_answer(answerer);
        }
        let Role::Holding(hold) = &mut candidacy.role else { return };
        if self.peers.is_alive(from) {
            return;
        }
        self.unsettled.insert(address);
        // A node that is back without its agent may answer for more of our addresses.
        if hold.note_rival(now, from) && now >= self.next_search {
            self.next_search = now + 2 * SETTLING;
            self.change_holds(|hold| hold.needs_probe = true);
        }
    }

    fn change_holds(&mut self, change: impl Fn(&mut Hold)) {
        for candidacy in self.candidacies.values_mut() {
            if let Role::Holding(hold) = &mut candidacy.role {
                change(hold);
                self.unsettled.insert(candidacy.address);
            }
        }
    }

    fn unsettle(&mut self, is_affected: impl Fn(&Candidacy) -> bool) {
        self.unsettled.extend(self.candidacies.values().filter(|it| is_affected(it)).map(|it| it.address));
    }

    /// Call it once a [`TICK`](super::timing::TICK), after [`hear`](Self::hear) has had all that has arrived.
    pub fn tick(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = std::mem::take(&mut self.pending);
        let is_list_due = now >= self.next_list;
        for lost in self.peers.expire(now) {
            self.unsettle(|candidacy| candidacy.has_claim_of(lost));
        }
        if is_list_due {
            self.unsettle(|candidacy| candidacy.has_timer(now));
        }
        if !self.unsettled.is_empty() {
            actions.extend(self.advance(now));
            self.publish(now);
        }
        let is_in_doubt = self.contact.is_in_doubt(now) && self.held().next().is_some();
        if is_in_doubt || self.contact.is_untried(now) || is_list_due && self.held().any(|claim| claim.term == 0) {
            actions.extend(self.contact.probe(now));
        }
        if is_list_due {
            self.next_list = now + LIST_PERIOD;
            self.bulletin.tell_all();
            actions.extend(self.look_for_rivals().into_iter().map(Action::Probe));
            self.peers.retain(|mac| self.candidacies.values().any(|it| it.last_holder == Some(mac)));
        }
        if let Some(claims) = self.bulletin.advertisement(now) {
            // First, since a burst of announcements may fill a queue.
            actions.insert(0, Action::Advertise(claims));
        }
        actions
    }

    fn held(&self) -> impl Iterator<Item = &Claim> {
        self.bulletin.claims().filter(|claim| claim.stage == Stage::Holding)
    }

    fn advance(&mut self, now: Duration) -> Vec<Action> {
        let mut turn = Turn {
            now,
            own: self.own,
            peers: &self.peers,
            may_bid: now >= self.started + LISTENING,
            contact: &self.contact,
            needs_contact: false,
            probes_left: PROBES_PER_TICK,
            actions: Vec::new(),
        };
        for address in &self.unsettled {
            if let Some(candidacy) = self.candidacies.get_mut(address) {
                candidacy.advance(&mut turn);
            }
        }
        self.lookouts.advance(self.candidacies.values_mut(), self.grace, &mut turn);
        let Turn { mut actions, needs_contact, .. } = turn;
        if needs_contact {
            actions.extend(self.contact.probe(now));
        }
        actions
    }

    /// Passes on what has become of the unsettled addresses, and drops those that need no further look.
    fn publish(&mut self, now: Duration) {
        self.unsettled.retain(|&address| {
            let Some(candidacy) = self.candidacies.get_mut(&address) else { return false };
            self.bulletin.set(address, candidacy.claim());
            if let (true, Some(claim)) = (std::mem::take(&mut candidacy.is_challenged), candidacy.claim()) {
                self.bulletin.tell_at_once(claim);
            }
            let answerer = candidacy.find_answerer(now, &self.peers);
            self.has_new_answerers |= answerer != candidacy.answerer;
            candidacy.answerer = answerer;
            !candidacy.is_settled(self.own)
        });
    }

    /// One of our addresses in turn, and one of each node from which we have taken some and that is still silent.
    fn look_for_rivals(&mut self) -> BTreeSet<IpAddr> {
        let held = Vec::from_iter(self.candidacies.values().filter(|it| matches!(it.role, Role::Holding(_))));
        let from_silent =
            |it: &&Candidacy| Some((it.last_holder.filter(|&mac| !self.peers.is_alive(mac))?, it.address));
        let taken: BTreeMap<Mac, IpAddr> = held.iter().filter_map(from_silent).collect();
        self.lists += 1;
        let in_turn = self.lists.checked_rem(held.len()).map(|place| held[place].address);
        taken.into_values().chain(in_turn).collect()
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.candidacies.get(&address).is_some_and(|it| matches!(it.role, Role::Holding(_)))
    }

    /// Says whether [`answerers`](Self::answerers) may have changed since the last call.
    pub fn take_has_new_answerers(&mut self) -> bool {
        std::mem::take(&mut self.has_new_answerers)
    }

    /// As of the last tick.
    pub fn answerers(&self) -> impl Iterator<Item = (IpAddr, Answerer)> {
        self.candidacies.iter().map(|(&address, candidacy)| (address, candidacy.answerer.clone()))
    }
}
