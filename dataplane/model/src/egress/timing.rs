//! The times of the agents' talk about gateways.

use std::time::Duration;

/// How often the caller must call [`Liaison::tick`](super::Liaison::tick) while something is under way.
pub const TICK: Duration = Duration::from_millis(50);
/// How often a node asks its gateway whether it still is one.
pub(super) const PERIOD: Duration = Duration::from_secs(1);
/// The same for a deputy, which takes over if the gateway dies.
pub(super) const DEPUTY_PERIOD: Duration = Duration::from_millis(100);
pub(super) const DEPUTIES: usize = 2;
/// After this many questions without an answer, the gateway's agent counts as silent.
pub(super) const UNANSWERED_QUESTIONS: u32 = 3;
/// After this many pings without an answer, its kernel does too.
pub(super) const UNANSWERED_PINGS: u32 = 5;
/// How many ticks each candidate leaves to the one before it.
pub(super) const TURN: u32 = 5;
/// A gateway forgets what a node has told it after this long.
pub(super) const MEMORY: Duration = Duration::from_secs(4);
/// The pauses after which a new gateway tells all nodes again.
pub(super) const NEWS_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(900)];
/// How many more Nodes a node asks in each period while it knows no gateway.
pub(super) const SEARCH_WIDTH: usize = 16;
/// How long an elected gateway keeps its address without an agent. By default, routers keep its route as long.
pub(super) const GRACE: Duration = Duration::from_mins(2);
/// A candidate that has had this many answers from a bystander, and none from the gateway, is not itself cut off.
pub(super) const BYSTANDER_ECHOES: u32 = 3;
/// The ticks after which it goes on without those, since the bystander may have died too.
pub(super) const SELF_DOUBT: u32 = 100;
