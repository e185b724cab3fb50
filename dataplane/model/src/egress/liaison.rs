//! One node's talk with the others about one address: who its gateway is, and where no link decides that, who becomes
//! it. Events and the time go in, and messages come out. A node goes by the address of its end of the tunnel.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::holder::{Holder, Title};
use super::message::{Claim, Conflict, Message, Question, Standing};
use super::timing::{DEPUTIES, MEMORY, PERIOD, SEARCH_WIDTH, TICK, TURN};
use super::witness::{Liveness, Witness};
use crate::Family;
use crate::floating::Willingness;
use crate::mix::mix_address;

/// What the rest of the agent knows about the address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wish {
    pub title: Title,
    /// Pods of this node use the address.
    pub is_client: bool,
    pub conflict: Option<Conflict>,
    /// The gateway that the object's status names.
    pub hint: Option<IpAddr>,
}

impl Wish {
    pub const NONE: Self = Self { title: Title::None, is_client: false, conflict: None, hint: None };

    pub fn is_idle(&self) -> bool {
        self.title == Title::None && !self.is_client && self.conflict.is_none()
    }
}

/// Send these only once the kernel is as the liaisons say.
#[derive(Debug, Default)]
pub struct Outbox {
    pub messages: Vec<(IpAddr, Message)>,
    pub pings: BTreeSet<IpAddr>,
}

pub struct Liaison {
    address: IpAddr,
    own: IpAddr,
    wish: Wish,
    holder: Option<Holder>,
    witness: Option<Witness>,
    /// The last other node that has been ready for our pods. It stays until it denies, or another is.
    gateway: Option<IpAddr>,
    /// It may still take itself for the gateway.
    predecessor: Option<IpAddr>,
    /// Our place in the last gateway's line of successors.
    deputy: Option<u32>,
    newest_term: u64,
    /// For how many ticks a successor has been needed.
    vacancy: u32,
    next_question: Duration,
    /// The search for a gateway goes on after this node.
    searched: IpAddr,
    answers: Vec<(IpAddr, Message)>,
}

impl Liaison {
    pub fn new(address: IpAddr, own: IpAddr) -> Self {
        Self {
            address,
            own,
            wish: Wish::NONE,
            holder: None,
            witness: None,
            gateway: None,
            predecessor: None,
            deputy: None,
            newest_term: 0,
            vacancy: 0,
            next_question: Duration::ZERO,
            searched: own,
            answers: Vec::new(),
        }
    }

    /// Goes on where an earlier agent has stopped, with this node or another as the gateway.
    pub fn resume(&mut self, now: Duration, gateway: IpAddr, term: u64) {
        self.newest_term = term;
        if gateway == self.own {
            self.holder = Some(Holder::resume(now, term));
        } else {
            self.gateway = Some(gateway);
            self.witness = Some(Witness::new(now, gateway, None));
        }
    }

    pub fn set_wish(&mut self, now: Duration, wish: Wish) {
        if wish == self.wish {
            return;
        }
        let new_hint = wish.hint.filter(|&hint| Some(hint) != self.wish.hint && hint != self.own);
        if let (Some(hint), None, None) = (new_hint, &self.witness, &self.holder) {
            self.witness = Some(Witness::new(now, hint, None));
        }
        self.wish = wish;
        self.next_question = now;
    }

    /// The node to send packets to, which may be this one.
    pub fn gateway(&self) -> Option<IpAddr> {
        let is_dead =
            |node| self.witness.as_ref().is_some_and(|it| it.gateway == node && it.liveness() == Liveness::Dead);
        if self.holder.is_some() { Some(self.own) } else { self.gateway.filter(|&node| !is_dead(node)) }
    }

    /// The node that is the gateway, whether or not we have pods for it.
    pub fn known_gateway(&self) -> Option<(IpAddr, Liveness)> {
        let other = self.witness.as_ref().filter(|it| it.claim.is_some() || it.is_silent() || self.gateway.is_some());
        if self.holder.is_some() {
            Some((self.own, Liveness::Alive))
        } else {
            other.map(|it| (it.gateway, it.liveness()))
        }
    }

    pub fn term(&self) -> u64 {
        self.newest_term
    }

    /// Those that any node has told this gateway of. `None` until all have had the time to.
    pub fn conflicts(&self, now: Duration) -> Option<BTreeSet<Conflict>> {
        let holder = self.holder.as_ref()?;
        let all = BTreeSet::from_iter(holder.conflicts().into_iter().chain(self.wish.conflict.clone()));
        (!all.is_empty() || now >= holder.since + MEMORY).then_some(all)
    }

    /// Whether it needs a tick every [`TICK`](super::timing::TICK). Otherwise a few a second are enough.
    pub fn is_busy(&self) -> bool {
        match &self.holder {
            Some(holder) => holder.has_news(),
            None => matches!(self.wish.title, Title::Candidate(_)),
        }
    }

    pub fn hear(&mut self, now: Duration, from: IpAddr, message: Message) {
        match message {
            Message::Question(question) => self.hear_question(now, from, question),
            Message::Claim(claim) => self.hear_claim(now, from, claim),
            Message::Denial { .. } => self.lose(now, from),
            Message::Unknown => {}
        }
    }

    pub fn hear_echo(&mut self, from: IpAddr) {
        self.witness.iter_mut().for_each(|witness| witness.note_echo(from));
    }

    fn hear_question(&mut self, now: Duration, from: IpAddr, question: Question) {
        let answer = match &mut self.holder {
            Some(holder) => {
                let is_ready = question.is_client;
                holder.note(now, from, question);
                Message::Claim(Claim { is_ready, ..holder.claim(self.address, self.wish.title, from) })
            }
            None => Message::Denial { address: self.address },
        };
        self.answers.push((from, answer));
    }

    fn hear_claim(&mut self, now: Duration, from: IpAddr, claim: Claim) {
        self.newest_term = self.newest_term.max(claim.term);
        if let Some(holder) = &mut self.holder {
            let own = (self.wish.title.standing(), holder.term, self.own);
            if self.wish.title == Title::Given {
                // The link settles it. If the other node gives way, its clients look for the last gateway.
                return;
            } else if own > (claim.standing, claim.term, from) {
                return holder.repeat_news(now);
            }
            self.step_down();
        }
        let known = self.witness.as_ref().map(|witness| witness.gateway);
        if known != Some(from) {
            if self.witness.as_ref().is_some_and(|witness| !witness.is_outdone_by(claim)) {
                return;
            }
            self.predecessor = known.or(self.predecessor);
            self.next_question = now;
        }
        let witness = Witness::new(now, from, Some(claim));
        self.next_question = self.next_question.min(now + witness.period());
        self.witness = Some(witness);
        self.deputy = claim.deputy;
        if claim.is_ready {
            self.gateway = Some(from);
        } else if self.wish.is_client && self.gateway != Some(from) {
            self.next_question = self.next_question.min(now + TICK);
        }
    }

    fn lose(&mut self, now: Duration, node: IpAddr) {
        self.gateway.take_if(|gateway| *gateway == node);
        if self.witness.take_if(|witness| witness.gateway == node).is_some() {
            self.next_question = now;
        }
    }

    fn step_down(&mut self) {
        let Some(holder) = self.holder.take() else { return };
        self.answers.extend(holder.askers().map(|asker| (asker, Message::Denial { address: self.address })));
    }

    fn take_over(&mut self, now: Duration) {
        self.newest_term = self.newest_term.saturating_add(1);
        self.holder = Some(Holder::begin(now, self.newest_term));
        self.predecessor = self.witness.take().map(|witness| witness.gateway).or(self.predecessor);
        self.gateway = None;
        self.deputy = None;
        self.vacancy = 0;
    }

    /// Takes what events have decided, and sends the answers. `nodes` are all the others.
    pub fn flush(&mut self, now: Duration, nodes: &BTreeSet<IpAddr>, outbox: &mut Outbox) {
        for node in self.gateway.into_iter().chain(self.witness.as_ref().map(|it| it.gateway)) {
            if !nodes.contains(&node) {
                self.lose(now, node);
            }
        }
        match (self.wish.title, &self.holder) {
            (Title::Given, None) => self.take_over(now),
            (Title::None, Some(_)) => self.step_down(),
            _ => {}
        }
        outbox.messages.append(&mut self.answers);
        if let Some(holder) = &mut self.holder
            && holder.take_news(now)
        {
            let news = |to| Claim { is_news: true, ..holder.claim(self.address, self.wish.title, to) };
            outbox.messages.extend(nodes.iter().map(|&to| (to, Message::Claim(news(to)))));
        }
        if now >= self.next_question && !self.wish.is_idle() {
            self.ask(now, nodes, outbox);
        }
    }

    /// Call it no more often than every [`TICK`](super::timing::TICK), and [`flush`](Self::flush) after it.
    pub fn tick(&mut self, now: Duration, outbox: &mut Outbox) {
        if let Some(holder) = &mut self.holder {
            return holder.forget_silent_nodes(now);
        }
        if let Some(witness) = self.witness.as_mut().filter(|witness| witness.is_silent()) {
            outbox.pings.extend(witness.ping());
        }
        let Title::Candidate(willingness) = self.wish.title else { return self.vacancy = 0 };
        let is_wanted = |it: &Witness| it.is_replaceable(now) || it.gives_way_to(self.wish.title.standing());
        self.vacancy = if self.witness.as_ref().is_none_or(is_wanted) { self.vacancy + 1 } else { 0 };
        if self.vacancy > self.patience(willingness) {
            self.take_over(now);
        }
    }

    /// The ticks that this node leaves to better candidates.
    fn patience(&self, willingness: Willingness) -> u32 {
        let spread = (mix_address(Family::number_of(self.own) as u64, self.address) % u64::from(2 * TURN)) as u32;
        let class = match willingness {
            Willingness::Preferred => 0,
            Willingness::Fallback => 1,
            Willingness::Leaving => 2,
        };
        self.deputy.map_or((DEPUTIES as u32 + 4 * class) * TURN + spread, |place| place.saturating_mul(TURN))
    }

    fn ask(&mut self, now: Duration, nodes: &BTreeSet<IpAddr>, outbox: &mut Outbox) {
        let mut asked = BTreeSet::from_iter(self.witness.as_ref().map(|witness| witness.gateway));
        // An elected gateway looks for a rival, which a healed partition leaves behind.
        let is_searching = match &self.holder {
            Some(_) => self.wish.title != Title::Given,
            None => !self.witness.as_ref().is_some_and(Witness::is_confirmed),
        };
        if is_searching {
            let ring = nodes.range((Excluded(self.searched), Unbounded)).chain(nodes.range(..=self.searched));
            // A gateway whose kernel still answers has most likely no successor.
            let is_lost = self.witness.as_ref().is_none_or(|witness| witness.liveness() != Liveness::WithoutAgent);
            let next =
                Vec::from_iter(ring.take(if self.holder.is_none() && is_lost { SEARCH_WIDTH } else { 1 }).copied());
            self.searched = next.last().copied().unwrap_or(self.own);
            asked.extend(self.wish.hint.into_iter().chain(self.predecessor).filter(|it| nodes.contains(it)));
            asked.extend(next);
        }
        let question = Question {
            address: self.address,
            is_client: self.wish.is_client,
            is_volunteer: self.wish.title.standing() == Standing::Staying && self.holder.is_none(),
            conflict: self.wish.conflict.clone(),
        };
        outbox.messages.extend(asked.into_iter().map(|to| (to, Message::Question(question.clone()))));
        self.witness.iter_mut().for_each(Witness::note_question);
        self.next_question = now + self.witness.as_ref().map_or(PERIOD, Witness::period);
    }
}
