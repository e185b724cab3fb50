//! The servers that have left TCP frontends lately, and when to ask whether a handshake still waits for them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ahash::HashMap;
use nodeweir_model::flows::Allowed;
use nodeweir_model::{Family, Frontend};

/// After a commit. The first look lets the handshakes that are under way finish. The others follow a client's
/// retries, which show a handshake that the counts have hidden.
const LOOKS: [Duration; 3] = [Duration::from_millis(10), Duration::from_millis(1250), Duration::from_secs(10)];
/// More looks at once would cost more than a search of conntrack.
const MOST_LOOKS: usize = 128;

#[derive(Default)]
pub struct Departures(HashMap<Frontend, Watch>);

#[derive(Default)]
struct Watch {
    /// `None` while a commit changes the frontend.
    allowed: Option<Allowed>,
    /// Those that leave with that commit.
    leaving: Vec<SocketAddr>,
    looks: Vec<(Instant, SocketAddr)>,
}

impl Departures {
    /// Call before a commit that changes the frontend.
    pub fn suspend(&mut self, frontend: Frontend, leaving: Vec<SocketAddr>) {
        if !leaving.is_empty() || self.0.contains_key(&frontend) {
            let watch = self.0.entry(frontend).or_default();
            watch.allowed = None;
            watch.leaving.extend(leaving);
        }
    }

    /// For a frontend that gets a review anyway.
    pub fn forget(&mut self, frontend: Frontend) {
        self.0.remove(&frontend);
    }

    /// Call after a family's commit. Says whether any of its frontends was suspended.
    pub fn resume(&mut self, family: Family, allowed: impl Fn(Frontend) -> Allowed) -> bool {
        let now = Instant::now();
        let mut has_resumed = false;
        for (&frontend, watch) in &mut self.0 {
            if frontend.family() == family && watch.allowed.is_none() {
                watch.allowed = Some(allowed(frontend));
                watch.looks.extend(watch.leaving.drain(..).flat_map(|server| LOOKS.map(|delay| (now + delay, server))));
                has_resumed = true;
            }
        }
        has_resumed
    }

    /// When each look is due, and at which server.
    pub fn looks(&self) -> impl Iterator<Item = (Instant, SocketAddr)> {
        self.0.values().filter(|watch| watch.allowed.is_some()).flat_map(|watch| watch.looks.iter().copied())
    }

    /// The servers whose looks are due, or none if they are too many.
    pub fn worth_a_look(&self, now: Instant) -> Vec<SocketAddr> {
        let servers = Vec::from_iter(self.looks().filter(|&(due, _)| due <= now).map(|(_, server)| server));
        if servers.len() <= MOST_LOOKS { servers } else { Vec::new() }
    }

    /// Takes the looks that are due, and returns the frontends that need a review.
    pub fn take_doubtful(
        &mut self,
        now: Instant,
        has_answered_all: impl Fn(SocketAddr) -> bool,
    ) -> Vec<(Frontend, Allowed)> {
        let mut doubtful = Vec::new();
        self.0.retain(|&frontend, watch| {
            let Some(allowed) = &watch.allowed else { return true };
            let is_settled = |(_, server)| !may_be_untranslated(frontend, server) && has_answered_all(server);
            if !watch.looks.extract_if(.., |&mut (due, _)| due <= now).all(is_settled) {
                doubtful.push((frontend, allowed.clone()));
                return false;
            }
            !watch.looks.is_empty()
        });
        self.0.shrink_to(2 * self.0.len());
        doubtful
    }
}

/// Only translated handshakes are counted.
fn may_be_untranslated(frontend: Frontend, server: SocketAddr) -> bool {
    frontend.port() == server.port() && frontend.ip().is_none_or(|ip| ip == server.ip())
}

#[test]
fn a_server_gets_several_looks_and_none_during_a_commit() {
    let frontend = Frontend::bound_to(([10, 96, 0, 1], 80).into(), nodeweir_model::Protocol::Tcp);
    let server = SocketAddr::from(([10, 244, 0, 2], 80));
    let allowed = Allowed::Endpoints([].into());
    let mut departures = Departures::default();
    departures.suspend(frontend, vec![server]);
    departures.resume(Family::V4, |_| Allowed::Untranslated);
    let looks = Vec::from_iter(departures.looks().map(|(due, _)| due));
    assert_eq!(departures.take_doubtful(looks[0], |_| true), []);

    departures.suspend(frontend, Vec::new());
    assert_eq!(departures.take_doubtful(looks[1], |_| false), []);
    departures.resume(Family::V4, |_| allowed.clone());
    assert_eq!(departures.take_doubtful(looks[1], |_| false), [(frontend, allowed)]);
    assert_eq!(departures.looks().count(), 0);
}
