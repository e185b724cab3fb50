//! Makes conntrack put up with seeing only about one packet a second of each flow.

use anyhow::Result;
use nodeweir_link::sysctl;

fn setting(name: &str) -> String {
    format!("net/netfilter/nf_conntrack_tcp_{name}")
}

/// These settings stay when the fast path is turned off, since the connections that it has carried still need them.
pub fn tolerate_gaps() -> Result<()> {
    sysctl::set(&setting("be_liberal"), 1)?;
    // Conntrack misses the acknowledgement of the last data that it saw, and would forget an idle connection early.
    let unacknowledged = setting("timeout_unacknowledged");
    sysctl::set(&unacknowledged, sysctl::get(&setting("timeout_established"))?.max(sysctl::get(&unacknowledged)?))?;
    if accepts_late_resets() {
        sysctl::set(&setting("ignore_invalid_rst"), 1)?;
    }
    Ok(())
}

/// After 2 GiB that it has not seen, conntrack takes a reset for an old one. From Linux 5.14 it can be told not to.
pub fn accepts_late_resets() -> bool {
    sysctl::get(&setting("ignore_invalid_rst")).is_ok()
}
