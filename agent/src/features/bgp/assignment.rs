//! What the speaker tells a session's task, and what that task reports.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nodeweir_model::bgp::{Introduction, Notification, Offer, Peer, Phase, Router};

use super::failure::Failure;
use super::path::Path;

/// What makes a session the same one to its router. Any other setting can change without a route's withdrawal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub router: Router,
    source: Option<IpAddr>,
}

impl Identity {
    pub fn of(peer: &Peer) -> Self {
        Self { router: peer.router.clone(), source: peer.source }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Order {
    Speak(Terms, Offer),
    Part(Parting),
}

/// A change of these needs a new connection.
#[derive(Clone, PartialEq, Eq)]
pub struct Terms {
    pub peer: Peer,
    pub introduction: Introduction,
    pub node_addresses: Vec<IpAddr>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Parting {
    /// The router keeps the routes for the next agent.
    Restart,
    /// The router drops them at once.
    Leave(Notification),
}

impl Parting {
    pub const SHUTDOWN: Self = Self::Leave(Notification::SHUTDOWN);
}

/// A session calls it when it is established, and when it ends.
pub type OnChange = Arc<dyn Fn() + Send + Sync>;

pub type SharedCondition = Arc<Mutex<Condition>>;

#[derive(Clone)]
pub struct Condition {
    /// `None` without a connection.
    pub phase: Option<Phase>,
    /// When the session was last established or lost.
    pub since: Instant,
    /// That of the last attempt.
    pub path: Option<Path>,
    /// Why the last attempt has ended, unless a later one has succeeded.
    pub failure: Option<Failure>,
    /// How often an established session has failed.
    pub losses: u64,
    pub is_bfd_up: bool,
    pub bfd_problem: Option<String>,
}

impl Condition {
    pub fn new() -> Self {
        let since = Instant::now();
        Self { phase: None, since, path: None, failure: None, losses: 0, is_bfd_up: false, bfd_problem: None }
    }

    pub fn is_established(&self) -> bool {
        matches!(self.phase, Some(Phase::Established { .. }))
    }
}
