//! The election's times. A failover takes `SILENCE`, `BIDDING`, and `PROBES` times `PROBE_TIMEOUT`, and up to a tick.

use std::time::Duration;

/// How often the caller must call [`Election::tick`](super::Election::tick).
pub const TICK: Duration = Duration::from_millis(25);

pub(super) const HEARTBEAT: Duration = Duration::from_millis(100);
/// How often a heartbeat has all of the node's claims.
pub(super) const LIST_PERIOD: Duration = Duration::from_millis(500);
/// A claim that three lists have lacked has ended.
pub(super) const CLAIM_LIFETIME: Duration = Duration::from_millis(1700);
/// A node that starts hears every list before it bids.
pub(super) const LISTENING: Duration = Duration::from_millis(600);
/// After this long, a peer's claims are void. That moves nothing while its kernel answers, so it can be short.
pub(super) const SILENCE: Duration = Duration::from_millis(225);

pub(super) const BIDDING: Duration = Duration::from_millis(50);
/// The nodes hear of a new address at different times, so a node that is not preferred leaves the others this long.
pub(super) const DEFERENCE: Duration = Duration::from_secs(1);

/// An address is free once this many probes in a row have had no answer. Between two, the node must hear something on
/// the link, so being cut off spoils only one of them.
pub(super) const PROBES: u8 = 3;
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_millis(50);
/// How often a standby probes a machine that answers.
pub(super) const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// Bounds the burst when many addresses must each be probed.
pub(super) const PROBES_PER_TICK: usize = 50;

/// How long an answer of the router shows that this node is not cut off.
pub(super) const CONTACT: Duration = Duration::from_millis(200);
/// A holder asks the router when the link is quiet, so it hears nothing for this long only while it is cut off.
pub(super) const ABSENCE: Duration = Duration::from_millis(900);
/// How long a node of two waits for a router that has fallen silent.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// Within this time, two holders that can hear each other have settled their conflict.
pub(super) const SETTLING: Duration = Duration::from_secs(1);

/// The pauses between the announcements of an address.
pub(super) const ANNOUNCEMENT_PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];
/// The pause after those. A neighbour may have missed them, or followed a node that has died since.
pub(super) const REFRESH: Duration = Duration::from_secs(60);
