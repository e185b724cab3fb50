//! A node's BFD session against one that stands for the router, with seeded losses and restarts.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use nodeweir_model::bfd::{Packet, Session};

const TICK: Duration = Duration::from_millis(10);
const RESTART_TIME: Duration = Duration::from_secs(120);

struct Link {
    node: Option<Session>,
    router: Session,
    now: Instant,
    random: fastrand::Rng,
    /// Each direction loses a packet now and then, but never two in a row.
    has_just_lost: [bool; 2],
}

impl Link {
    fn up(seed: u64) -> Self {
        let now = Instant::now();
        let router = Session::new(NonZeroU32::MAX, now);
        let mut link =
            Self { node: None, router, now, random: fastrand::Rng::with_seed(seed), has_just_lost: [false; 2] };
        link.start_node();
        link.run(Duration::from_secs(12), |_| false);
        assert!(link.router.is_up() && link.node().is_up() && !link.node().is_polling(), "seed {seed}");
        link
    }

    fn start_node(&mut self) {
        self.node = Some(Session::new(self.random.u32(1..).try_into().unwrap(), self.now));
    }

    fn node(&mut self) -> &mut Session {
        self.node.as_mut().unwrap()
    }

    /// Returns the time after which `is_done` holds.
    fn run(&mut self, longest: Duration, is_done: fn(&mut Self) -> bool) -> Option<Duration> {
        let start = self.now;
        while !is_done(self) {
            if self.now >= start + longest {
                return None;
            }
            self.now += TICK;
            while let Some(packet) = self.router.advance(self.now, self.random.f32()) {
                if let (Some(packet), Some(node)) = (self.carry(0, packet), &mut self.node) {
                    node.receive(packet, self.now);
                }
            }
            while let Some(packet) = self.node.as_mut().and_then(|node| node.advance(self.now, self.random.f32())) {
                if let Some(packet) = self.carry(1, packet) {
                    self.router.receive(packet, self.now);
                }
            }
        }
        Some(self.now - start)
    }

    fn carry(&mut self, direction: usize, packet: Packet) -> Option<Packet> {
        self.has_just_lost[direction] = !self.has_just_lost[direction] && self.random.u8(..10) == 0;
        Some(Packet::read(&packet.to_bytes()).unwrap()).filter(|_| !self.has_just_lost[direction])
    }

    fn stop_node(&mut self) {
        self.node().pause(RESTART_TIME);
        assert!(self.run(Duration::from_secs(1), |link| !link.node().is_polling()).is_some());
        self.node = None;
    }

    fn time_to_failure(&mut self) -> Duration {
        self.run(2 * RESTART_TIME, |link| link.router.take_failure().is_some()).unwrap()
    }
}

#[test]
fn no_planned_restart_is_a_failure_and_a_death_after_it_is_one_within_a_second() {
    for seed in 0..100 {
        let mut link = Link::up(seed);
        for _ in 0..3 {
            link.stop_node();
            let downtime = Duration::from_millis(link.random.u64(..30_000));
            link.run(downtime, |_| false);
            link.start_node();
            let uptime = Duration::from_millis(link.random.u64(..3000));
            link.run(uptime, |_| false);
        }
        link.run(Duration::from_secs(30), |_| false);
        assert_eq!((link.router.take_failure(), link.node().take_failure()), (None, None), "seed {seed}");
        link.node = None;
        assert!(link.time_to_failure() < Duration::from_secs(1), "seed {seed}");

        link.start_node();
        assert!(link.run(Duration::from_secs(20), |link| link.router.is_up() && link.node().is_up()).is_some());
    }
}

#[test]
fn a_pause_ends_with_the_restart_time() {
    let mut link = Link::up(0);
    link.stop_node();
    assert!(link.time_to_failure().abs_diff(RESTART_TIME) < Duration::from_secs(1));
}

#[test]
fn a_router_that_turns_bfd_off_has_not_failed() {
    let mut link = Link::up(0);
    link.router.shut_down();
    let packet = link.router.advance(link.now, 0.0).unwrap();
    let now = link.now;
    link.node().receive(packet, now);
    assert!(!link.node().is_up() && link.node().take_failure().is_none());
}

#[test]
fn another_sessions_first_packet_ends_none_that_is_up() {
    let mut link = Link::up(0);
    let now = link.now + Duration::from_secs(5);
    let stray = Session::new(NonZeroU32::MIN, link.now).advance(now, 0.0).unwrap();
    assert!(!link.node().receive(stray, now) && link.node().is_up());
}
