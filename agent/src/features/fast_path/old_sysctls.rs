//! Puts back the three sysctls with which earlier releases turned off conntrack's checks for the whole node.
//!
//! Conntrack has missed most segments of the connections that those releases cached. Each of those gets a flag of its
//! own in place of two of the sysctls. The time-out has no such flag, so it stays until they have all ended.

use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::{Nftables, fast_path as table};
use nodeweir_link::{packet_path, sysctl};
use tracing::{info, warn};

use super::forwarded;
use crate::options::Conntrack;
use crate::runtime::threads;

const BE_LIBERAL: &str = "net/netfilter/nf_conntrack_tcp_be_liberal";
/// From Linux 5.14.
const IGNORE_INVALID_RST: &str = "net/netfilter/nf_conntrack_tcp_ignore_invalid_rst";
const UNACKNOWLEDGED: &str = "net/netfilter/nf_conntrack_tcp_timeout_unacknowledged";
const ESTABLISHED: &str = "net/netfilter/nf_conntrack_tcp_timeout_established";

/// The kernel's default.
const USUAL_SECONDS: i64 = 300;
/// The agent's default for established connections.
const ONE_DAY: i64 = 86_400;
/// The time-out while those connections last. It is just over the kernel's five days for an established connection,
/// and odd enough to tell a later agent that it is ours.
const WAITING_SECONDS: i64 = 432_119;

/// Each look walks the conntrack table.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// Call only if no other agent runs the fast path.
pub fn put_back(nftables: &Nftables, wanted: &Conntrack) -> Result<()> {
    if are_all_set()? {
        // This fails where `/proc/sys` is read-only, before anything else has changed.
        sysctl::set(UNACKNOWLEDGED, WAITING_SECONDS)?;
        // Without the table, the old programs learn no further connection.
        packet_path::families().try_for_each(|family| nftables.remove(family, table::TABLE).map(drop))?;
        forwarded::make_liberal()?;
        sysctl::set(BE_LIBERAL, wanted.tcp_be_liberal.into())?;
        if sysctl::get(IGNORE_INVALID_RST).is_ok() {
            sysctl::set(IGNORE_INVALID_RST, 0)?;
        }
        info!("turned conntrack's checks back on for all but the connections that an earlier release may have cached");
    }
    finish_if_unneeded()
}

/// Goes on looking, on a thread of its own, until the time-out is back.
pub fn finish_later() -> Result<()> {
    if !is_waiting() {
        return Ok(());
    }
    threads::spawn("old-sysctls", || {
        while is_waiting() {
            std::thread::sleep(LOOK_AGAIN);
            if let Err(error) = finish_if_unneeded() {
                return warn!("{error:#}; the next start tries again");
            }
        }
    })
}

/// For an uninstall, after which nobody would look again.
pub fn finish_now() -> Result<()> {
    if is_waiting() {
        sysctl::set(UNACKNOWLEDGED, USUAL_SECONDS)?;
        info!("put back conntrack's time-out for unacknowledged data");
    }
    Ok(())
}

/// Whether the time-out is still long, for the sake of connections from before the upgrade.
pub fn is_waiting() -> bool {
    sysctl::get(UNACKNOWLEDGED).is_ok_and(|seconds| seconds == WAITING_SECONDS)
}

/// An operator may have set one or two of them. None exists until conntrack is loaded.
fn are_all_set() -> Result<bool> {
    Ok(sysctl::get(BE_LIBERAL).is_ok_and(|value| value == 1)
        && !sysctl::get(IGNORE_INVALID_RST).is_ok_and(|value| value == 0)
        && sysctl::get(UNACKNOWLEDGED)? >= sysctl::get(ESTABLISHED)?.min(ONE_DAY))
}

fn finish_if_unneeded() -> Result<()> {
    if is_waiting() && !forwarded::any_is_liberal()? { finish_now() } else { Ok(()) }
}
