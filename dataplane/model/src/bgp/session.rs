//! One TCP connection's session, from its OPEN to its end. Its owner brings the bytes and the time.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::framing::{self, Kind, Message, UNICAST, family_of};
use super::next_hops::NextHops;
use super::notification::Notification;
use super::open::{Open, Restart};
use super::outbox::{Carriage, Offer, Outbox};
use super::peer::Peer;
use super::routes::Routes;
use super::update::Origin;
use crate::PerFamily;

/// How long the router may take over its OPEN and its first KEEPALIVE.
const GREETING_TIME: Duration = Duration::from_secs(30);
/// A router that reads nothing for this long goes on using routes that we have withdrawn (RFC 9687).
const LONGEST_STALL: Duration = Duration::from_mins(2);

/// What a node says of itself to every router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    pub identifier: Ipv4Addr,
    /// How long a router should keep the routes of a connection that closes without a NOTIFICATION.
    pub restart_seconds: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    ByRouter(Notification),
    ByUs(Notification),
    /// The router has this AS number, and we expected another.
    OtherAsn(u32),
    RouterStalls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Greeting,
    Established {
        carriage: PerFamily<Carriage>,
        /// Those of a family that is not carried count for nothing.
        announced: Arc<Routes>,
        /// The router keeps our routes through a restart.
        is_graceful: bool,
    },
    /// Send what is unsent, and close the connection.
    Ended(Ending),
}

enum State {
    OpenSent,
    OpenConfirm(Open),
    Established(Open, Outbox),
    Ended(Ending),
}

pub struct Session {
    state: State,
    peer: Peer,
    identifier: Ipv4Addr,
    next_hops: NextHops,
    /// The start of a message.
    unread: Vec<u8>,
    unsent: Vec<u8>,
    last_heard: Instant,
    /// When the router last took bytes, or when `unsent` was last found empty.
    last_progress: Instant,
    last_sent: Instant,
}

impl Session {
    /// Call once the connection is open. An `offer` that is not complete yet tells the router that we have restarted.
    pub fn new(peer: Peer, introduction: Introduction, next_hops: NextHops, offer: &Offer, now: Instant) -> Self {
        let open = Open {
            asn: peer.own_asn,
            hold_seconds: peer.hold_seconds,
            identifier: introduction.identifier,
            families: PerFamily::from_fn(|_| true),
            has_four_byte_asns: true,
            has_extended_next_hops: next_hops.can_extend,
            restart: Some(Restart { seconds: introduction.restart_seconds, has_restarted: !offer.is_complete }),
        };
        let mut unsent = Vec::new();
        framing::write(Kind::Open, &open.body(), &mut unsent);
        Self {
            state: State::OpenSent,
            peer,
            identifier: introduction.identifier,
            next_hops,
            unread: Vec::new(),
            unsent,
            last_heard: now,
            last_progress: now,
            last_sent: now,
        }
    }

    pub fn phase(&self) -> Phase {
        match &self.state {
            State::OpenSent | State::OpenConfirm(_) => Phase::Greeting,
            State::Established(router, outbox) => Phase::Established {
                carriage: outbox.carriage,
                announced: outbox.announced.clone(),
                is_graceful: router.restart.is_some(),
            },
            State::Ended(ending) => Phase::Ended(ending.clone()),
        }
    }

    pub fn unsent(&self) -> &[u8] {
        &self.unsent
    }

    pub fn note_sent(&mut self, count: usize, now: Instant) {
        self.unsent.drain(..count);
        self.last_progress = now;
        self.last_sent = now;
    }

    pub fn receive(&mut self, bytes: &[u8], now: Instant) {
        let all = [&std::mem::take(&mut self.unread), bytes].concat();
        let mut rest = &all[..];
        while !matches!(self.state, State::Ended(_)) {
            match framing::read(&mut rest) {
                Ok(Some(message)) => self.handle(message, now),
                Ok(None) => return self.unread = rest.to_vec(),
                Err(complaint) => self.give_up(complaint),
            }
        }
    }

    /// Call after every event, and at the [`deadline`](Self::deadline).
    pub fn advance(&mut self, offer: &Offer, now: Instant) {
        let has_come = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if has_come(self.end_of_hold_time()) {
            self.give_up(Notification::HOLD_TIMER_EXPIRED);
        } else if has_come(self.end_of_stall()) {
            self.state = State::Ended(Ending::RouterStalls);
        } else if self.unsent.is_empty() {
            self.last_progress = now;
            if let State::Established(_, outbox) = &mut self.state {
                outbox.catch_up(offer, now, &mut self.unsent);
            }
            if has_come(self.next_keepalive()) {
                framing::write(Kind::Keepalive, &[], &mut self.unsent);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let refresh = match &self.state {
            State::Established(_, outbox) if self.unsent.is_empty() => outbox.deadline(),
            _ => None,
        };
        [self.end_of_hold_time(), self.end_of_stall(), self.next_keepalive(), refresh].into_iter().flatten().min()
    }

    /// Makes the router drop our routes. To leave them there, close the connection without this.
    pub fn give_up(&mut self, notification: Notification) {
        if !matches!(self.state, State::Ended(_)) {
            framing::write(Kind::Notification, &notification.body(), &mut self.unsent);
            self.state = State::Ended(Ending::ByUs(notification));
        }
    }

    fn handle(&mut self, Message { kind, body }: Message, now: Instant) {
        self.last_heard = now;
        match (kind, &mut self.state) {
            (Kind::Notification, _) => {
                self.unsent.clear();
                self.state = State::Ended(Ending::ByRouter(Notification::read(body)));
            }
            (Kind::Open, State::OpenSent) => match Open::read(body) {
                Ok(router) => self.answer_open(router),
                Err(complaint) => self.give_up(complaint),
            },
            (Kind::Keepalive, State::OpenConfirm(router)) => {
                let origin = match self.peer.own_asn {
                    _ if self.peer.is_internal() => Origin::Internal,
                    asn if router.has_four_byte_asns => Origin::External(asn),
                    asn => Origin::ExternalInTwoBytes(asn),
                };
                self.state = State::Established(router.clone(), Outbox::new(router, self.next_hops, origin, now));
            }
            (Kind::Keepalive | Kind::Update, State::Established(..)) => {}
            (Kind::RouteRefresh, State::Established(_, outbox)) => {
                if let &[high, low, 0, UNICAST, ..] = body
                    && let Some(family) = family_of([high, low])
                {
                    outbox.wants_refresh[family] = true;
                }
            }
            _ => self.give_up(Notification::UNEXPECTED_MESSAGE),
        }
    }

    fn answer_open(&mut self, router: Open) {
        let has_our_identifier = self.peer.is_internal() && router.identifier == self.identifier;
        if router.asn != self.peer.router_asn {
            self.give_up(Notification::BAD_PEER_AS);
            self.state = State::Ended(Ending::OtherAsn(router.asn));
        } else if matches!(router.hold_seconds, 1 | 2) {
            self.give_up(Notification::UNACCEPTABLE_HOLD_TIME);
        } else if router.identifier.is_unspecified() || has_our_identifier {
            self.give_up(Notification::BAD_IDENTIFIER);
        } else {
            framing::write(Kind::Keepalive, &[], &mut self.unsent);
            self.state = State::OpenConfirm(router);
        }
    }

    /// The lower of the two ends' wishes. `None` if either wants none.
    fn hold_time(&self) -> Option<Duration> {
        let (State::OpenConfirm(router) | State::Established(router, _)) = &self.state else { return None };
        let seconds = router.hold_seconds.min(self.peer.hold_seconds);
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }

    fn end_of_hold_time(&self) -> Option<Instant> {
        let time = match self.state {
            State::OpenSent | State::OpenConfirm(_) => GREETING_TIME,
            State::Established(..) => self.hold_time()?,
            State::Ended(_) => return None,
        };
        Some(self.last_heard + time)
    }

    fn end_of_stall(&self) -> Option<Instant> {
        let is_waiting = !self.unsent.is_empty() && !matches!(self.state, State::Ended(_));
        is_waiting.then_some(self.last_progress + LONGEST_STALL)
    }

    fn next_keepalive(&self) -> Option<Instant> {
        self.hold_time().filter(|_| self.unsent.is_empty()).map(|time| self.last_sent + time / 3)
    }
}
