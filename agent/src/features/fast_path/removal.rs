//! Takes the cache away from under open connections.

use std::path::Path;

use anyhow::Result;
use nodeweir_kernel::bpf::{FlowCache, Programs};
use nodeweir_link::Netlink;
use tracing::warn;

use super::forwarded;

/// Does for an agent that was killed what one that exits does itself. Call it while the programs and the table are
/// still in place.
pub fn hand_back_connections(bpf_dir: &Path) -> Result<()> {
    // These programs are never attached, so they need no tunnel's port.
    if FlowCache::is_left_open(bpf_dir)
        && let Err(error) = FlowCache::load(bpf_dir, 0).and_then(|(cache, _)| cache.close())
    {
        warn!("{error}; conntrack stops checking the windows of the open connections instead");
        forwarded::make_liberal()?;
    }
    Ok(())
}

/// Returns the names of what it has removed.
pub fn detach_all(netlink: &mut Netlink) -> Result<Vec<String>> {
    let detached = netlink.links()?.into_iter().filter(|link| Programs::detach(&link.name));
    Ok(detached.map(|link| format!("the fast path's programs on {}", link.name)).collect())
}
