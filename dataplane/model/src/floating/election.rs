//! One node's part in the elections on one link, in one family. Events and the time go in, and actions come out.
//!
//! A time is the duration since the Unix epoch, by a clock that never goes back. The nodes' clocks need not agree.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::candidacy::{Answerer, Candidacy, Role};
use super::claim::{Claim, Stage, Willingness};
use super::hold::Hold;
use super::message::{Action, Heard};
use super::peers::Peers;
use super::standby::Lookouts;
use super::timing::{CONTACT, HEARTBEAT, LIST_PERIOD, LISTENING, PROBE_TIMEOUT, PROBES_PER_TICK, SETTLING};
use super::turn::Turn;
use crate::Mac;

/// How many advertisements in a row carry a claim that has changed.
const REPEATS: u8 = 3;

/// The link's floating addresses. Of those without a willingness, the node only notes who answers.
pub type Wishes = BTreeMap<IpAddr, Option<Willingness>>;

pub struct Election {
    own: Mac,
    /// How long a node without an agent keeps its addresses.
    grace: Duration,
    started: Duration,
    /// The gateway of the link's default route. In a conflict, the side that has reached it wins.
    router: Option<IpAddr>,
    candidacies: BTreeMap<IpAddr, Candidacy>,
    peers: Peers,
    lookouts: Lookouts,
    /// What the others have last been told of each address that we claim.
    told: BTreeMap<IpAddr, Claim>,
    /// The claims that have changed, and how often each must still be sent.
    news: BTreeMap<IpAddr, (Claim, u8)>,
    /// The actions that events have caused since the last tick.
    pending: Vec<Action>,
    /// No address needs a look before the next list.
    is_settled: bool,
    last_contact: Option<Duration>,
    last_heard: Duration,
    was_cut_off: bool,
    lists: usize,
    next_list: Duration,
    next_heartbeat: Duration,
    next_router_probe: Duration,
    next_search: Duration,
}

impl Election {
    /// `answered` are the addresses that the kernel answers for already. The node keeps those that it may have.
    pub fn new(now: Duration, own: Mac, grace: Duration, answered: impl IntoIterator<Item = IpAddr>) -> Self {
        let adopt = |address| {
            let mut candidacy = Candidacy::new(address);
            candidacy.role = Role::Holding(Hold::default());
            (address, candidacy)
        };
        Self {
            own,
            grace,
            started: now,
            router: None,
            candidacies: answered.into_iter().map(adopt).collect(),
            peers: Peers::default(),
            lookouts: Lookouts::default(),
            told: BTreeMap::new(),
            news: BTreeMap::new(),
            pending: Vec::new(),
            is_settled: false,
            last_contact: None,
            last_heard: now,
            was_cut_off: false,
            lists: 0,
            next_list: now,
            next_heartbeat: now,
            next_router_probe: now,
            next_search: now,
        }
    }

    /// Call it before the first tick.
    pub fn set_wishes(&mut self, wishes: &Wishes, router: Option<IpAddr>) {
        self.router = router;
        self.is_settled = false;
        for (address, gone) in self.candidacies.extract_if(.., |address, _| !wishes.contains_key(address)) {
            if matches!(gone.role, Role::Holding(_)) {
                self.pending.push(Action::StopAnswering(address));
            }
        }
        for (&address, &willingness) in wishes {
            self.candidacies.entry(address).or_insert_with(|| Candidacy::new(address)).willingness = willingness;
        }
    }

    pub fn hear(&mut self, now: Duration, heard: Heard) {
        self.last_heard = now;
        if std::mem::take(&mut self.was_cut_off) {
            self.forget_probes();
        }
        let is_from_router = matches!(heard, Heard::Answer { address, .. } if Some(address) == self.router);
        if is_from_router || self.router.is_none() {
            self.last_contact = Some(now);
        }
        match heard {
            Heard::Advertisement { from, node, claims } if from != self.own => self.hear_peer(now, from, node, claims),
            Heard::Answer { from, address } if from != self.own => self.hear_answer(now, from, address),
            // The sender has taken us for a node without an agent. Our claims will settle the matter.
            Heard::Eviction(address) if self.holds(address) => self.pending.push(Action::StartAnswering(address)),
            _ => {}
        }
    }

    /// Those that were sent while the node was cut off prove nothing.
    fn forget_probes(&mut self) {
        self.lookouts = Lookouts::default();
        for candidacy in self.candidacies.values_mut() {
            match &mut candidacy.role {
                Role::Checking { probes, .. } => *probes = 0,
                Role::Standby(standby) => standby.is_unanswered = false,
                _ => {}
            }
        }
    }

    fn hear_peer(&mut self, now: Duration, from: Mac, node: Arc<str>, claims: Vec<Claim>) {
        self.peers.note(now, from, node);
        for claim in claims {
            if let Some(candidacy) = self.candidacies.get_mut(&claim.address) {
                self.is_settled &= !candidacy.hear_claim(now, from, claim);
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
        self.is_settled = false;
        // A node that is back without its agent may answer for more of our addresses.
        if hold.note_rival(now, from) && now >= self.next_search {
            self.next_search = now + 2 * SETTLING;
            for candidacy in self.candidacies.values_mut() {
                if let Role::Holding(hold) = &mut candidacy.role {
                    hold.needs_probe = true;
                }
            }
        }
    }

    /// Call it once a [`TICK`](super::timing::TICK), after [`hear`](Self::hear) has had all that has arrived.
    pub fn tick(&mut self, now: Duration) -> Vec<Action> {
        let mut actions = std::mem::take(&mut self.pending);
        let is_list_due = now >= self.next_list;
        let mut has_news = false;
        if self.peers.expire(now) || !self.is_settled || is_list_due {
            actions.extend(self.advance(now));
            has_news = self.collect_news();
        }
        if is_list_due {
            self.next_list = now + LIST_PERIOD;
            actions.extend(self.look_for_rivals().into_iter().map(Action::Probe));
            if self.told.values().any(|claim| claim.stage == Stage::Holding && claim.term == 0) {
                actions.extend(self.router.map(Action::Probe));
            }
            let needed = BTreeSet::from_iter(self.candidacies.values().filter_map(|it| it.last_holder));
            self.peers.retain(|mac| needed.contains(&mac));
        }
        let has_claims = !self.told.is_empty() || !self.news.is_empty();
        if has_claims && (has_news || is_list_due || now >= self.next_heartbeat) {
            self.next_heartbeat = now + HEARTBEAT;
            let mut claims = if is_list_due { self.told.clone() } else { BTreeMap::new() };
            self.news.retain(|&address, (claim, repeats)| {
                claims.insert(address, *claim);
                *repeats -= 1;
                *repeats > 0
            });
            // First, since a burst of announcements may fill a queue.
            actions.insert(0, Action::Advertise(claims.into_values().collect()));
        }
        actions
    }

    fn advance(&mut self, now: Duration) -> Vec<Action> {
        let mut turn = Turn {
            now,
            own: self.own,
            peers: &self.peers,
            may_bid: now >= self.started + LISTENING,
            has_contact: self.last_contact.is_some_and(|time| now < time + CONTACT),
            is_cut_off: self.router.is_some() && now >= self.last_heard + CONTACT,
            has_refrained: false,
            needs_contact: false,
            probes_left: PROBES_PER_TICK,
            actions: Vec::new(),
        };
        for candidacy in self.candidacies.values_mut() {
            candidacy.advance(&mut turn);
        }
        self.lookouts.advance(self.candidacies.values_mut(), self.grace, &mut turn);
        if turn.needs_contact && now >= self.next_router_probe {
            self.next_router_probe = now + PROBE_TIMEOUT;
            turn.actions.extend(self.router.map(Action::Probe));
        }
        self.was_cut_off |= turn.has_refrained;
        self.is_settled = self.candidacies.values().all(Candidacy::is_settled);
        turn.actions
    }

    /// Says whether any claim has changed, or must be repeated at once.
    fn collect_news(&mut self) -> bool {
        let mut changed = Vec::new();
        let mut told = BTreeMap::new();
        for (&address, candidacy) in &mut self.candidacies {
            let is_challenged = std::mem::take(&mut candidacy.is_challenged);
            let Some(claim) = candidacy.claim() else { continue };
            if self.told.remove(&address) != Some(claim) || is_challenged {
                changed.push(claim);
            }
            told.insert(address, claim);
        }
        for ended in std::mem::replace(&mut self.told, told).into_values() {
            let stage = if ended.stage == Stage::Holding { Stage::Released } else { Stage::Withdrawn };
            changed.push(Claim { stage, term: 0, ..ended });
        }
        self.news.extend(changed.iter().map(|&claim| (claim.address, (claim, REPEATS))));
        !changed.is_empty()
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

    pub fn answerers(&self, now: Duration) -> impl Iterator<Item = (IpAddr, Answerer)> {
        self.candidacies.iter().map(move |(&address, candidacy)| (address, candidacy.answerer(now, &self.peers)))
    }
}
