//! What an established session has told its router, and what it still has to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::next_hops::NextHops;
use super::open::Open;
use super::routes::{Attributes, Routes};
use super::update::{self, Origin};
use crate::{Family, PerFamily};

/// However often a router asks, it gets all routes no more often than this.
const REFRESH_PAUSE: Duration = Duration::from_secs(1);

/// What a node has to announce.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub routes: Arc<Routes>,
    /// Until it is, the router keeps the other routes of an earlier session.
    pub is_complete: bool,
}

/// Whether a session carries a family's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carriage {
    Through(IpAddr),
    RouterDeclines,
    NoNextHop,
}

impl Carriage {
    fn of(family: Family, router: &Open, hops: NextHops) -> Self {
        let next_hop = match family {
            _ if !router.families[family] => return Self::RouterDeclines,
            Family::V4 if !(hops.can_extend && router.has_extended_next_hops) => hops.v4.map(IpAddr::V4),
            Family::V4 | Family::V6 => hops.v6.map(IpAddr::V6),
        };
        next_hop.map_or(Self::NoNextHop, Self::Through)
    }
}

/// It keeps no queue of changes, so a router that reads slowly costs no memory.
pub struct Outbox {
    pub carriage: PerFamily<Carriage>,
    pub announced: Arc<Routes>,
    origin: Origin,
    has_sent_end_of_rib: bool,
    pub wants_refresh: PerFamily<bool>,
    next_refresh: Instant,
}

impl Outbox {
    pub fn new(router: &Open, hops: NextHops, origin: Origin, now: Instant) -> Self {
        Self {
            carriage: PerFamily::from_fn(|family| Carriage::of(family, router, hops)),
            announced: Arc::default(),
            origin,
            has_sent_end_of_rib: false,
            wants_refresh: PerFamily::default(),
            next_refresh: now,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wants_refresh.iter().any(|&wants| wants).then_some(self.next_refresh)
    }

    /// Writes the messages that bring the router up to `offer`.
    pub fn catch_up(&mut self, offer: &Offer, now: Instant, out: &mut Vec<u8>) {
        let mut refreshes = PerFamily::default();
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            refreshes = std::mem::take(&mut self.wants_refresh);
            self.next_refresh = now + REFRESH_PAUSE;
        }
        let has_changed = !Arc::ptr_eq(&self.announced, &offer.routes);
        for family in Family::ALL.into_iter().filter(|&family| has_changed || refreshes[family]) {
            let Carriage::Through(next_hop) = self.carriage[family] else { continue };
            let is_of_family = |prefix: &IpNet| family.has(prefix.addr());
            let gone = self.announced.keys().filter(|it| is_of_family(it) && !offer.routes.contains_key(it));
            update::withdraw(family, &Vec::from_iter(gone.copied()), out);
            let mut news = BTreeMap::<&Arc<Attributes>, Vec<IpNet>>::new();
            for (prefix, attributes) in offer.routes.iter().filter(|(prefix, _)| is_of_family(prefix)) {
                if refreshes[family] || self.announced.get(prefix) != Some(attributes) {
                    news.entry(attributes).or_default().push(*prefix);
                }
            }
            for (attributes, prefixes) in news {
                update::announce(&prefixes, attributes, next_hop, self.origin, out);
            }
        }
        self.announced = offer.routes.clone();
        if offer.is_complete && !std::mem::replace(&mut self.has_sent_end_of_rib, true) {
            let agreed = Family::ALL.into_iter().filter(|&family| self.carriage[family] != Carriage::RouterDeclines);
            agreed.for_each(|family| update::end_of_rib(family, out));
        }
    }
}
