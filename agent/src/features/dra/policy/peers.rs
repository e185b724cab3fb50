//! Watches the other nodes' pods that the NICs' policies can match.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nodeweir_model::directory::{OpenScopes, PodScope};

use crate::sources::pods::{Listed, RemotePods};

pub const SOURCE: &str = "nic-peers";
/// After this, a change goes ahead, and allows each peer only once it has been listed.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Peers {
    pods: RemotePods,
    scopes: OpenScopes,
    /// `None` while all that is needed has been listed.
    lacking_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Complete,
    Awaited,
    Overdue,
}

impl Peers {
    pub fn new(pods: RemotePods) -> Self {
        Self { pods, scopes: OpenScopes::default(), lacking_since: None }
    }

    pub fn note_listed(&mut self, listed: Listed) {
        if let Some(scope) = self.pods.scope_of(listed) {
            self.scopes.note_listed(&scope);
        }
    }

    pub fn watch(&mut self, needs: &BTreeSet<PodScope>) -> Listing {
        let now = Instant::now();
        self.scopes.update(&PodScope::merge(needs), now);
        self.pods.set_scopes(&self.scopes.iter().collect(), Duration::ZERO);
        if needs.iter().all(|need| self.scopes.covers(need)) {
            self.lacking_since = None;
            return Listing::Complete;
        }
        if now < *self.lacking_since.get_or_insert(now) + PATIENCE { Listing::Awaited } else { Listing::Overdue }
    }

    pub fn is_complete(&self) -> bool {
        self.lacking_since.is_none()
    }

    /// When [`watch`](Self::watch) is due even if nothing changes.
    pub fn next_deadline(&self) -> Option<Instant> {
        let now = Instant::now();
        let overdue = self.lacking_since.map(|since| since + PATIENCE).filter(|time| *time > now);
        overdue.into_iter().chain(self.scopes.next_expiry(now)).min()
    }
}
