//! What the policy table needs to know of other features.

use std::net::IpAddr;

use nodeweir_model::PerFamily;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The packet mark that sends a query to the node's DNS cache.
    pub dns_mark: Option<u32>,
    /// Drop forged sources from our plugin's pods. Needed only without the pod network's table, which also does that.
    pub checks_sources: bool,
    pub dns_caches: PerFamily<Option<IpAddr>>,
}
