//! Decides which watches of pods are open. One ends only when others have listed all the pods that are still needed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::scope::PodScope;

/// Pods come and go, so a scope stays for this long after its last use.
const LINGER: Duration = Duration::from_mins(2);
/// The same for all pods, whose list is dear.
const LINGER_OF_ALL: Duration = Duration::from_mins(15);
/// Past this many scopes, none lingers.
const CROWDED: usize = 56;
/// Past this many, the connection would have no room for other requests. One watch of all pods then takes over.
const MOST: usize = 72;

#[derive(Debug, Default)]
pub struct OpenScopes(BTreeMap<PodScope, Open>);

#[derive(Debug, Default)]
struct Open {
    is_listed: bool,
    /// `None` while it is wanted.
    expires: Option<Instant>,
}

impl Open {
    fn has_expired(&self, now: Instant) -> bool {
        self.expires.is_some_and(|time| time <= now)
    }
}

impl OpenScopes {
    /// `wanted` comes from [`PodScope::merge`].
    pub fn update(&mut self, wanted: &BTreeSet<PodScope>, now: Instant) {
        self.set_expiries(wanted, now);
        // Nothing relies on a list that is not complete.
        self.0.retain(|scope, open| open.is_listed || wanted.contains(scope));
        let missing = self.missing(wanted, now);
        if self.0.len() + missing.len() > MOST {
            self.0.entry(PodScope::ALL).or_default().expires = Some(now + LINGER);
        } else {
            self.0.extend(missing.into_iter().map(|scope| (scope, Open::default())));
        }

        let complete = self.0.iter().filter(|(_, open)| open.is_listed && !open.has_expired(now));
        let complete: Vec<PodScope> = complete.map(|(scope, _)| scope.clone()).collect();
        let has_all = wanted.iter().all(|scope| complete.iter().any(|it| it.covers(scope)));
        self.0.retain(|scope, open| {
            let is_superseded = complete.iter().any(|other| other != scope && other.covers(scope));
            !(is_superseded || open.has_expired(now) && has_all)
        });
    }

    fn set_expiries(&mut self, wanted: &BTreeSet<PodScope>, now: Instant) {
        let is_crowded = self.0.values().filter(|open| open.is_listed).count() > CROWDED;
        for (scope, open) in &mut self.0 {
            open.expires = match open.expires {
                _ if wanted.contains(scope) => None,
                expires if *scope == PodScope::ALL => expires.or(Some(now + LINGER_OF_ALL)),
                _ if is_crowded => Some(now),
                expires => expires.or(Some(now + LINGER)),
            };
        }
    }

    /// The wanted scopes that no lasting one covers.
    fn missing(&self, wanted: &BTreeSet<PodScope>, now: Instant) -> Vec<PodScope> {
        let lasting = || self.0.iter().filter(|(_, open)| !open.has_expired(now));
        wanted.iter().filter(|scope| !lasting().any(|(open, _)| open.covers(scope))).cloned().collect()
    }

    pub fn note_listed(&mut self, scope: &PodScope) {
        if let Some(open) = self.0.get_mut(scope) {
            open.is_listed = true;
        }
    }

    /// Whether all the pods of `need` have been listed.
    pub fn covers(&self, need: &PodScope) -> bool {
        self.0.iter().any(|(scope, open)| open.is_listed && scope.covers(need))
    }

    pub fn iter(&self) -> impl Iterator<Item = &PodScope> {
        self.0.keys()
    }

    /// When an update is due even if nothing changes.
    pub fn next_expiry(&self, now: Instant) -> Option<Instant> {
        self.0.values().filter_map(|open| open.expires).filter(|time| *time > now).min()
    }
}
