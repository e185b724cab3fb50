//! What a node must tell the others about its claims, and when.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::claim::{Claim, Stage};
use super::timing::HEARTBEAT;

/// How many advertisements in a row carry a claim that has changed.
const REPEATS: u8 = 3;

#[derive(Default)]
pub(super) struct Bulletin {
    claims: BTreeMap<IpAddr, Claim>,
    /// The claims that have changed, and how often each must still be sent.
    news: BTreeMap<IpAddr, (Claim, u8)>,
    next_advertisement: Duration,
    is_list_due: bool,
}

impl Bulletin {
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    /// `None` ends the node's claim, if it has one.
    pub fn set(&mut self, address: IpAddr, claim: Option<Claim>) {
        let changed = match claim {
            Some(claim) => (self.claims.insert(address, claim) != Some(claim)).then_some(claim),
            None => self.claims.remove(&address).map(|ended| {
                let stage = if ended.stage == Stage::Holding { Stage::Released } else { Stage::Withdrawn };
                Claim { stage, term: 0, ..ended }
            }),
        };
        if let Some(claim) = changed {
            self.tell_at_once(claim);
        }
    }

    pub fn tell_at_once(&mut self, claim: Claim) {
        self.news.insert(claim.address, (claim, REPEATS));
        self.next_advertisement = Duration::ZERO;
    }

    pub fn tell_all(&mut self) {
        self.is_list_due = true;
    }

    /// The claims of the advertisement that is due. A mere heartbeat has none.
    pub fn advertisement(&mut self, now: Duration) -> Option<Vec<Claim>> {
        let is_list_due = std::mem::take(&mut self.is_list_due);
        let has_claims = !self.claims.is_empty() || !self.news.is_empty();
        if !has_claims || !is_list_due && now < self.next_advertisement {
            return None;
        }
        self.next_advertisement = now + HEARTBEAT;
        let mut claims = if is_list_due { self.claims.clone() } else { BTreeMap::new() };
        self.news.retain(|&address, (claim, repeats)| {
            claims.insert(address, *claim);
            *repeats -= 1;
            *repeats > 0
        });
        Some(claims.into_values().collect())
    }
}
