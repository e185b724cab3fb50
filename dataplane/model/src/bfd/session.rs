//! One session. Its owner brings the packets and the time.
//!
//! A restart of the agent must not look like the node's death. The RFC's way is the state `AdminDown`, but routers such
//! as BIRD 2.0 drop the BGP session at that too. So an agent that exits announces long intervals, and the next one
//! listens first and carries the session on. The router never sees it leave the state `Up`.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::packet::{Packet, State};

/// A router takes the node for dead after 750 ms, or 900 ms at the 300 ms that many routers ask for.
const USUAL: Timers = Timers { interval: Duration::from_millis(250), multiplier: 3 };
/// The RFC wants at least a second between the packets of a session that is not up.
const SLOW: Timers = Timers { interval: Duration::from_secs(1), multiplier: 3 };
/// The highest that all common routers let their own operators choose.
const PAUSE_MULTIPLIER: u8 = 50;
const RECEIVE_INTERVAL: Duration = Duration::from_millis(300);
/// Longer than a router's pauses between packets.
const LISTENING_TIME: Duration = Duration::from_secs(5);

const NO_DIAGNOSTIC: u8 = 0;
const DETECTION_TIME_EXPIRED: u8 = 1;
const NEIGHBOUR_SIGNALED_DOWN: u8 = 3;
const ADMINISTRATIVELY_DOWN: u8 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Timers {
    interval: Duration,
    multiplier: u8,
}

pub struct Session {
    state: State,
    diagnostic: u8,
    discriminator: u32,
    /// What we announce while the session is up.
    timers: Timers,
    /// The router's last packet and its time, until the detection time has passed.
    heard: Option<(Packet, Instant)>,
    /// `None` while we only listen.
    last_sent: Option<Instant>,
    started: Instant,
    /// The next packet goes after this part of the interval.
    jitter: f32,
    has_news: bool,
    owes_final: bool,
    /// The router has not confirmed our timers yet.
    is_polling: bool,
    failure: Option<Instant>,
}

impl Session {
    pub fn new(discriminator: NonZeroU32, now: Instant) -> Self {
        Self {
            state: State::Down,
            diagnostic: NO_DIAGNOSTIC,
            discriminator: discriminator.get(),
            timers: USUAL,
            heard: None,
            last_sent: None,
            started: now,
            jitter: 1.0,
            has_news: false,
            owes_final: false,
            is_polling: false,
            failure: None,
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    /// If the path has failed since the last call, the time at which it was last known to work.
    pub fn take_failure(&mut self) -> Option<Instant> {
        self.failure.take()
    }

    /// Asks the router to wait this long for our next packet.
    pub fn pause(&mut self, length: Duration) {
        let interval = (length / PAUSE_MULTIPLIER.into()).max(USUAL.interval);
        self.timers = Timers { interval, multiplier: PAUSE_MULTIPLIER };
        self.is_polling = self.is_up();
        self.has_news = self.is_up();
    }

    pub fn shut_down(&mut self) {
        self.enter(State::AdminDown, ADMINISTRATIVELY_DOWN);
    }

    /// Returns whether the packet was for this session.
    pub fn receive(&mut self, packet: Packet, now: Instant) -> bool {
        let is_first = self.last_sent.is_none() && self.heard.is_none() && self.state == State::Down;
        if is_first && packet.your_discriminator != 0 {
            self.discriminator = packet.your_discriminator;
        }
        let is_ours = match packet.your_discriminator {
            // If the router has begun anew, the old session ends by its silence.
            0 if self.is_up() => self.heard.is_some_and(|(last, _)| last.own_discriminator == packet.own_discriminator),
            0 => true,
            named => named == self.discriminator,
        };
        if self.state == State::AdminDown || !is_ours {
            return false;
        }
        self.is_polling &= !packet.is_final;
        self.owes_final |= packet.is_poll;
        self.has_news |= is_first;
        match (self.state, packet.state) {
            (State::Down, State::Up) if is_first => self.enter(State::Up, NO_DIAGNOSTIC),
            (State::Down, State::Down) => self.enter(State::Init, self.diagnostic),
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => self.enter(State::Up, NO_DIAGNOSTIC),
            (State::Init | State::Up, State::AdminDown) => self.enter(State::Down, NEIGHBOUR_SIGNALED_DOWN),
            (State::Up, State::Down) => self.fail(NEIGHBOUR_SIGNALED_DOWN),
            _ => {}
        }
        self.heard = Some((packet, now));
        true
    }

    /// Call after every event and at the [`deadline`](Self::deadline), until it returns no packet to send.
    /// `random` is between 0 and 1.
    pub fn advance(&mut self, now: Instant, random: f32) -> Option<Packet> {
        if self.end_of_detection_time().is_some_and(|end| end <= now) {
            if matches!(self.state, State::Init | State::Up) {
                self.fail(DETECTION_TIME_EXPIRED);
            }
            self.heard = None;
        }
        let is_final = std::mem::take(&mut self.owes_final);
        // New timers must go out with a poll, which no final packet can be.
        if is_final && !(self.has_news && self.is_polling) {
            self.last_sent.get_or_insert(now);
            return Some(Packet { is_final, is_poll: false, ..self.packet() });
        }
        self.owes_final = is_final;
        if !std::mem::take(&mut self.has_news) && self.next_packet().is_none_or(|time| now < time) {
            return None;
        }
        self.last_sent = Some(now);
        self.jitter = 1.0 - random / 4.0;
        Some(self.packet())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.end_of_detection_time().into_iter().chain(self.next_packet()).min()
    }

    fn enter(&mut self, state: State, diagnostic: u8) {
        self.state = state;
        self.diagnostic = diagnostic;
        self.is_polling = state == State::Up;
        self.has_news = true;
    }

    fn fail(&mut self, diagnostic: u8) {
        if self.is_up() {
            self.failure = self.heard.map(|(_, time)| time);
        }
        self.enter(State::Down, diagnostic);
    }

    fn packet(&self) -> Packet {
        let timers = if self.is_up() { self.timers } else { SLOW };
        Packet {
            diagnostic: self.diagnostic,
            state: self.state,
            is_poll: self.is_polling,
            is_final: false,
            is_in_demand_mode: false,
            multiplier: timers.multiplier,
            own_discriminator: self.discriminator,
            your_discriminator: self.heard.map_or(0, |(packet, _)| packet.own_discriminator),
            desired_transmit_interval: timers.interval,
            required_receive_interval: RECEIVE_INTERVAL,
        }
    }

    fn end_of_detection_time(&self) -> Option<Instant> {
        let (packet, time) = self.heard?;
        Some(time + packet.desired_transmit_interval.max(RECEIVE_INTERVAL) * packet.multiplier.into())
    }

    fn next_packet(&self) -> Option<Instant> {
        let Some(last_sent) = self.last_sent else { return Some(self.started + LISTENING_TIME) };
        let mut interval = match self.state {
            // A longer interval holds only once the router has confirmed it.
            State::Up if self.is_polling => USUAL.interval,
            State::Up => self.timers.interval,
            _ => SLOW.interval,
        };
        if let Some((packet, _)) = self.heard {
            let is_demanding = packet.is_in_demand_mode && packet.state == State::Up && self.is_up();
            if packet.required_receive_interval.is_zero() || is_demanding && !self.is_polling {
                return None;
            }
            interval = interval.max(packet.required_receive_interval);
        }
        Some(last_sent + interval.mul_f32(self.jitter))
    }
}
